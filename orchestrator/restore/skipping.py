"""`restore(skip=...)`: what keeps its live value."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from orchestrator.restore.buffers import BUFFERS
from orchestrator.restore.match import Match
from orchestrator.restore.targets import Targets
from orchestrator.state.listed import as_one, items_of, states_in
from orchestrator.state.optimizer import Document, portable
from orchestrator.state.optimizer_set import OptimizerSet

# Schedulers would put the saved value back from these: keys of a group, and of their own state.
_IN_GROUP = {"lr": {"max_lr", "min_lr"}, "momentum": {"base_momentum", "max_momentum"}}
_IN_GROUP["betas"] = _IN_GROUP["momentum"]
_IN_SCHEDULER = {
    "lr": {"base_lrs", "max_lrs", "_last_lr", "base_values"},
    "momentum": {"base_momentums", "max_momentums"},
}
_IN_SCHEDULER["betas"] = _IN_SCHEDULER["momentum"]


def choices(targets: Targets) -> set[str]:
    """All that `skip` may name on this rank."""
    names = {BUFFERS, *targets.models}
    for name, value in targets.documents.items():
        names.update(_names_of(name, value))
        for each in value.optimizers if isinstance(value, OptimizerSet) else ():
            names.update(key for group in each.optimizer.param_groups for key in portable(group))
    return {name for name in names if isinstance(name, str)}


def without(targets: Targets, skip: Collection[str]) -> Targets:
    return replace(
        targets,
        models={name: model for name, model in targets.models.items() if name not in skip},
        documents={
            name: value
            for name, value in targets.documents.items()
            if not any(each in skip for each in _names_of(name, value))
        },
    )


def without_settings(saved: Document, skip: Collection[str]) -> Document:
    """A group keeps the live value of each setting that its saved one lacks."""
    keys = {key for name in skip for key in (name, f"initial_{name}", *_IN_GROUP.get(name, ()))}

    def rest(settings: dict[Any, Any]) -> dict[Any, Any]:
        kept = (item for item in settings.items() if item[0] not in keys)
        return {key: rest(value) if str(key)[:1] == "#" else value for key, value in kept}

    return saved | {"groups": [g | {"settings": rest(g["settings"])} for g in saved["groups"]]}


def keep_base_values(found: Match, targets: Targets) -> None:
    """Have schedulers go on from their saved step, but from the live value of a skipped setting."""
    keys = {key for name in found.skip for key in _IN_SCHEDULER.get(name, ())}

    def mixed(saved: Any, live: Any) -> Any:
        if not (isinstance(saved, dict) and isinstance(live, dict)):
            return saved
        kept = {key: live[key] for key in keys & saved.keys() & live.keys()}
        if "_schedulers" in saved.keys() & live.keys():  # those of a SequentialLR
            kept["_schedulers"] = [*map(mixed, saved["_schedulers"], live["_schedulers"])]
        return saved | kept

    for name, saved in found.documents.items() if keys else ():
        items = items_of(targets.documents[name])
        if name.startswith("state/") and all(map(_is_scheduler, items)):
            live = (item.state_dict() for item in items)
            found.documents[name] = as_one([*map(mixed, states_in(saved, len(items)), live)])


def _is_scheduler(value: object) -> bool:
    return hasattr(value, "optimizer") or hasattr(value, "optimizers")  # the latter is Accelerate's


def _names_of(document: str, value: object) -> Iterator[str]:
    yield document.rpartition("/")[2]
    if isinstance(value, OptimizerSet):
        yield value.given_name
