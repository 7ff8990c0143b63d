"""`resume=True`: another tool's training state, put into the terms of our own format."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from orchestrator.control.rank import Rank
from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.formats.containers.values import Opaque
from orchestrator.formats.foreign import progress, trees
from orchestrator.formats.foreign.progress import SavedOptimizer, kind_of
from orchestrator.formats.source import MASTER, Source
from orchestrator.restore.match import Match
from orchestrator.restore.optimizers import match_optimizers
from orchestrator.restore.pairing import Pairing, choose
from orchestrator.restore.schedulers import Scheduled
from orchestrator.restore.targets import Targets
from orchestrator.state.extras import belongs_to_rank
from orchestrator.state.listed import as_one, items_of
from orchestrator.state.optimizer import Document, OptimizerState, portable
from orchestrator.state.optimizer_dict import usual_frame
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.state.training_state import RNG
from orchestrator.tensors.derived import Reshape
from orchestrator.tensors.devices import load
from orchestrator.tensors.info import MOMENT, NUMBER, STATISTIC, TensorInfo
from orchestrator.tensors.pieces import Readable, from_array
from orchestrator.tensors.regions import Box

_GENERATORS = {
    "python": ("python", "random", "random_state"),
    "numpy": ("numpy", "numpy_random_seed"),
    "torch": ("torch", "cpu", "torch_manual_seed"),
    "cuda": ("cuda", "torch_cuda_manual_seed"),
}
_RANDOM = ("rng", "rng_state", "rng_states", "torch_rng_state", "random_state")
# Of torch's Adam, DeepSpeed's and Apex's, and transformers'. RAdam and others have none of these.
_OF_ADAM = {"amsgrad", "bias_correction", "correct_bias"}
_OF_LATER_VERSIONS = {"maximize", "decoupled_weight_decay", "verbose"}


def match_training(
    found: Match, rank: Rank, targets: Targets, source: Source, step: int | None
) -> None:
    """Once the models are matched. `step` is for a source that has none."""
    recorded = progress.step_of(source)
    if recorded is None and step is None:
        raise CheckpointError(f"{source.folder} does not say which step it is of; pass step=")
    if None not in (recorded, step) and step != recorded:
        raise CheckpointError(f"{source.folder} is of step {recorded}, not {step}; name another")
    found.restored = replace(found.restored, step=recorded if step is None else step)
    scheduled = _match_optimizers(found, targets, source)
    _match_state(found, targets, source, scheduled, rank.world.size)
    for name in targets.documents:
        if name.startswith("engine/"):
            found.documents[name] = _engine_state(source, found.restored.step)
    if random := _random_state(found, rank, source, targets.documents[RNG].state_dict()):
        found.documents[RNG] = random


def _match_optimizers(found: Match, targets: Targets, source: Source) -> list[Scheduled]:
    sets = {n: each for n, each in targets.documents.items() if isinstance(each, OptimizerSet)}
    live = [optimizer for each in sets.values() for optimizer in each.optimizers]
    saved = {name: each for name, each in progress.optimizers_in(source).items() if each.groups}
    if live and not saved:
        raise CheckpointError(
            f"{source.folder} holds no optimizer that can be continued. Leave out resume=True to "
            "start from its weights."
        )
    listed = [
        tensor
        for engine in targets.state.engines.values()
        if (own := engine.own_optimizer())
        for tensor in engine.trained_by(own)
    ]
    places = {id(tensor): place for place, tensor in enumerate(listed)}
    pairing = Pairing(found.models, saved, lambda weight: places.get(id(weight.member), 0))
    pairs = pairing.pair(live)
    found.mismatches.unused |= saved.keys() - {name for name, _ in pairs}
    entries = {
        weight.info.key: (weight.info, stored)
        for model in found.models
        for weight, stored in model.weights
    }
    documents = {
        id(optimizer): _document(optimizer, own, entries)
        for optimizer, (_, own) in zip(live, pairs, strict=True)
    }
    for model in found.models:
        model.weights = [(weight, entries[weight.info.key][1]) for weight, _ in model.weights]
    found.entries = {k: (info._replace(dtype=t.dtype), t) for k, (info, t) in entries.items()}
    return [
        match_optimizers(
            found, name, each, {0: {"parts": [documents[id(o)] for o in each.optimizers]}}, True
        )
        for name, each in sets.items()
    ]


def _document(
    live: OptimizerState, saved: SavedOptimizer, entries: dict[str, tuple[TensorInfo, Readable]]
) -> Document:
    """As `OptimizerState.state_dict`. Its tensors go into `entries`, as do any masters."""
    objects: dict[str, dict[str, Any]] = {}
    for info in (weight.info for weight in live.weights):
        for slot, value in saved.state.get(info.key, {}).items():
            role, key = STATISTIC, f"{live.name}/{info.key}/{slot}"
            if type(value) in (bool, int, float):
                role, value = NUMBER, from_array(np.array(value))
            elif not trees.is_tensor(value):
                objects.setdefault(info.key, {})[slot] = _loaded(key, value)
                continue
            elif slot != "step" and value.shape in (info.shape, (np.prod(info.shape),)):
                role, value = (
                    MOMENT,
                    value if value.shape == info.shape else Reshape(value, info.shape),
                )
            if slot == MASTER:
                entries[info.key] = (info, value)
            else:
                entries[key] = (TensorInfo(key, role, value.dtype, value.shape, value.dtype), value)
    groups = [
        {"parameters": group.members, "settings": _loaded(live.name, portable(group.settings))}
        for group in saved.groups
    ]
    shared, extras = _loaded(live.name, (saved.shared_state, saved.extras))
    frame = usual_frame(shared) | extras
    return {"family": _family(live, saved), "groups": groups, "objects": objects, "frame": frame}


def _family(live: OptimizerState, saved: SavedOptimizer) -> str:
    """No tool records the optimizer's class, but its settings give it away."""
    settings = saved.groups[0].settings.keys()
    is_adam = bool(settings & _OF_ADAM) and settings >= {"betas", "eps"}
    if live.family == "Adam":
        return (
            "Adam"
            if is_adam
            else f"an optimizer with {format_names(portable(saved.groups[0].settings))}"
        )
    if is_adam and not live.setting_names & _OF_ADAM:
        return "Adam"
    lacking = live.setting_names - settings - _OF_LATER_VERSIONS
    return f"an optimizer without {format_names(lacking)}" if lacking else live.family


