"""The steps that put a PEFT model's adapters together on the ranks that make its small files."""

import pickle
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import prod

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from orchestrator.control.world import MAIN, RankInfo
from orchestrator.errors import CheckpointError
from orchestrator.libraries.hf_names import PROMPT_ENCODER
from orchestrator.libraries.model_files import OtherStages
from orchestrator.libraries.recipe import Recipe
from orchestrator.save import exchange
from orchestrator.save.assignment import Assignment
from orchestrator.save.capture import Capture
from orchestrator.state.module import ModuleState
from orchestrator.state.replicas import joined
from orchestrator.tensors import dtypes
from orchestrator.tensors.devices import raw_array, torch_dtype
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.host_memory import to_host_together
from orchestrator.tensors.info import TensorInfo
from orchestrator.tensors.live import LiveTensor
from orchestrator.tensors.regions import Box, Region, Span, tiling_error

_RawPieces = list[tuple[Region, Array]]
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class AdapterWeights:
    """Private copies on the host. Only ranks that describe a model have more than its encoder."""

    gathered: Mapping[str, Tensor] = field(default_factory=dict)  # by key
    others: Mapping[str, OtherStages] = field(default_factory=dict)  # by model
    # This rank's pieces of the weights that the checkpoint holds only in an adapter's file.
    pieces: Sequence[tuple[TensorInfo, Tensor]] = ()
    # By model and adapter: the tensors of the file of a method that learns prompts.
    prompts: Mapping[str, Mapping[str, dict[str, Tensor]]] = field(default_factory=dict)


def gather(rank: RankInfo, capture: Capture, assignment: Assignment) -> AdapterWeights:
    """Join the adapters from their pieces, so that the engine's own gathering is never involved."""
    adapted = {n: files.adapters for n, files in capture.model_files.items() if files.adapters}
    spread = _spread_models(capture, assignment)
    held = []
    for name, adapters in adapted.items():
        members = capture.models[name].members
        for weight in joined([w for w in members if w.info.key in adapters.needed]):
            info = weight.info._replace(in_adapter=adapters.places.get(weight.info.key, ()))
            if name in spread:
                held.append(LiveTensor(info, assignment.select(info.key, weight.pieces)))
            elif rank.describes(name) or info.name.startswith(PROMPT_ENCODER):
                held.append(LiveTensor(info, weight.pieces))
    held = _copied_to_host(held)

    infos, recipes = dict[str, TensorInfo](), defaultdict(list)
    by_key: dict[str, _RawPieces] = defaultdict(list)
    shares = [(live.info, _raw(live)) for live in held if live.info.component not in spread]
    if spread:
        own = {name: adapted[name].merge_recipe for name in spread if name in assignment.staged}
        message = _pack([live for live in held if live.info.component in spread], own)
        for received in exchange.send_to(_receivers(rank, spread), message, _tensors_in(capture)):
            theirs, tensors = _unpack(received)
            shares += tensors
            for name, recipe in theirs.items():
                recipes[name].append(recipe)
    for info, pieces in shares:
        infos.setdefault(info.key, info)
        by_key[info.key] += pieces
    gathered = {key: _join(info, by_key[key]) for key, info in infos.items()}

    others = {}
    for name, adapters in adapted.items():
        elsewhere = (
            i for k, i in infos.items() if i.component == name and k not in adapters.needed
        )
        others[name] = OtherStages(
            {_place_of(i): gathered[i.key] for i in elsewhere}, recipes[name]
        )
    verbatim = (live for live in held if live.info.key in adapted[live.info.component].verbatim)
    return AdapterWeights(gathered, others, [(v.info, t) for v in verbatim for _, t in v.pieces])


def prompt_forward(
    rank: RankInfo, capture: Capture, assignment: Assignment, weights: AdapterWeights
) -> AdapterWeights:
    """Give every rank the prompt encoders' weights, and run the encoders."""
    gathered, prompts = weights.gathered, {}
    if spread := _spread_models(capture, assignment):
        prefixes = tuple(f"{name}/{PROMPT_ENCODER}" for name in spread)
        encoders = {key: tensor for key, tensor in gathered.items() if key.startswith(prefixes)}
        message = safetensors.torch.save(encoders) if exchange.is_first() else b""
        encoders = safetensors.torch.load(exchange.broadcast(message, _tensors_in(capture)))
        gathered = encoders | {**gathered}
    for name, files in capture.model_files.items():
        if adapters := files.adapters:
            engine = capture.models[name].engine
            encoder = getattr(engine.module, "prompt_encoder", engine.module)
            # On a lazy device, the forward would cost a compilation.
            device = "cpu" if engine.is_lazy else next(encoder.parameters()).device
            prompts[name] = adapters.run_prompt_encoders(gathered, torch.device(device))
    return replace(weights, prompts=prompts)


