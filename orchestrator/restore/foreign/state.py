"""What another tool saved for the entries of `state=`."""

from collections.abc import Mapping
from typing import Any

from orchestrator.formats.foreign import progress
from orchestrator.formats.foreign.progress import kind_of
from orchestrator.formats.source import Source
from orchestrator.restore.foreign.pairing import choose
from orchestrator.restore.foreign.values import loaded
from orchestrator.restore.match import Match
from orchestrator.restore.schedulers import Scheduled
from orchestrator.restore.targets import Targets
from orchestrator.state.extras import belongs_to_rank
from orchestrator.state.listed import as_one, items_of


def match_state(
    found: Match,
    targets: Targets,
    source: Source,
    scheduled: list[Scheduled],
    places: Mapping[int, int],
    ranks: int,
) -> None:
    """Schedulers and scalers by their kind, and all else by its name.

    `places` are those that the optimizers have in the source, and so their schedulers.
    """
    helpers, used = progress.helpers_in(source), set()
    items = [item for value in targets.state.extras.values() for item in items_of(value)]
    items.sort(key=lambda item: places.get(id(getattr(item, "optimizer", None)), 0))
    states = {id(item): item.state_dict() for item in items}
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
                restored.append(loaded(name, helpers[chosen].state, state))
            elif not belongs_to_rank(value) or ranks == 1:
                restored += [
                    loaded(name, each, state) for each in _by_name(found, name, state, source)
                ]
        if len(restored) == len(items_of(value)):
            found.documents[f"state/{name}"] = _regrouped(name, value, restored, scheduled)
        elif not isinstance(state, dict) or state:  # a scaler that is turned off has none
            found.mismatches.conflict(f"it has nothing for state[{name!r}]", name)
    found.mismatches.unused |= helpers.keys() - used


def _has_same_keys(live: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """DCP leaves out whatever is empty, as LambdaLR's `[{}]`."""
    only_live = (
        key
        for key in live.keys() - saved.keys()
        if live[key] not in ({}, [{}] * _length(live[key]))
    )
    differing = {*only_live, *(saved.keys() - live.keys())} - {"verbose"}
    return all(key.startswith("_") and key != "_schedulers" for key in differing)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list) else 0


def _by_name(found: Match, name: str, live: Any, source: Source) -> list[Any]:
    """The one entry of that name or, for a dict, the entries that its keys name."""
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
