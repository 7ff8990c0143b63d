"""Implements `resume=True`: puts another tool's training state into the terms of our own format.

That is all but the weights: the step, optimizers, `state=`, engines and random state.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.formats.containers.values import Opaque
from orchestrator.formats.foreign import progress, trees
from orchestrator.formats.foreign.progress import SavedOptimizer, kind_of
from orchestrator.formats.source import MASTER, Source
from orchestrator.libraries.wrappers import is_sharded
from orchestrator.restore.optimizers import Scheduled, match_optimizers
from orchestrator.restore.pairing import Pairing, choose, in_numeric_order
from orchestrator.restore.targets import Match, Targets
from orchestrator.state.extras import LiveDict, Refill, as_one, belongs_to_rank, items_of
from orchestrator.state.optimizer import NonTensorDict, OptimizerState, portable
from orchestrator.state.optimizer_dict import usual_frame
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.state.training_state import RNG
from orchestrator.tensors.devices import load
from orchestrator.tensors.info import FROZEN, MOMENT, NUMBER, STATISTIC, TensorInfo
from orchestrator.tensors.pieces import Readable, from_array
from orchestrator.tensors.regions import Box

_GENERATORS = {
    "python": ("python", "random", "random_state"),
    "numpy": ("numpy", "numpy_random_seed"),
    "torch": ("torch", "cpu", "torch_manual_seed"),
    "cuda": ("cuda", "torch_cuda_manual_seed"),
    "xpu": ("xpu", "torch_xpu_manual_seed"),
}
_RANDOM = ("rng", "rng_state", "rng_states", "torch_rng_state", "random_state")

# Of torch's Adam, DeepSpeed's and Apex's, and transformers'. RAdam and others have none of these.
_OF_ADAM = {"amsgrad", "bias_correction", "correct_bias"}
_OF_LAMB = {"grad_averaging", "max_coeff"}  # apex's and DeepSpeed's, which have Adam's settings too
# Settings by which kinds of optimizer differ, and a slot of one that has only Adam's settings.
_TELLING = {"betas", "eps", "momentum", "alpha", "rho", "momentum_decay", "lr_decay"}
_OF_ADAMAX = "exp_inf"
_OF_LATER_VERSIONS = {"maximize", "decoupled_weight_decay"}


def match_training(
    found: Match, rank: RankInfo, targets: Targets, source: Source, step: int | None
) -> None:
    """Match the training state, after the models. `step` is for a source that records none."""
    scheduled, places = _match_optimizers(found, targets, source)
    path, recorded = found.restored.path, progress.recorded_step(source)
    if None not in (recorded, step) and step != recorded:
        raise CheckpointError(f"{path} is of step {recorded}, not {step}; name another")
    if step is None and (step := progress.step_of(source)) is None:
        raise CheckpointError(f"{path} does not say which step it is of; pass step=")
    found.restored = replace(found.restored, step=step)
    _match_state(found, targets, source, scheduled, places, rank.world.size)
    for name in targets.statefuls:
        if name.startswith("engine/"):
            found.states[name] = _engine_state(source, found.restored.step)
    if RNG in targets.statefuls:
        random = _random_state(found, rank, source, targets.statefuls[RNG].state_dict())
        found.states |= {RNG: random} if random else {}
        found.branches_rng = not random


def _engine_state(source: Source, step: int | None) -> dict[str, Any]:
    """Collect the counters and loss scaler for a DeepSpeed engine, which takes what it knows."""
    saved = {n: source.state[n]() for n in ("global_samples", "skipped_steps") if n in source.state}
    scaler = source.state["loss_scaler"]() if "loss_scaler" in source.state else {}
    return {"counters": saved | {"global_steps": step}, "scaler": scaler}


def _random_state(found: Match, rank: RankInfo, source: Source, live: dict[str, Any]) -> Any:
    states = source.random_states or [source.state[n] for n in _RANDOM if n in source.state][:1]
    if len(states) != rank.world.size:
        found.mismatches.has_new_seeds = bool(states)
        return None
    saved = states[rank.index]() or {}
    saved = saved if isinstance(saved, dict) else {"torch": saved} if trees.is_tensor(saved) else {}
    with parsing(f"the random state in {source.folder}"):
        own = {
            ours: _read_values(RNG, saved[n])
            for ours, names in _GENERATORS.items()
            for n in names
            if n in saved
        }
        if "python" in own:
            version, words, gauss = own["python"]
            own["python"] = (version, np.array(words, np.uint32), gauss)
        for kind in own.keys() & live.keys() & {"cuda", "xpu"}:
            if isinstance(
                listed := own[kind], list | tuple
            ):  # by index, which is all that is known
                by_index = {index: listed[index % len(listed)] for index in live[kind]["states"]}
                own[kind] = live[kind] | {"states": by_index}
    return live | {name: value for name, value in own.items() if name in live}


def _match_optimizers(
    found: Match, targets: Targets, source: Source
) -> tuple[list[Scheduled], dict[int, int]]:
    """Match the optimizers. Also return each one's position in the source, by its `id`."""
    sets = {n: each for n, each in targets.statefuls.items() if isinstance(each, OptimizerSet)}
    live = [optimizer for each in sets.values() for optimizer in each.optimizers]
    saved = {name: each for name, each in progress.optimizers_in(source).items() if each.groups}
    if live and not saved:
        raise CheckpointError(
            f"{found.restored.path} holds no optimizer that can be continued. Leave out "
            "resume=True to start from its weights, or pass skip=['optimizer'] to keep its step."
        )
    listed = [
        tensor
        for engine in targets.state.engines.values()
        if (own := engine.own_optimizer())
        for tensor in engine.trained_by(own)
    ]
    places = {id(tensor): place for place, tensor in enumerate(listed)}
    pairing = Pairing(source, found.models, saved, lambda weight: places.get(id(weight.member), 0))
    pairs = pairing.pair(live)
    if len(live) == len(targets.state.torch_optimizers):  # or the others' are skipped
        found.mismatches.unused |= saved.keys() - {name for name, _ in pairs}
    entries = {
        weight.info.key: (weight.info, stored)
        for model in found.models
        for weight, stored in model.weights
    }
    converted = {
        id(optimizer): _convert_optimizer(optimizer, own, entries)
        for optimizer, (_, own) in zip(live, pairs, strict=True)
    }
    for model in found.models:
        model.weights = [(weight, entries[weight.info.key][1]) for weight, _ in model.weights]
    found.entries = {k: (info._replace(dtype=t.dtype), t) for k, (info, t) in entries.items()}
    scheduled = [
        match_optimizers(
            found, name, each, {0: {"parts": [converted[id(o)] for o in each.optimizers]}}, True
        )
        for name, each in sets.items()
    ]
    order = sorted(saved, key=in_numeric_order)
    return scheduled, {
        id(o.optimizer): order.index(name) for o, (name, _) in zip(live, pairs, strict=True)
    }


