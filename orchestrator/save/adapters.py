"""The steps that put a PEFT model's adapters together on every rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.errors import CheckpointError
from orchestrator.save.assignment import Assignment
from orchestrator.save.capture import Capture
from orchestrator.tensors.devices import to_host, torch_dtype
from orchestrator.tensors.live import LiveTensor
from orchestrator.tensors.regions import Box, Span, tiling_error


@dataclass(frozen=True)
class AdapterWeights:
    """Private copies on the host."""

    gathered: Mapping[str, Tensor] = field(default_factory=dict)  # by key
    # By model and adapter: the tensors of the file of a method that learns prompts.
    prompts: Mapping[str, Mapping[str, dict[str, Tensor]]] = field(default_factory=dict)


def gather(capture: Capture, assignment: Assignment) -> AdapterWeights:
    gathered: dict[str, Tensor] = {}
    for name, files in capture.model_files.items():
        if adapters := files.adapters:
            is_sharded = capture.scope.engines[name].is_sharded
            offered = [
                LiveTensor(w.info, assignment.select(w.info.key, w.pieces)) if is_sharded else w
                for w in capture.weights[name]
                if w.info.key in adapters.needed
            ]
            gathered |= _join(offered, collective=is_sharded)
    return AdapterWeights(gathered)


def prompt_forward(capture: Capture, weights: AdapterWeights) -> AdapterWeights:
    prompts = {}
    for name, files in capture.model_files.items():
        if adapters := files.adapters:
            engine = capture.scope.engines[name]
            # On a lazy device, the forward would cost a compilation.
            device = "cpu" if engine.is_lazy else next(engine.module.parameters()).device
            prompts[name] = adapters.run_prompt_encoders(weights.gathered, torch.device(device))
    return AdapterWeights(weights.gathered, prompts)


def _join(tensors: Sequence[LiveTensor], collective: bool) -> dict[str, Tensor]:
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
