"""Gives each live optimizer the one that another tool saved for it, under the live weights' keys.

It never guesses: state on the wrong parameter would train on without any sign of it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.engines.plain import Weight
from orchestrator.errors import CheckpointError, format_list, format_names
from orchestrator.formats.foreign.positions import Positions, UncertainError, trainable_in
from orchestrator.formats.foreign.progress import Member, SavedOptimizer
from orchestrator.restore.models import ModelMatch
from orchestrator.state.optimizer import OptimizerState
from orchestrator.tensors.info import TRAINABLE
from orchestrator.tensors.regions import Shape

_GENERIC = {"optimizer", "scheduler", "lr", "state", "dict"}

Keys = dict[Member, str]


def choose(live: str, place: tuple[int, int], candidates: Sequence[str]) -> str:
    """Among saved things that all fit `live`, which is number `place[0]` of `place[1]` such."""
    named = [name for name in candidates if _words(live) and _words(live) <= _words(name)]
    numbered = sorted(candidates, key=lambda name: (len(name), name))
    if len(candidates) == place[1] == 1 or len(named) == 1:
        return (named or candidates)[0]
    if (
        len({re.sub(r"[._][0-9]+", "", name) for name in numbered}) == 1
        and len(numbered) == place[1]
    ):
        return numbered[place[0]]  # as Lightning and Accelerate list them
    if len(candidates) == 1:
        return candidates[0]
    raise CheckpointError(
        f"{live!r} fits each of the source's {format_names(candidates)}. Name it after one, as in "
        f"{{{candidates[0].rpartition('.')[2]!r}: ...}}."
    )


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|[0-9]+", name.lower())) - _GENERIC


@dataclass
class Pairing:
    models: Sequence[ModelMatch]
    saved: Mapping[str, SavedOptimizer]
    order_in_groups: Callable[[Weight], int]  # ZeRO's optimizer no longer lists the parameters

    def pair(self, live: Sequence[OptimizerState]) -> list[tuple[str, SavedOptimizer]]:
        """For each, also the name that it has in the source."""
        pairs = [self._pair(each, (place, len(live))) for place, each in enumerate(live)]
        takers: dict[tuple[str, Member], str] = {}
        for optimizer, (name, keys) in zip(live, pairs, strict=True):
            own = optimizer.trained_keys()
            for member, key in keys.items():
                if key in own and takers.setdefault((name, member), key) != key:
                    raise CheckpointError(
                        f"the source's {name!r} fits both {takers[name, member]!r} and {key!r}, "
                        "and nothing says whose it is. Resume one model at a time."
                    )
        return [(name, self.saved[name].renamed(keys)) for name, keys in pairs]

    def _pair(self, live: OptimizerState, place: tuple[int, int]) -> tuple[str, Keys]:
        fitting: dict[str, Keys] = {}
        for name, saved in self.saved.items():
            try:
                keys = (
                    self._by_name(live, saved) if saved.is_named else self._by_position(live, saved)
                )
            except UncertainError as error:
                raise CheckpointError(
                    f"the source's {name!r} knows its parameters only by position, and {error}. "
                    "Build the optimizer as that run did, with the same groups, or save it again "
                    "from one that was given model.named_parameters()."
                ) from None
            if keys and not live.trained_keys().isdisjoint(keys.values()):
                fitting[name] = keys
        if not fitting:
            sizes = [len(group) for group in live.keys_by_group()]
            others = (
                f"{n!r} has {[len(g.members) for g in s.groups]}" for n, s in self.saved.items()
            )
            raise CheckpointError(
                f"no optimizer in the source fits the names, or the order and shapes, of the "
                f"parameters of {live.name!r}. It has groups of {sizes}; {format_list([*others])}. "
                "Build it as that run did."
            )
        name = choose(live.name, place, list(fitting))
        return name, fitting[name]

    def _trained_by(self, live: OptimizerState) -> list[ModelMatch]:
        components = {weight.info.component for weight in live.weights}
        return [model for model in self.models if model.live.name in components]

    def _by_name(self, live: OptimizerState, saved: SavedOptimizer) -> Keys:
        """A name that this rank lacks may be another's, so it is kept."""
        keys: dict[str, str] = {}
        for model in self._trained_by(live):
            component = model.live.name
            here = {name: w.info.key for w in model.live.members for name in w.info.names}
            tied = {id(t): here[name] for name, t in model.stored.tensors.items() if name in here}
            for name, tensor in model.stored.tensors.items():
                key = here.get(name) or tied.get(id(tensor), f"{component}/{name}")
                for each in (name, model.inside + name, f"{component}.{name}"):
                    keys.setdefault(each, key)
        return {member: keys[str(member)] for member in saved.members if member in keys}

    def _by_position(self, live: OptimizerState, saved: SavedOptimizer) -> Keys | None:
        positions = Positions(saved)
        groups = [sorted(group, key=self.order_in_groups) for group in live.weights_by_group()]
        if not _has_swapped_groups(live, saved):
            listed = [group.members for group in saved.groups]
            stepped = [[member for member in group if member in saved.state] for group in listed]
            trained = [[w for w in group if w.info.role == TRAINABLE] for group in groups]
            # One side may list frozen weights, and empty groups, that the other leaves out.
            for members, weights in ((listed, groups), (stepped, trained)):
                if keys := self._as_listed(
                    positions, [*filter(None, members)], [*filter(None, weights)]
                ):
                    return keys
        return self._in_model_order(positions, live)

    def _as_listed(
        self, positions: Positions, members: list[list[Member]], groups: list[list[Weight]]
    ) -> Keys | None:
        """As torch's `load_state_dict` would, if the shapes bear it out."""

        def fit(groups: list[list[Weight]]) -> bool:
            shapes = ([weight.info.shape for weight in group] for group in groups)
            return len(members) == len(groups) and all(map(positions.fit, members, shapes))

        if not fit(groups):
            return None
        places = {
            w.info.key: at for at, w in enumerate(w for m in self.models for w in m.live.members)
        }
        usual = [
            sorted(group, key=lambda weight: places.get(weight.info.key, 0)) for group in groups
        ]
        keys, usual_keys = (
            [w.info.key for group in each for w in group] for each in (groups, usual)
        )
        if keys != usual_keys and positions.has_state and fit(usual):
            raise UncertainError("it fits both the order that they have here and the model's own")
        return dict(zip((member for group in members for member in group), keys, strict=True))

    def _in_model_order(self, positions: Positions, live: OptimizerState) -> Keys | None:
        """For groups that have changed, or a rank that holds only a part of the model."""
        weights: dict[str, Shape] = {}
        for model in self._trained_by(live):
            own = {
                w.info.name: w.info.shape for w in model.live.members if w.info.role == TRAINABLE
            }
            here = {name for weight in model.live.members for name in weight.info.names}
            stored = trainable_in(model.stored)
            if stored.keys() - here and model.stored.is_ordered:
                own = {n: shape for n, shape in stored.items() if n in own or n not in here}
            weights |= {f"{model.live.name}/{name}": shape for name, shape in own.items()}
        return positions.in_model_order(weights)


def _has_swapped_groups(live: OptimizerState, saved: SavedOptimizer) -> bool:
    def marks(groups: Sequence[Mapping[str, Any]], rate: str) -> list[str]:
        return [repr((group.get(rate), group.get("weight_decay"))) for group in groups]

    settings = [group.settings for group in saved.groups]
    pairs = (
        (marks(live.optimizer.param_groups, r), marks(settings, r))
        for r in ("initial_lr", "lr", "")
    )
    return any(here != there and sorted(here) == sorted(there) for here, there in pairs)
