"""Our exceptions, and the phrases that their messages share."""

import errno
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

WAIT_LONGER = "To wait longer, raise Checkpointer(timeout=...)."
ROLLED_BACK = "has been rolled back to step"  # by which a driver knows to restart its job
DECLARE = (
    "If each rank holds a different part of the model under this name, say which after sharding: "
    "orchestrator.declare(tensor, name=...), or orchestrator.declare(tensor, shape=..., "
    "offset=...) for a slice."
)


class CheckpointError(Exception):
    """A save, restore or export failed. The message names the step, rank, file or tensor."""


class DamageError(CheckpointError):
    """The stored bytes are not what was written. A restore moves on to an older checkpoint."""


class UnusableAccelerator(CheckpointError):
    """A rank cannot use its GPU or TPU, so restarting would not help."""


class CheckpointWarning(UserWarning):
    """The call succeeded, but something was passed over."""


def describe(error: BaseException) -> str:
    if isinstance(error, CheckpointError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def printable(text: object) -> str:
    """Text that cannot act on a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def format_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 7`."""
    ordered = sorted(ranks)
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {format_list(spans)}"


def format_names(names: Iterable[str]) -> str:
    return format_list([repr(name) for name in sorted(names)])


def format_list(items: Collection[str], limit: int = 12) -> str:
    shown = ", ".join(list(items)[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


@contextmanager
def reading() -> Iterator[None]:
    """A file that goes while a checkpoint is read is like one that was missing."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        raise DamageError(f"{error.filename} is missing") from error


@contextmanager
def parsing(what: object) -> Iterator[None]:
    """Report the ways in which code trips over malformed data as damage to `what`."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        re.error,
    ) as error:
        raise DamageError(f"{what} is malformed ({describe(error)[:200]})") from error
