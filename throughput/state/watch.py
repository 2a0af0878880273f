"""Notices that code has written to a variable, which a worker could not hand back.

Such a write would change only the worker's copy, and the user's process would never see it.
`References` lists the variables that some code uses, and its roots are the objects from which that
search began, such as the estimator. A digest is a checksum of a value's contents.
"""

from collections.abc import Collection
from contextlib import suppress
from importlib import import_module

from throughput.state.digests import value_digest
from throughput.state.references import References, Variable


class Watch:
    """Remembers the values of the variables that some code uses, to tell later if one changed.

    `roots` are the labels of those of `references.roots` that are watched too. If it `may_import`,
    it also watches the modules that the code would import only as it runs.
    """

    def __init__(
        self, references: References, roots: Collection[str], may_import: bool = False
    ) -> None:
        if references.unimported and may_import:
            for name in references.unimported:
                with suppress(Exception):  # The code will meet that error itself, if it gets there.
                    import_module(name)
            references = References(references.roots)

        root_variables = [Variable(label, dict(references.roots), label) for label in roots]
        self._variables = [*references.variables.values(), *root_variables]
        self._digests = [value_digest(variable.value()) for variable in self._variables]

    def changed(self) -> str | None:
        """Return the label of a variable that is no longer as it was, or None if all are."""
        for variable, digest in zip(self._variables, self._digests, strict=True):
            if value_digest(variable.value()) != digest:
                return variable.label
        return None
