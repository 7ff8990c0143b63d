"""Implements `restore(skip=...)`, which leaves parts of the live state as they are."""

from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from orchestrator.restore.targets import BUFFERS, Match, Targets
from orchestrator.state.extras import as_one, items_of, states_in
from orchestrator.state.optimizer import NonTensorDict, portable
from orchestrator.state.optimizer_set import OptimizerSet

# Schedulers would put the saved value back from these: keys of a group, and of their own state.
_IN_GROUP = {"lr": {"max_lr", "min_lr"}, "momentum": {"base_momentum", "max_momentum"}}
_IN_GROUP["betas"] = _IN_GROUP["momentum"]
_IN_SCHEDULER = {
    "lr": {"base_lrs", "max_lrs", "_last_lr", "base_values"},
    "momentum": {"base_momentums", "max_momentums"},
}
_IN_SCHEDULER["betas"] = _IN_SCHEDULER["momentum"]
_INNER = "lr_schedulers"  # the attribute, and the key of its state, in an object that holds some


def choices(targets: Targets) -> set[str]:
    """List all that `skip` may name on this rank."""
    names = {BUFFERS, *targets.models, *filter(None, targets.state.given)}
    for name, value in targets.statefuls.items():
        names.update(_names_of(name, value))
        for each in value.optimizers if isinstance(value, OptimizerSet) else ():
            names.update(key for group in each.optimizer.param_groups for key in portable(group))
    return {name for name in names if isinstance(name, str)}


def without(targets: Targets, skip: Collection[str]) -> Targets:
    """Leave out what `skip` names. The name of a group of workers stands for all that it has."""

    def is_skipped(name: str) -> bool:
        return name in skip or targets.state.group_of(name) in skip

    return replace(
        targets,
        models={name: model for name, model in targets.models.items() if not is_skipped(name)},
        statefuls={
            name: value
            for name, value in targets.statefuls.items()
            if not any(map(is_skipped, _names_of(name, value)))
        },
    )


def without_settings(saved: NonTensorDict, skip: Collection[str]) -> NonTensorDict:
    """Drop the skipped settings from saved groups, so that the live groups keep their values."""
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

    def continued(scheduler: Any, saved: Any) -> Any:
        state = mixed(saved, live := scheduler.state_dict())
        groups = _groups_of(scheduler) if "lr" in found.skip else []
        # A rate that the script has set by hand stays as it is.
        is_scheduled = groups and live.get("_last_lr") == [each["lr"] for each in groups]
        if is_scheduled and (rates := _rates_from_live_base(saved, live)):
            state["_last_lr"] = rates
            found.rates += zip(groups, rates, strict=True)
        return state

    for name, saved in found.states.items() if keys else ():
        items = items_of(value := targets.statefuls[name])
        if name.startswith("state/") and all(map(_is_scheduler, items)):
            found.states[name] = as_one([*map(continued, items, states_in(saved, len(items)))])
        elif isinstance(inner := getattr(value, _INNER, None), list) and _INNER in saved:
            saved[_INNER][: len(inner)] = map(continued, inner, saved[_INNER])


def _groups_of(scheduler: Any) -> list[dict[str, Any]]:
    scheduler = getattr(scheduler, "scheduler", scheduler)  # Accelerate wraps it
    return scheduler.optimizer.param_groups if isinstance(scheduler, LRScheduler) else []


def _rates_from_live_base(saved: dict[str, Any], live: dict[str, Any]) -> list[Any]:
    """Rescale the saved rates to the live base rates. Most schedulers go on from the last rate."""
    if "_schedulers" in saved.keys() & live.keys():
        at = (
            bisect_right(saved["_milestones"], saved["last_epoch"])
            if "_milestones" in saved
            else -1
        )
        inner = saved["_schedulers"][at] | {"_last_lr": saved["_last_lr"]}
        return _rates_from_live_base(inner, live["_schedulers"][at])
    floor = saved.get("eta_min", 0)
    columns = saved.get("_last_lr", ()), saved.get("base_lrs", ()), live.get("base_lrs", ())
    return [
        rate if old in (new, floor) else floor + (rate - floor) * (new - floor) / (old - floor)
        for rate, old, new in (zip(*columns, strict=True) if len({*map(len, columns)}) == 1 else ())
    ]


def _is_scheduler(value: object) -> bool:
    return hasattr(value, "optimizer") or hasattr(value, "optimizers")  # the latter is Accelerate's


def _names_of(name: str, value: object) -> Iterator[str]:
    yield name.rpartition("/")[2]
    if isinstance(value, OptimizerSet):
        yield value.given_name
