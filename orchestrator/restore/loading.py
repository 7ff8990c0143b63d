"""The steps that change the live state: fill its tensors, then hand the rest to its owners."""

from contextlib import closing
from functools import cache
from itertools import islice, starmap
from typing import Any

import torch
from torch import Tensor

from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError, reading
from orchestrator.formats.ours.shard import SMALL_BYTES
from orchestrator.libraries.owners import load_merge_state, tuner_layers
from orchestrator.restore.mismatches import Leftovers
from orchestrator.restore.targets import Match, Targets
from orchestrator.restore.upgrade import is_known_finite
from orchestrator.state.divergence import Baseline, find_non_finite, numbers_in
from orchestrator.state.extras import Refill, label_of, load_state, naming
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.storage import Location
from orchestrator.tensors import devices
from orchestrator.tensors.devices import boxed, load_into, torch_dtype
from orchestrator.tensors.info import BUFFER
from orchestrator.tensors.live import Pieces
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box, Region
from orchestrator.tensors.streams import wait_for_devices
from orchestrator.util.threads import prefetch_map
from orchestrator.util.waiting import track_progress

_Derived = dict[str, dict[str, Tensor]]  # by model and name: what `load_state_dict` is to take
_Piece = tuple[str, torch.dtype, Region, Tensor, Readable]  # with the dtype that it ends up in

_BATCH = 32  # of small pieces, which one request mostly serves together
_AHEAD = 16  # so that one slow read does not hold up the others


def load(rank: RankInfo, targets: Targets, folder: Location, matched: Match) -> _Derived:
    tensors: list[tuple[str, torch.dtype | None, Pieces, Readable]] = []
    loaded: _Derived = {}
    for model in matched.models:
        live = model.live
        empty = loaded[live.name] = {n: live.allocate(n, t) for n, t in model.tensors.items()}
        for weight, stored in model.weights:
            dtype = torch_dtype(weight.info.live_dtype)
            tensors.append((repr(model.prefix + weight.info.name), dtype, weight.pieces, stored))
        for name, stored in model.tensors.items():
            dtype = live.derived.get(name, empty[name]).dtype
            tensors.append((repr(model.prefix + name), dtype, live.cut(empty[name]), stored))
    with reading():
        for name, saved in matched.states.items():
            if isinstance(optimizer := targets.statefuls[name], OptimizerSet):
                moments = optimizer.prepare(saved, matched.entries)
                tensors += [(f"the state of {optimizer.name!r}", None, *each) for each in moments]
        small: list[_Piece] = []
        large: list[_Piece] = []
        for name, wanted, pieces, stored in tensors:
            for region, view in pieces:
                piece = (name, wanted or view.dtype, region, view, stored)
                (small if view.nbytes <= SMALL_BYTES else large).append(piece)
        readers = folder.readers(rank.cores)
        _load(large, 1, readers)
        # With no wait to hide, threads would only pass the GIL back and forth.
        _load(small, _BATCH, 1 if folder.is_local else readers)
        matched.verify_reads()
    return loaded


def _load(pieces: list[_Piece], batch: int, readers: int) -> None:
    chunks = (
        (name, dtype, target, stored, box)
        for name, dtype, region, view, stored in pieces
        for box, target in boxed(region, view, stored.shape)
    )
    batches = iter(lambda: [*islice(chunks, batch)], [])
    loading = prefetch_map(lambda each: [*starmap(load_checked, each)], batches, readers, _AHEAD)
    with closing(loading):  # so that no read outlasts this step
        for _ in track_progress(loading):
            pass


