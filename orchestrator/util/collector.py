"""Keeps Python's cycle collector out of the time that training waits."""

import gc
import os
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_paused: set[object] = set()  # by these functions, whose threads a forked child does not have
os.register_at_fork(after_in_child=lambda: gc.enable() if _paused else None)


def without_collector(function: Callable[P, R]) -> Callable[P, R]:
    """Listing tensors makes many objects, for which it would walk the heap again and again."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        if not gc.isenabled():
            return function(*arguments, **keywords)
        try:
            _paused.add(function)  # a mention of `call` would make each wrapper a cycle
            gc.disable()
            return function(*arguments, **keywords)
        finally:
            gc.enable()
            _paused.discard(function)

    return call
