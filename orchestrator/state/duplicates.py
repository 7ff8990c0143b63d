"""Tensors that one rank holds under one name: copies on two stages, or boxes of one whole."""

from collections.abc import Sequence

from orchestrator.errors import DECLARE, CheckpointError
from orchestrator.tensors.devices import fingerprint
from orchestrator.tensors.live import LiveTensor


def joined(tensors: Sequence[LiveTensor]) -> list[LiveTensor]:
    """One for each key. Copies must be equal."""
    by_key: dict[str, LiveTensor] = {}
    for live in tensors:
        if (first := by_key.setdefault(live.info.key, live)) is not live:
            by_key[live.info.key] = _join(first, live)
    return list(by_key.values())


def _join(first: LiveTensor, second: LiveTensor) -> LiveTensor:
    info, pieces = first.info, dict(first.pieces)
    is_same = (info.shape, info.dtype) == (second.info.shape, second.info.dtype)
    for region, view in second.pieces:
        held = pieces.setdefault(region, view)
        if held is not view:
            is_same = is_same and fingerprint(held) == fingerprint(view)
    if not is_same:
        raise CheckpointError(f"this rank has two different tensors called {info.key!r}. {DECLARE}")
    return LiveTensor(info, list(pieces.items()))