def _match_state(
    found: Match, targets: Targets, source: Source, scheduled: list[Scheduled], ranks: int
) -> None:
    """Schedulers and scalers by their kind, and all else by its name."""
    helpers = progress.helpers_in(source)
    live = {
        name: [item.state_dict() for item in items_of(value)]
        for name, value in targets.state.extras.items()
    }
    totals = Counter(kind_of(state) for states in live.values() for state in states)
    places, used = Counter[str | None](), set()
    for name, states in live.items():
        value, restored = targets.state.extras[name], []
        for state in states:
            kind = kind_of(state)
            if kind and (alike := [n for n in helpers if helpers[n].kind == kind]):
                same = [n for n in alike if _has_same_keys(state, helpers[n].state)]
                if not same:
                    found.mismatches.conflicts.add(
                        f"{name!r} is another kind of {kind} than {alike[0]!r} was"
                    )
                    break
                used.add(chosen := choose(name, (places[kind], totals[kind]), same))
                restored.append(_loaded(name, helpers[chosen].state, state))
                places[kind] += 1
            elif not belongs_to_rank(value) or ranks == 1:
                restored += [_loaded(name, each, state) for each in _by_name(name, state, source)]
        if len(restored) == len(states):
            found.documents[f"state/{name}"] = _regrouped(name, value, restored, scheduled)
        elif any(states):  # a scaler that is turned off has none
            found.mismatches.afresh.add(name)
    found.mismatches.unused |= helpers.keys() - used