def apply(targets: Targets, matched: Match, loaded: _Derived) -> Leftovers:
    wait_for_devices(targets.views)
    engines = [model.engine for model in targets.models.values()]
    for engine in engines:
        engine.after_load()
    left = Leftovers(matched.mismatches, set(), set())
    for model in matched.models:
        live = model.live
        entries, filled = loaded[live.name] | model.objects, (w for w, _ in model.weights)
        # First, since a load hook may compute one anew.
        for buffer, values in (*model.buffers, *model.own_buffers.values()):
            with torch.inference_mode(buffer.is_inference()):
                buffer.detach().copy_(values)
        for name in live.load(entries, filled):
            is_its_own = name in live.derived or name in live.objects
            (left.ignored if is_its_own else left.refused).add(model.prefix + name)
        for prefix, layer in tuner_layers(live.modules):
            load_merge_state(layer, model.merges.get(prefix))
        for layer, scaling in model.scalings:
            layer.scaling.update(scaling)
        targets.state.unsaved_buffers[live.name].reset(live.modules)
        targets.state.own_buffers[live.name].reset(live.weights, model.own_buffers)
    targets.state.baseline = _baseline_of(matched)
    if matched.branches_rng:
        targets.state.rng.branch(matched.restored.step or 0)
    for name, saved in matched.states.items():
        advice = f". To go on without it, pass skip={[name.rpartition('/')[2]]}."
        with naming(f"the load_state_dict() of {label_of(name)}", advice):
            load_state(targets.statefuls[name], saved)
    for group, rate in matched.rates:
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
    for engine in engines:
        engine.after_optimizer_load()
    return left


def load_checked(name: str, dtype: torch.dtype, target: Tensor, stored: Readable, box: Box) -> None:
    """Load a box, but refuse a number that a cast to `dtype` would turn into an infinity.

    `dtype` is the one that the values end up in, which may be narrower than the target's.
    """
    source = torch_dtype(stored.dtype)
    is_master = target.dtype is source and dtype is torch.bfloat16  # which has float32's range
    if is_master or not (bounds := _bounds(source, dtype)):
        load_into(target, stored, box)
        return
    values = devices.load(stored, box)
    numbers = values if source.is_signed and source.itemsize > 1 else values.double()
    low, high = (each.item() for each in numbers.aminmax()) if values.numel() else (0, 0)
    if not bounds[0] <= low <= high <= bounds[1]:  # or some are not finite
        values = numbers.double()
        is_beyond = values.isfinite() & ((values < bounds[0]) | (values > bounds[1]))
        # A mask is filled with the extreme of its type, and gets that of the new type.
        is_refused = is_beyond & (values.abs() != _range_of(source)[1])
        if is_refused.any():
            raise CheckpointError(
                f"{name} holds {values[is_refused][0].item():.6g}, which overflows {dtype}. Build "
                f"the model in a wider dtype, such as {source}."
            )
        values = torch.where(is_beyond, values.clamp(*_range_of(dtype)), values)
    target.copy_(values)


@cache
def _bounds(source: torch.dtype, dtype: torch.dtype) -> tuple[float, float] | None:
    """Give the range of numbers that fit `dtype` after rounding, or None if all of `source` do."""
    if any(each.is_complex or each is torch.bool for each in (source, dtype)) or source is dtype:
        return None
    slack = 1 + torch.finfo(dtype).eps / 4 if dtype.is_floating_point else 1
    (low, high), (least, most) = _range_of(dtype), _range_of(source)
    return None if low <= least and most <= high else (low * slack, high * slack)


def _range_of(dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def _baseline_of(matched: Match) -> Baseline:
    """Record what is finite in the loaded state, and must therefore stay so in later saves."""
    values: list[tuple[str, Any]] = []
    for model in matched.models:
        buffers = (weight for weight, _ in model.weights if weight.info.role == BUFFER)
        values += [(each.info.key, view) for each in buffers for _, view in each.pieces]
        values += numbers_in(model.objects, f"module/{model.live.name}")
    for name, state in matched.states.items():
        if name.startswith("state/"):
            values += numbers_in(state.state if isinstance(state, Refill) else state, name)
    seen, expected = [*dict(values)], find_non_finite(values)
    if (manifest := matched.manifest) and is_known_finite(manifest):
        return Baseline([*seen, *matched.entries], manifest.expected_non_finite | expected)
    return Baseline(seen, expected)
