"""Another tool's optimizers, as the documents and tensors that our own format would hold."""

from typing import Any

import numpy as np

from orchestrator.errors import CheckpointError, format_names
from orchestrator.formats.foreign import progress, trees
from orchestrator.formats.foreign.progress import SavedOptimizer
from orchestrator.formats.source import MASTER, Source
from orchestrator.restore.foreign.pairing import Pairing, in_numeric_order
from orchestrator.restore.foreign.values import loaded
from orchestrator.restore.match import Match
from orchestrator.restore.optimizers import match_optimizers
from orchestrator.restore.schedulers import Scheduled
from orchestrator.restore.targets import Targets
from orchestrator.state.optimizer import Document, OptimizerState, portable
from orchestrator.state.optimizer_dict import usual_frame
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.tensors.info import FROZEN, MOMENT, NUMBER, STATISTIC, TensorInfo
from orchestrator.tensors.pieces import Readable, from_array

# Of torch's Adam, DeepSpeed's and Apex's, and transformers'. RAdam and others have none of these.
_OF_ADAM = {"amsgrad", "bias_correction", "correct_bias"}
# Settings by which kinds of optimizer differ, and a slot of one that has only Adam's settings.
_TELLING = {"betas", "eps", "momentum", "alpha", "rho", "momentum_decay", "lr_decay"}
_OF_ADAMAX = "exp_inf"
_OF_LATER_VERSIONS = {"maximize", "decoupled_weight_decay"}


def match_foreign_optimizers(
    found: Match, targets: Targets, source: Source
) -> tuple[list[Scheduled], dict[int, int]]:
    """Also returns the place in the source of each live optimizer, by its `id`."""
    sets = {n: each for n, each in targets.documents.items() if isinstance(each, OptimizerSet)}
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
    documents = {
        id(optimizer): _document(optimizer, own, entries)
        for optimizer, (_, own) in zip(live, pairs, strict=True)
    }
    for model in found.models:
        model.weights = [(weight, entries[weight.info.key][1]) for weight, _ in model.weights]
    found.entries = {k: (info._replace(dtype=t.dtype), t) for k, (info, t) in entries.items()}
    scheduled = [
        match_optimizers(
            found, name, each, {0: {"parts": [documents[id(o)] for o in each.optimizers]}}, True
        )
        for name, each in sets.items()
    ]
    order = sorted(saved, key=in_numeric_order)
    return scheduled, {
        id(o.optimizer): order.index(name) for o, (name, _) in zip(live, pairs, strict=True)
    }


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
                objects.setdefault(info.key, {})[slot] = loaded(key, value)
                continue
            elif slot != "step" and value.shape == info.shape:
                role = MOMENT
            if slot == MASTER:
                entries[info.key] = (info, value)
            else:
                entries[key] = (TensorInfo(key, role, value.dtype, value.shape, value.dtype), value)
    groups = [
        {"parameters": group.members, "settings": loaded(live.name, portable(group.settings))}
        for group in saved.groups
    ]
    # An optimizer that was given frozen weights too has not trained them either.
    listed = set(saved.members)
    for weights in live.weights_by_group():
        keys = {weight.info.key for weight in weights}
        home = next((g for g in groups if not keys.isdisjoint(g["parameters"])), groups[0])
        frozen = (w.info.key for w in weights if w.info.role == FROZEN)
        home["parameters"] = [*home["parameters"], *(key for key in frozen if key not in listed)]
    shared, extras = loaded(live.name, (saved.shared_state, saved.extras))
    frame = usual_frame(shared) | extras
    return {"family": _family(live, saved), "groups": groups, "objects": objects, "frame": frame}


def _family(live: OptimizerState, saved: SavedOptimizer) -> str:
    """No tool records the optimizer's class, but its settings give it away."""
    settings, own = set(portable(saved.groups[0].settings)), live.setting_names
    is_adam = bool(settings & _OF_ADAM) and settings >= {"betas", "eps"}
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