def _convert_optimizer(
    live: OptimizerState, saved: SavedOptimizer, entries: dict[str, tuple[TensorInfo, Readable]]
) -> NonTensorDict:
    """Build what `OptimizerState.state_dict` would give, and put the tensors into `entries`.

    A master weight in the optimizer's state replaces the model's entry.
    """
    objects: dict[str, dict[str, Any]] = {}
    for info in (weight.info for weight in live.weights):
        for slot, value in saved.state.get(info.key, {}).items():
            role, key = STATISTIC, f"{live.name}/{info.key}/{slot}"
            if type(value) in (bool, int, float):
                role, value = NUMBER, from_array(np.array(value))
            elif not trees.is_tensor(value):
                objects.setdefault(info.key, {})[slot] = _read_values(key, value)
                continue
            elif slot != "step" and value.shape == info.shape:
                role = MOMENT
            if slot == MASTER:
                entries[info.key] = (info, value)
            else:
                entries[key] = (TensorInfo(key, role, value.dtype, value.shape, value.dtype), value)
    groups = [
        {"parameters": group.members, "settings": _read_values(live.name, portable(group.settings))}
        for group in saved.groups
    ]
    # An optimizer that was given frozen weights too has not trained them either.
    listed = set(saved.members)
    for weights in live.weights_by_group():
        keys = {weight.info.key for weight in weights}
        home = next((g for g in groups if not keys.isdisjoint(g["parameters"])), groups[0])
        frozen = (w.info.key for w in weights if w.info.role == FROZEN)
        home["parameters"] = [*home["parameters"], *(key for key in frozen if key not in listed)]
    shared, extras = _read_values(live.name, (saved.shared_state, saved.extras))
    frame = usual_frame(shared) | extras
    return {"family": _family(live, saved), "groups": groups, "objects": objects, "frame": frame}


def _family(live: OptimizerState, saved: SavedOptimizer) -> str:
    """Tell the saved optimizer's kind from its settings, since no tool records its class."""
    settings, own = set(portable(saved.groups[0].settings)), live.setting_names
    is_adam = bool(settings & _OF_ADAM) and settings >= {"betas", "eps"}
    is_adam &= not settings & _OF_LAMB
    slots = next(iter(saved.state.values()), None)
    if live.family == "Adam":
        is_same = is_adam
    else:
        is_same = own - _OF_LATER_VERSIONS <= settings and settings & _TELLING <= own
        is_same &= not is_adam or bool(own & _OF_ADAM)
        is_same &= not slots or (_OF_ADAMAX in slots) == (live.family == "Adamax")
    if is_same:
        return live.family
    return "Adam" if is_adam else f"an optimizer with {format_names(settings)}"


