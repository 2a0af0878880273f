"""Interrupts another thread of this process, which Python offers only through its C interface."""

import ctypes
from threading import Thread


def raise_in(thread: Thread, error: type[BaseException]) -> None:
    """Have a thread raise an error as soon as it next runs Python code.

    This is how a running fit is cancelled, since a thread can't be killed.
    """
    set_error = ctypes.pythonapi.PyThreadState_SetAsyncExc
    set_error(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(error))
