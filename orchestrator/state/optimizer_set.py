"""Treats the optimizers under one name as one. State follows its parameter, whichever trains it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from orchestrator.errors import CheckpointError, format_names
from orchestrator.state import codec
from orchestrator.state.optimizer import Entries, NonTensorDict, OptimizerState
from orchestrator.state.placement import Placement
from orchestrator.state.slots import is_bound
from orchestrator.tensors.live import LiveTensor, Pieces
from orchestrator.tensors.pieces import Readable

Matched = list[tuple[OptimizerState, NonTensorDict]]


class OptimizerSet:
    def __init__(self, name: str, given_name: str, optimizers: Sequence[OptimizerState]) -> None:
        self.name, self.given_name, self.optimizers = name, given_name, optimizers
        self.packages = {package for optimizer in optimizers for package in optimizer.packages}
        self._weights = [weight for optimizer in optimizers for weight in optimizer.weights]
        self._keys = {weight.info.key for weight in self._weights}
        trained = Counter(id(weight.member) for weight in self._weights)
        if len(optimizers) > 1 and max(trained.values(), default=0) > 1:
            shared = {w.info.name for w in self._weights if trained[id(w.member)] > 1}
            raise CheckpointError(
                f"two optimizers of the list train {format_names(shared)}. Give them as a dict."
            )

    def rename(self, name: str) -> None:
        """Take the name under which the optimizers were saved."""
        self.name = name
        for optimizer in self.optimizers:
            optimizer.name = name

    def tensors(self) -> list[LiveTensor]:
        return [live for optimizer in self.optimizers for live in optimizer.tensors()]

    def state_dict(self) -> dict[str, Any]:
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        return states[0] if len(states) == 1 else {"parts": states}

    def follow_ties(
        self, saved: list[NonTensorDict], entries: Entries
    ) -> tuple[list[NonTensorDict], Entries]:
        """Move saved state to the live keys. A tied weight has one key, but two across stages."""
        stored = {(i.component, name): i.key for i, _ in entries.values() for name in i.names}
        heirs: dict[str, list[str]] = defaultdict(list)  # the live keys, by a saved one
        for info in (weight.info for weight in self._weights):
            for key in {stored.get((info.component, name), info.key) for name in info.names}:
                heirs[key].append(info.key)
        heirs = {key: live for key, live in heirs.items() if live != [key]}
        if not heirs:
            return saved, entries
        inherited = {}
        for info, tensor in entries.values():
            key, _, slot = info.name.rpartition("/")
            for heir in heirs.get(key, ()) if info.component == self.name else ():
                renamed = info._replace(key=f"{self.name}/{heir}/{slot}")
                inherited[renamed.key] = (renamed, tensor)
        return [_renamed(state, heirs) for state in saved], inherited | {**entries}

    def pair(
        self, saved: Sequence[NonTensorDict]
    ) -> Iterator[tuple[OptimizerState, list[NonTensorDict]]]:
        """Pair each optimizer with the saved ones that trained its parameters, or else its kind."""
        for optimizer in self.optimizers:
            keys = optimizer.trained_keys()
            own = [each for each in saved if not keys.isdisjoint(_keys_of(each))]
            yield optimizer, own or [*filter(optimizer.is_same_kind, saved)] or [*saved]

    def no_longer_trained(self, saved: Sequence[NonTensorDict]) -> set[str]:
        return {key for each in saved for key in _keys_of(each)} - self._keys

    def disagree(self, saved: Sequence[NonTensorDict]) -> bool:
        """Whether the ranks' saved states differ for a parameter that several of them trained."""
        seen: dict[Any, str] = {}
        for state in saved if len(saved) > 1 else ():
            for group in state["groups"]:
                # apex has no count on a rank that steps none of the group's parameters.
                settings = dict(group["settings"])
                common: Any = {("step",): settings.pop("step")} if "step" in settings else {}
                common[()] = (settings, state["frame"])
                for key in group["parameters"]:
                    for slot, value in (state["objects"].get(key, {}) | common).items():
                        digest = codec.encode(value, key, self.packages).digest()
                        if seen.setdefault((key, slot), digest) != digest:
                            return True
        return False

    def prepare(
        self, matched: Matched, entries: Entries, placement: Placement
    ) -> list[tuple[Pieces, Readable]]:
        return [load for each, own in matched for load in each.prepare(own, entries, placement)]

    def load_state_dict(self, matched: Any) -> None:
        for optimizer, saved in matched:
            optimizer.load_state_dict(saved)


def parts_in(states: Sequence[dict[str, Any]]) -> list[NonTensorDict]:
    return [part for state in states for part in state.get("parts", [state])]


def merge(states: Sequence[NonTensorDict]) -> NonTensorDict:
    """Merge the states of ranks or parts that train different parameters. The first prevails."""
    objects: dict[str, dict[Any, Any]] = {}
    for state in reversed(states):
        for key, slots in state["objects"].items():
            bound = {n: v for n, v in objects.get(key, {}).items() if is_bound(n)}
            objects[key] = bound | slots
    groups = [group for state in reversed(states) for group in state["groups"]]
    return states[0] | {"groups": groups, "objects": objects}


def _renamed(state: NonTensorDict, heirs: Mapping[str, list[str]]) -> NonTensorDict:
    groups = [
        group
        | {"parameters": [new for key in group["parameters"] for new in heirs.get(key, [key])]}
        for group in state["groups"]
    ]
    objects = {new: v for key, v in state["objects"].items() for new in heirs.get(key, [key])}
    return state | {"groups": groups, "objects": objects}


def _keys_of(state: NonTensorDict) -> Iterator[str]:
    return (key for group in state["groups"] for key in group["parameters"])
