"""The steps that put a PEFT model's adapters together on every rank."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.errors import CheckpointError
from orchestrator.libraries.model_files import OtherStages
from orchestrator.save.assignment import Assignment
from orchestrator.save.capture import Capture
from orchestrator.state.replicas import joined
from orchestrator.tensors.devices import to_host, torch_dtype
from orchestrator.tensors.info import TensorInfo
from orchestrator.tensors.live import Pieces
from orchestrator.tensors.regions import Box, Span, tiling_error


@dataclass(frozen=True)
class AdapterWeights:
    """Private copies on the host."""

    gathered: Mapping[str, Tensor] = field(default_factory=dict)  # by key
    others: Mapping[str, OtherStages] = field(default_factory=dict)  # by model
    # By model and adapter: the tensors of the file of a method that learns prompts.
    prompts: Mapping[str, Mapping[str, dict[str, Tensor]]] = field(default_factory=dict)


class _Share(NamedTuple):
    """One rank's share of an adapter's weight, in the dtype that the model runs in."""

    info: TensorInfo
    place: tuple[str, str] | None
    pieces: Pieces


def gather(capture: Capture, assignment: Assignment) -> AdapterWeights:
    """It works on pieces, so the engine's own gathering and its bookkeeping are never involved."""
    gathered: dict[str, Tensor] = {}
    others = {}
    for name, files in capture.model_files.items():
        if not (adapters := files.adapters):
            continue
        model = capture.models[name]
        is_sliced = any(w.is_placed and not w.is_live for w in model.members)
        is_spread = model.engine.is_sharded or assignment.has_stages or is_sliced
        mine = []
        for weight in joined([w for w in model.members if w.info.key in adapters.needed]):
            info, dtype = weight.info, torch_dtype(weight.info.live_dtype)
            pieces = assignment.select(info.key, weight.pieces) if is_spread else weight.pieces
            copies = [(region, to_host(view).to(dtype)) for region, view in pieces]
            mine.append(_Share(info, adapters.places.get(info.key), copies))
        shares = [(mine, adapters.merge_recipe if assignment.has_stages else None)]
        if is_spread and not capture.request.is_alone:
            shares *= dist.get_world_size()
            dist.all_gather_object(shares, shares[0])
        by_key = defaultdict(list)
        for share in (share for own, _ in shares for share in own):
            by_key[share.info.key].append(share)
        gathered |= {key: _join(parts) for key, parts in by_key.items()}
        elsewhere = (parts[0] for key, parts in by_key.items() if key not in adapters.needed)
        others[name] = OtherStages(
            {_place_of(share): gathered[share.info.key] for share in elsewhere},
            [recipe for _, recipe in shares if recipe],
        )
    return AdapterWeights(gathered, others)


def prompt_forward(capture: Capture, weights: AdapterWeights) -> AdapterWeights:
    prompts = {}
    for name, files in capture.model_files.items():
        if adapters := files.adapters:
            engine = capture.models[name].engine
            # On a lazy device, the forward would cost a compilation.
            device = "cpu" if engine.is_lazy else next(engine.module.parameters()).device
            prompts[name] = adapters.run_prompt_encoders(weights.gathered, torch.device(device))
    return replace(weights, prompts=prompts)


def _join(parts: Sequence[_Share]) -> Tensor:
    info, pieces = parts[0].info, [piece for share in parts for piece in share.pieces]
    if fault := tiling_error(info.shape, [region for region, _ in pieces]):
        raise CheckpointError(f"the adapter's {info.name!r} is not whole: {fault}")
    whole = torch.empty(info.shape, dtype=torch_dtype(info.live_dtype), device="cpu")
    for region, values in pieces:
        if isinstance(region, Span):
            whole.view(-1)[region.start : region.stop] = values
        else:
            whole[region.slices_in(Box.whole(info.shape))] = values
    return whole


def _place_of(share: _Share) -> tuple[str, str]:
    if not share.place:
        raise CheckpointError(
            f"PEFT computes its file from {share.info.name!r}, so every rank must hold that layer"
        )
    return share.place
