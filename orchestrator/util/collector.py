"""Keeps Python's cycle collector out of the time that training waits."""

import gc
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def without_collector(function: Callable[P, R]) -> Callable[P, R]:
    """Listing tensors makes many objects, for which it would walk the heap again and again."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        if not gc.isenabled():
            return function(*arguments, **keywords)
        try:
            gc.disable()
            return function(*arguments, **keywords)
        finally:
            gc.enable()

    return call
