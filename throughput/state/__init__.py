"""The caller's state: the code, module values and library settings that a fit depends on.

`references` finds them, `snapshot` takes them to a fresh process, `settings` puts them in force,
and `watch` notices a fit that changes them. The caller is the process that the user started, as
opposed to its workers.
"""
