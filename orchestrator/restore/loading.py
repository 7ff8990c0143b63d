"""The steps that change the live state: fill its tensors, then hand the rest to its owners."""

from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError, reading
from orchestrator.formats.ours.shard import SMALL_BYTES
from orchestrator.libraries.optimizers import refresh_copies
from orchestrator.libraries.owners import load_merge_state, tuner_layers
from orchestrator.libraries.wrappers import is_dtensor
from orchestrator.restore.mismatches import Leftovers
from orchestrator.restore.targets import Match, Targets
from orchestrator.restore.upgrade import is_known_finite
from orchestrator.state.divergence import Baseline, find_non_finite, numbers_in
from orchestrator.state.extras import Refill, belongs_to_rank, gpus_of, label_of, load_state, naming
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.storage import Location
from orchestrator.tensors import devices
from orchestrator.tensors.devices import boxed, load_into, torch_dtype
from orchestrator.tensors.info import BUFFER
from orchestrator.tensors.live import Pieces
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box, Region
from orchestrator.tensors.streams import is_accelerator
from orchestrator.tensors.uploads import Ring, uploading
from orchestrator.util.threads import prefetch_map
from orchestrator.util.waiting import track_progress

_BATCH = 32  # of small pieces, which one request mostly serves together
_AHEAD = 16  # so that one slow read does not hold up the others


class Loaded(NamedTuple):
    derived: dict[str, dict[str, Tensor]]  # by model and name: what `load_state_dict` is to take
    non_finite: list[tuple[str, float]]  # the keys of such buffers, each with a value like theirs


class _Load(NamedTuple):
    """A stored tensor, and what it is loaded as."""

    name: str  # in messages
    stored: Readable
    dtype: torch.dtype | None = None  # that it ends up in, if that may not be its targets'
    buffer: str | None = None  # its key, if it is one


_Piece = tuple[_Load, Region, Tensor]


def load(rank: RankInfo, targets: Targets, folder: Location, matched: Match) -> Loaded:
    tensors: list[tuple[_Load, Pieces]] = []
    loaded = Loaded({}, [])
    for model in matched.models:
        live = model.live
        empty = {name: live.allocate(name, stored) for name, stored in model.tensors.items()}
        loaded.derived[live.name] = empty
        for weight, stored in model.weights:
            info, dtype = weight.info, torch_dtype(weight.info.live_dtype)
            key = info.key if info.role == BUFFER else None
            tensors.append(
                (_Load(repr(model.prefix + info.name), stored, dtype, key), weight.pieces)
            )
        for name, stored in model.tensors.items():
            like = live.derived.get(name, empty[name])
            if is_accelerator(like.device) and not is_dtensor(like):
                targets.placement.send(empty[name], like.device)
            tensors.append(
                (_Load(repr(model.prefix + name), stored, like.dtype), live.cut(empty[name]))
            )
    with reading():
        for name, saved in matched.states.items():
            if isinstance(optimizer := targets.statefuls[name], OptimizerSet):
                label = f"the state of {optimizer.name!r}"
                moments = optimizer.prepare(saved, matched.entries, targets.placement)
                tensors += [(_Load(label, stored), pieces) for pieces, stored in moments]
        tensors += [(_Load(repr(name), stored), pieces) for name, pieces, stored in matched.sharded]
        small: list[_Piece] = []
        large: list[_Piece] = []
        for what, pieces in tensors:
            for region, view in pieces:
                (small if view.nbytes <= SMALL_BYTES else large).append((what, region, view))
        readers = folder.readers(rank.cores)
        with uploading((view for *_, view in large + small), readers) as ring:
            loaded.non_finite.extend(_load(large, ring, 1, readers))
            # With no wait to hide, threads would only pass the GIL back and forth.
            loaded.non_finite.extend(_load(small, ring, _BATCH, 1 if folder.is_local else readers))
        matched.verify_reads()
    return loaded


def _load(pieces: list[_Piece], ring: Ring, batch: int, readers: int) -> list[tuple[str, float]]:
    """Fill the pieces. Look at buffers on their way, since a GPU would take a wait for each."""
    non_finite: list[tuple[str, float]] = []

    def fill(chunks: list[tuple[_Load, Box, Tensor]]) -> None:
        for (name, stored, dtype, buffer), box, target in chunks:
            with ring.filling(target) as values:
                load_checked(name, dtype or target.dtype, values, stored, box)
                if buffer and (found := find_non_finite([(buffer, values)])):
                    non_finite.append((buffer, float(found[buffer])))

    chunks = (
        (what, *chunk)
        for what, region, view in pieces
        for chunk in boxed(region, view, what.stored.shape)
    )
    loading = prefetch_map(fill, iter(lambda: [*islice(chunks, batch)], []), readers, _AHEAD)
    with closing(loading):  # so that no read outlasts this step
        for _ in track_progress(loading):
            pass
    return non_finite


def apply(targets: Targets, matched: Match, loaded: Loaded) -> Leftovers:
    baseline = _baseline_of(matched, loaded)  # while the tensors that it looks at are on the host
    _move_to_devices(targets, matched)
    engines = [model.engine for model in targets.models.values()]
    for engine in engines:
        engine.after_load()
    left = Leftovers(matched.mismatches, set(), set())
    for model in matched.models:
        live = model.live
        entries, filled = loaded.derived[live.name] | model.objects, (w for w, _ in model.weights)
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
    restored = {id(weight.member) for model in matched.models for weight in model.live.members}
    for optimizer in targets.state.torch_optimizers:
        refresh_copies(optimizer, restored)
    targets.state.baseline = baseline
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


def _move_to_devices(targets: Targets, matched: Match) -> None:
    """Put the tensors within non-tensor state on their GPUs."""
    placement = targets.placement
    weights = {view.data_ptr() for view in targets.views} if targets.state.gpus else set()
    for name, saved in _users_states(matched) if targets.state.gpus else ():
        owner = targets.statefuls[name]
        was_on_gpu = any(value in placement for _, value in numbers_in(saved, name))
        # A loader's `state_dict` would start its workers. Any may fail until it has been restored.
        if (was_on_gpu or gpus_of(owner)) and not belongs_to_rank(owner):
            with suppress(Exception):
                placement.follow(saved, owner.state_dict(), weights)
    placement.move()


def _users_states(matched: Match) -> Iterator[tuple[str, Any]]:
    for name, state in matched.states.items():
        if name.startswith("state/"):
            yield name, state.state if isinstance(state, Refill) else state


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


def _baseline_of(matched: Match, loaded: Loaded) -> Baseline:
    """Record what is finite in the loaded state, and must therefore stay so in later saves."""
    values: list[tuple[str, Any]] = []
    for model in matched.models:
        buffers = (weight for weight, _ in model.weights if weight.info.role == BUFFER)
        values += [(each.info.key, 0.0) for each in buffers if each.pieces]
        values += numbers_in(model.objects, f"module/{model.live.name}")
    for name, state in _users_states(matched):
        values += numbers_in(state, name)
    seen, expected = [*dict(values)], find_non_finite([*values, *loaded.non_finite])
    if (manifest := matched.manifest) and is_known_finite(manifest):
        return Baseline([*seen, *matched.entries], manifest.expected_non_finite | expected)
    return Baseline(seen, expected)