def _spread_models(capture: Capture, assignment: Assignment) -> list[str]:
    """Name the models with adapters of which a rank may lack some part."""

    def is_spread(model: ModuleState) -> bool:
        is_sliced = any(w.is_placed and not w.is_live for w in model.members)
        return model.engine.is_sharded or model.name in assignment.staged or is_sliced

    adapted = (name for name, files in capture.model_files.items() if files.adapters)
    return [] if capture.request.is_alone else [n for n in adapted if is_spread(capture.models[n])]


def _receivers(rank: RankInfo, models: Sequence[str]) -> Collection[int]:
    """List the ranks that describe the models, by their numbers in the process group."""
    if not rank.world.workers:
        return rank.world.ranks(MAIN)
    for name in (name for name in models if len(rank.world.ranks_for(name)) != exchange.size()):
        raise CheckpointError(
            f"the adapter of {name!r} is sharded, and is joined over the default process group. "
            "Give the workers that attach it a process group of their own."
        )
    return [0]


def _tensors_in(capture: Capture) -> list[Tensor]:
    return [weight.tensor for model in capture.models.values() for weight in model.members]


def _copied_to_host(tensors: Sequence[LiveTensor]) -> list[LiveTensor]:
    """Copy the pieces together, and cast them to the dtype that the model runs in."""
    copies = iter(to_host_together([view for live in tensors for _, view in live.pieces]))
    return [
        LiveTensor(info, [(r, next(copies).to(torch_dtype(info.live_dtype))) for r, _ in pieces])
        for info, pieces in ((live.info, live.pieces) for live in tensors)
    ]


def _raw(live: LiveTensor) -> _RawPieces:
    return [(region, raw_array(tensor)) for region, tensor in live.pieces]


def _pack(tensors: Sequence[LiveTensor], recipes: Mapping[str, Recipe]) -> Array:
    """Make one rank's message: the length of a header, the header, and the pieces' bytes."""
    infos = zlib.compress(pickle.dumps([live.info for live in tensors]), 1)
    distinct: dict[tuple[Region, ...], tuple[Region, ...]] = {}  # which pickle then writes once
    cuts = (tuple(region for region, _ in live.pieces) for live in tensors)
    header = pickle.dumps((infos, [distinct.setdefault(cut, cut) for cut in cuts], recipes))
    start = np.frombuffer(len(header).to_bytes(_LENGTH_BYTES) + header, np.uint8)
    values = (array.reshape(-1).view(np.uint8) for live in tensors for _, array in _raw(live))
    return np.concatenate([start, *values])


def _unpack(message: Array) -> tuple[dict[str, Recipe], Iterator[tuple[TensorInfo, _RawPieces]]]:
    end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES].tobytes())
    infos, cuts, recipes = pickle.loads(message[_LENGTH_BYTES:end].tobytes())

    def take(region: Region, size: int) -> Array:
        nonlocal end
        start, end = end, end + size * prod(region.size)
        return message[start:end].view(f"u{size}").reshape(region.size)

    return recipes, (
        (info, [(region, take(region, dtypes.size_of(info.live_dtype))) for region in cut])
        for info, cut in zip(_parse_infos(infos), cuts, strict=True)
    )


@lru_cache(maxsize=16)  # the ranks of a stage all send the same
def _parse_infos(compressed: bytes) -> list[TensorInfo]:
    infos: list[TensorInfo] = pickle.loads(zlib.decompress(compressed))
    return infos


def _join(info: TensorInfo, pieces: _RawPieces) -> Tensor:
    if fault := tiling_error(info.shape, [region for region, _ in pieces]):
        raise CheckpointError(f"the adapter's {info.name!r} is not whole: {fault}")
    whole = torch.empty(info.shape, dtype=torch_dtype(info.live_dtype), device="cpu")
    array, box = raw_array(whole), Box.whole(info.shape)
    for region, values in pieces:
        if isinstance(region, Span):
            array.reshape(-1)[region.start : region.stop] = values
        else:
            array[region.slices_in(box)] = values
    return whole


def _place_of(info: TensorInfo) -> tuple[str, str]:
    if not info.in_adapter:
        raise CheckpointError(
            f"PEFT computes its file from {info.name!r}, so every rank must hold that layer"
        )
    file, name = info.in_adapter
    return file, name
