"""Pins host memory as CUDA's runtime does, or fails or dawdles on request."""

import threading
from contextlib import contextmanager

from . import native
from .activity import note

SUCCESS, _INVALID, _OUT_OF_MEMORY, _REGISTERED, _NOT_REGISTERED = 0, 1, 2, 712, 713
ERRORS = {
    SUCCESS: "no error",
    _INVALID: "invalid argument",
    _OUT_OF_MEMORY: "out of memory",
    _REGISTERED: "part or all of the requested memory range is already mapped",
    _NOT_REGISTERED: "pointer does not correspond to a registered memory region",
}
_failing = threading.Event()
_holds = []


@contextmanager
def pinning_fails():
    _failing.set()
    try:
        yield
    finally:
        _failing.clear()


@contextmanager
def pinning_held():
    """Block each pinning until the block ends. The event that it yields is set by the first."""
    begun, released = threading.Event(), threading.Event()
    _holds.append((begun, released))
    try:
        yield begun
    finally:
        _holds.pop()
        released.set()


@native.handler
def may_pin(size):
    note("pinning", "pinning", native.library().get_device(), size=size)
    for begun, released in tuple(_holds):
        begun.set()
        released.wait()
    return not _failing.is_set()


def register(address, size, flags):
    native.library().use_context(-1)
    if not size:
        return _INVALID
    if not may_pin(size):
        return _OUT_OF_MEMORY
    return SUCCESS if native.library().add_pinned(address, size) else _REGISTERED


def unregister(address):
    native.library().use_context(-1)
    return SUCCESS if native.library().remove_pinned(address) else _NOT_REGISTERED
