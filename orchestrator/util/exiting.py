"""The exit status of a process, which Python's `atexit` handlers cannot set."""

import ctypes


def fail_at_exit() -> None:
    """End with status 1, but only once the other handlers have run and files are closed."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
