"""A checkpoint's optimizers by the names of one model, with no live optimizer to go by."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.formats.foreign import progress
from orchestrator.formats.foreign.positions import (
    Positions,
    UncertainError,
    lookalikes_of,
    owners_of,
    trainable_in,
)
from orchestrator.formats.foreign.progress import Group, Member, SavedOptimizer
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.source import Model, Source, usual_model
from orchestrator.libraries.hf_names import CONFIG
from orchestrator.restore.upgrade import open_state
from orchestrator.state.optimizer import NonTensorDict
from orchestrator.state.optimizer_dict import usual_frame
from orchestrator.state.optimizer_set import merge, parts_in
from orchestrator.tensors.info import FROZEN, NUMBER, WEIGHT_ROLES
from orchestrator.tensors.pieces import read_numbers
from orchestrator.tensors.regions import Box


def of_ours(checkpoint: Checkpoint, model: Model) -> list[SavedOptimizer]:
    stored, by_tensor = open_state(checkpoint), _first_names(model)
    slots: dict[str, dict[Member, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    names = {}
    for info, tensor in checkpoint.entries.values():
        if info.role not in WEIGHT_ROLES:
            key, _, slot = info.name.rpartition("/")
            number = info.role == NUMBER and read_numbers(tensor, Box((), ())).item()
            slots[info.component][key][slot] = number if info.role == NUMBER else tensor
        elif id(tensor) in by_tensor and info.role != FROZEN:
            names[info.key] = by_tensor[id(tensor)]
    found = []
    for name in sorted(stored.under("optimizer/")):
        ranks = stored.versions(entry := f"optimizer/{name}")
        with parsing(entry):
            # Ranks that hold different layers each have their share of the same groups.
            for shares in zip(*(parts_in([stored.read(entry, r)]) for r in ranks), strict=False):
                found.append(_joined(shares, slots[name]).renamed(names))
    return [each for each in found if each.members]


def _joined(
    shares: Sequence[NonTensorDict], slots: Mapping[Member, dict[str, Any]]
) -> SavedOptimizer:
    groups: dict[int, Group] = {}
    for number, group in (each for share in shares for each in enumerate(share["groups"])):
        members = groups.setdefault(number, Group([], group["settings"])).members
        members[:] = dict.fromkeys([*members, *group["parameters"]])
    merged = merge(shares)
    state = {
        key: own
        for group in groups.values()
        for key in group.members
        if (own := slots[key] | merged["objects"].get(key, {}))
    }
    frame = merged.get("frame") or usual_frame({})
    extras = {} if frame == usual_frame({}) else {"frame": frame}
    return SavedOptimizer(list(groups.values()), state, extras=extras)


def of_another_tool(source: Source, model: Model) -> list[SavedOptimizer]:
    saved, lookalikes = progress.optimizers_in(source), lookalikes_of(source, model)
    is_usual = model is usual_model(source)
    claims = {name: owners_of(name, lookalikes) or [model] for name in saved}
    saved = {name: each for name, each in saved.items() if model in claims[name]}
    if not all(each.is_named for each in saved.values()):
        model = as_in_memory(model)
    shapes, found = {name: tensor.shape for name, tensor in model.tensors.items()}, []
    for name, each in saved.items():
        if (names := _names(each, model, source)) and (
            own := Positions(each.renamed(names)).in_shape(shapes)
        ):
            if len(claims[name]) > 1:
                raise _uncertain(source, f"{name!r} fits each of {format_names(lookalikes)}")
            found.append(own)
    if sum(len(each.members) for each in found) > len({m for each in found for m in each.members}):
        raise _uncertain(source, "several optimizers fit this model")
    if saved and not found and is_usual:
        raise _uncertain(source, "its state fits neither the names nor the order of the weights")
    return found


def _names(saved: SavedOptimizer, model: Model, source: Source) -> Mapping[Member, str] | None:
    if saved.is_named:
        own = _first_names(model)  # which may be a part of one of the source's
        names = {
            name: own[id(tensor)]
            for each in (*source.models.values(), model)
            for name, tensor in each.tensors.items()
            if id(tensor) in own
        }
        return {m: names[str(m)] for m in (*saved.members, *saved.state) if m in names}
    positions, weights = Positions(saved), trainable_in(model)
    try:
        if not model.is_ordered:
            return positions.by_shape_alone(weights)
        found = positions.in_model_order(weights)
        may_be_sorted = found and "trainer_state" not in source.state
        by_name = may_be_sorted and positions.in_model_order(dict(sorted(weights.items())))
        if by_name and by_name != found:  # as minGPT and its heirs list them
            raise UncertainError("it fits them both in the model's order and sorted by name")
    except UncertainError as error:
        raise _uncertain(source, f"it numbers them and has no names, and {error}") from None
    with suppress(UncertainError):
        return found and (positions.in_model_order(weights, unstepped=True) or found)
    return found


def _uncertain(source: Source, why: str) -> CheckpointError:
    return CheckpointError(
        f"cannot tell which weights the optimizer in {source.place} trained: {why}. Restore it in "
        "your training script with resume=True, save, and use that checkpoint."
    )


def as_in_memory(model: Model) -> Model:
    """Restore the state dict's order, ties and names, which a folder loses, from its config."""
    if model.file_name and CONFIG in model.files:
        with suppress(ImportError, CheckpointError):
            from orchestrator.libraries.rebuilding import offline, rebuild

            with offline():
                rebuilt = rebuild(model.files[CONFIG](), model.tensors, may_be_on_disk=True)
            rebuilt.check_fits()
            live, loaded = rebuilt.model.state_dict(keep_vars=True), rebuilt.load(model.tensors)
            stored = {id(live[name]): loaded[name] for name in reversed(live) if name in loaded}
            tensors = {name: stored[id(t)] for name, t in live.items() if id(t) in stored}
            buffers = frozenset(name for name, _ in rebuilt.model.named_buffers())
            return Model(tensors, buffers)
    return model


def _first_names(model: Model) -> dict[int, str]:
    return {id(tensor): name for name, tensor in reversed([*model.tensors.items()])}