def _match_state(
    found: Match,
    targets: Targets,
    source: Source,
    scheduled: list[Scheduled],
    places: Mapping[int, int],
    ranks: int,
) -> None:
    """Match the entries of `state=`: schedulers and scalers by kind, and all else by name.

    `places` gives each optimizer's position in the source, which its scheduler shares.
    """
    helpers, used = progress.helpers_in(source), set()
    items = [item for value in targets.state.extras.values() for item in items_of(value)]
    items.sort(key=lambda item: places.get(id(getattr(item, "optimizer", None)), 0))
    known = {id(targets.state.extras[name]): state for name, state in targets.templates.items()}
    states = {id(item): known.get(id(item)) or item.state_dict() for item in items}
    for name, value in targets.state.extras.items():
        if name in found.skip:
            kinds = {kind_of(states[id(item)]) for item in items_of(value)}
            used |= {other for other in helpers if helpers[other].kind in kinds}
            continue
        restored = []
        for item in items_of(value):
            kind = kind_of(state := states[id(item)])
            if alike := [other for other in helpers if helpers[other].kind == kind]:
                if not (same := [n for n in alike if _has_same_keys(state, helpers[n].state)]):
                    fault = f"{name!r} is another kind of {kind} than {alike[0]!r} was"
                    found.mismatches.conflict(fault, name)
                    break
                peers = [key for key, each in states.items() if kind_of(each) == kind]
                used.add(chosen := choose(name, same, (peers.index(id(item)), len(peers))))
                restored.append(_read_values(name, helpers[chosen].state, state))
            elif not belongs_to_rank(value) or ranks == 1:
                restored += [
                    _read_values(name, each, state) for each in _by_name(found, name, state, source)
                ]
        if len(restored) == len(items_of(value)):
            state = _regrouped(name, value, restored, scheduled)
            if isinstance(value, LiveDict) and not targets.state.traits():
                state = Refill(state, value.never_replaced())  # it is the model's own state dict
            found.states[f"state/{name}"] = state
        elif not isinstance(state, dict) or state:  # a scaler that is turned off has none
            found.mismatches.conflict(f"it has nothing for state[{name!r}]", name)
    found.mismatches.unused |= helpers.keys() - used


def _has_same_keys(live: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """Whether two state dicts have the same keys. DCP omits empty values, as LambdaLR's `[{}]`."""
    only_live = (key for key in live.keys() - saved.keys() if not _is_empty(live[key]))
    differing = {*only_live, *(saved.keys() - live.keys())} - {"verbose"}
    return all(key.startswith("_") and key != "_schedulers" for key in differing)


def _is_empty(value: Any) -> bool:
    return value in ({}, [{}] * (len(value) if isinstance(value, list) else 0))


def _by_name(found: Match, name: str, live: Any, source: Source) -> list[Any]:
    """Find the source's one entry of that name or, for a dict, the entries that its keys name."""
    named = progress.entries_named(source, name)
    if len(named) == 1 and isinstance(named[0], dict) == isinstance(live, dict):
        return named
    if isinstance(live, dict) and (keys := live.keys() & source.state.keys()):
        for key in live.keys() - keys:
            found.mismatches.conflict(f"it has nothing for state[{name!r}][{key!r}]", name)
        return [{key: source.state[key]() for key in keys}]
    return []


def _regrouped(name: str, value: Any, states: list[Any], scheduled: list[Scheduled]) -> Any:
    rates = [len(state.get("base_lrs", ())) if kind_of(state) else 0 for state in states]
    for each in scheduled:
        if each.has_moved(value) and rates == [len(groups) for groups in each.saved[0]]:
            return each.regrouped(name, lambda _: as_one(states)) or as_one(states)
    return as_one(states)


def _read_values(name: str, saved: Any, live: Any = None) -> Any:
    """Read the tensors in `saved`. `live` supplies callables, and keys that DCP made into text."""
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
        entries = {key: _read_values(name, value, live.get(key)) for key, value in entries.items()}
        is_counter = isinstance(live, Counter) or isinstance(saved, Counter)
        return Counter(entries) if is_counter else {**live, **entries}
    if isinstance(saved, list | tuple):
        if not isinstance(live, list | tuple) or len(live) != len(saved):
            live = [None] * len(saved)
        return type(saved)(_read_values(name, *pair) for pair in zip(saved, live, strict=True))
    is_whole = trees.is_tensor(saved) and not is_sharded(live)  # or it is resharded later
    return load(saved, Box.whole(saved.shape)) if is_whole else saved
