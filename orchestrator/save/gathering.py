"""Puts small sharded weights, such as an adapter's, together on every rank."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.errors import CheckpointError
from orchestrator.tensors.devices import to_host, torch_dtype
from orchestrator.tensors.live import LiveTensor
from orchestrator.tensors.regions import Box, Span, tiling_error


def gather(tensors: Sequence[LiveTensor], collective: bool) -> dict[str, Tensor]:
    """Whole host copies in the dtype that the model runs in. Each piece must be offered once.

    This works on pieces, so the engine's own gathering and its bookkeeping are never involved.
    """
    mine = [
        [
            (region, to_host(view).to(torch_dtype(live.info.live_dtype)))
            for region, view in live.pieces
        ]
        for live in tensors
    ]
    offers = [mine]
    if collective:
        offers *= dist.get_world_size()
        dist.all_gather_object(offers, mine)
    gathered = {}
    for live, *offered in zip(tensors, *offers, strict=True):
        info, pieces = live.info, [piece for pieces in offered for piece in pieces]
        if fault := tiling_error(info.shape, [region for region, _ in pieces]):
            raise CheckpointError(f"the adapter's {info.name!r} is not whole: {fault}")
        whole = torch.empty(info.shape, dtype=torch_dtype(info.live_dtype), device="cpu")
        for region, values in pieces:
            if isinstance(region, Span):
                whole.view(-1)[region.start : region.stop] = values
            else:
                whole[region.slices_in(Box.whole(info.shape))] = values
        gathered[info.key] = whole
    return gathered