def _has_same_keys(live: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """DCP leaves out whatever is empty, as LambdaLR's `[{}]`."""
    only_live = (
        key
        for key in live.keys() - saved.keys()
        if live[key] not in ({}, [{}] * _length(live[key]))
    )
    differing = {*only_live, *(saved.keys() - live.keys())} - _OF_LATER_VERSIONS
    return all(key.startswith("_") and key != "_schedulers" for key in differing)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list) else 0


def _by_name(name: str, live: Any, source: Source) -> list[Any]:
    """The one entry of that name or, for a dict, the entries that its keys name."""
    if name in source.state:
        return [source.state[name]()]
    if len(inner := [each[name] for _, each in progress.dicts_in(source) if name in each]) == 1:
        return inner
    if isinstance(live, dict) and live and live.keys() <= source.state.keys():
        return [{key: source.state[key]() for key in live}]
    return []


def _regrouped(name: str, value: Any, states: list[Any], scheduled: list[Scheduled]) -> Any:
    rates = [len(state.get("base_lrs", ())) if kind_of(state) else 0 for state in states]
    for each in scheduled:
        if each.has_moved(value) and rates == [len(groups) for groups in each.saved[0]]:
            return each.regrouped(name, lambda _: as_one(states)) or as_one(states)
    return as_one(states)


def _engine_state(source: Source, step: int | None) -> dict[str, Any]:
    """For a DeepSpeed engine, which takes the counters that it knows."""
    saved = {n: source.state[n]() for n in ("global_samples", "skipped_steps") if n in source.state}
    scaler = source.state["loss_scaler"]() if "loss_scaler" in source.state else {}
    return {"counters": saved | {"global_steps": step}, "scaler": scaler}


def _random_state(found: Match, rank: Rank, source: Source, live: dict[str, Any]) -> Any:
    states = source.random_states or [source.state[n] for n in _RANDOM if n in source.state][:1]
    if len(states) != rank.world.size:
        found.mismatches.dropped_rank_state |= {"RNG"} if states else set()
        return None
    saved = states[rank.index]() or {}
    saved = saved if isinstance(saved, dict) else {"torch": saved} if trees.is_tensor(saved) else {}
    with parsing(f"the random state in {source.folder}"):
        own = {
            ours: _loaded(RNG, saved[n])
            for ours, names in _GENERATORS.items()
            for n in names
            if n in saved
        }
        if "python" in own:
            version, words, gauss = own["python"]
            own["python"] = (version, np.array(words, np.uint32), gauss)
        if isinstance(own.get("cuda"), list | tuple):  # one for each GPU of the node
            own["cuda"] = (
                own["cuda"][torch.cuda.current_device() % len(own["cuda"])]
                if "cuda" in live
                else None
            )
    return live | {name: value for name, value in own.items() if name in live}


def _loaded(name: str, saved: Any, live: Any = None) -> Any:
    """With its tensors read. From `live` come the keys that DCP has turned into text, and code."""
    if isinstance(saved, Opaque):
        if callable(live):
            return live
        raise CheckpointError(
            f"the source's {name!r} holds {saved.class_name}, which cannot be taken over: no code "
            "from a checkpoint is run"
        )
    if isinstance(saved, dict):
        live = live if isinstance(live, dict) else {}
        keys = {str(key): key for key in live}
        entries = {keys.get(key, key): value for key, value in saved.items()}
        entries = {key: _loaded(name, value, live.get(key)) for key, value in entries.items()}
        is_counter = isinstance(live, Counter) or isinstance(saved, Counter)
        return Counter(entries) if is_counter else {**live, **entries}
    if isinstance(saved, list | tuple):
        twins = (
            live
            if isinstance(live, list | tuple) and len(live) == len(saved)
            else [None] * len(saved)
        )
        return type(saved)(_loaded(name, *pair) for pair in zip(saved, twins, strict=True))
    return load(saved, Box.whole(saved.shape)) if trees.is_tensor(saved) else saved
