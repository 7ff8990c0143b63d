"""Gives each live optimizer the one that another tool saved for it, under the live weights' keys.

It never guesses: state on the wrong parameter would train on without any sign of it.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from orchestrator.engines.plain import Weight
from orchestrator.errors import CheckpointError, format_list, format_names
from orchestrator.formats.foreign.positions import (
    Positions,
    UncertainError,
    lookalikes_of,
    owners_of,
    trainable_in,
    words_in,
)
from orchestrator.formats.foreign.progress import Member, SavedOptimizer
from orchestrator.formats.source import Source
from orchestrator.restore.targets import ModelMatch
from orchestrator.state.optimizer import OptimizerState
from orchestrator.tensors.info import TRAINABLE
from orchestrator.tensors.regions import Shape

Keys = dict[Member, str]


def choose(live: str, candidates: Sequence[str], place: tuple[int, int] | None) -> str:
    """Pick one of several saved objects that all fit the one called `live`.

    If `place` is known, the live one is number `place[0]` of `place[1]`, in the order in which
    Lightning and Accelerate would number them.
    """
    named = [name for name in candidates if set() < words_in(live) <= words_in(name)]
    if len(named) == 1 or len(candidates) == 1:
        return (named or candidates)[0]
    are_numbered = len({re.sub(r"[._][0-9]+", "", name) for name in candidates}) == 1
    if are_numbered and place and len(candidates) == place[1]:
        return sorted(candidates, key=in_numeric_order)[place[0]]
    raise CheckpointError(
        f"{live!r} fits each of the source's {format_names(candidates)}. Name it after one, as in "
        f"{{{candidates[0].rpartition('.')[2]!r}: ...}}."
    )


def in_numeric_order(name: str) -> tuple[int, str]:
    return len(name), name


@dataclass
class Pairing:
    source: Source
    models: Sequence[ModelMatch]
    saved: Mapping[str, SavedOptimizer]
    order_in_groups: Callable[[Weight], int]  # ZeRO's optimizer no longer lists the parameters

    def pair(self, live: Sequence[OptimizerState]) -> list[tuple[str, SavedOptimizer]]:
        """Give each live optimizer its saved one, with the name that this has in the source."""
        is_in_order = self._are_in_the_sources_order(live)
        pairs = [
            self._pair(each, (place, len(live)) if is_in_order else None)
            for place, each in enumerate(live)
        ]
        takers: dict[tuple[str, Member], str] = {}
        for optimizer, (name, keys, _) in zip(live, pairs, strict=True):
            own = optimizer.trained_keys()
            for member, key in keys.items():
                if key in own and takers.setdefault((name, member), key) != key:
                    raise CheckpointError(
                        f"the source's {name!r} fits both {takers[name, member]!r} and {key!r}, "
                        "and does not record which it belongs to. Resume one model at a time."
                    )
        return [(name, renamed) for name, _, renamed in pairs]

    def _are_in_the_sources_order(self, live: Sequence[OptimizerState]) -> bool:
        tensors = (t for model in self.source.models.values() for t in model.tensors.values())
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        by_key = {w.info.key: places.get(id(t), 0) for m in self.models for w, t in m.weights}
        firsts = [
            min((by_key.get(key, 0) for key in each.trained_keys()), default=0) for each in live
        ]
        return firsts == sorted(firsts)

    def _renamed(self, name: str, keys: Keys) -> SavedOptimizer | None:
        shapes = {w.info.key: w.info.shape for model in self.models for w in model.live.members}
        return Positions(self.saved[name].renamed(keys)).in_shape(shapes)

    def _is_another_models(self, name: str, live: OptimizerState) -> bool:
        """Whether the saved optimizer is named after a model of the same shape, like a teacher."""
        own = [model.original for model in self._trained_by(live)]
        return not any(each in owners_of(name, lookalikes_of(self.source, each)) for each in own)

    def _pair(
        self, live: OptimizerState, place: tuple[int, int] | None
    ) -> tuple[str, Keys, SavedOptimizer]:
        fitting: dict[str, tuple[Keys, SavedOptimizer]] = {}
        for name, saved in self.saved.items():
            if self._is_another_models(name, live):
                continue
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
            is_its_own = keys and not live.trained_keys().isdisjoint(keys.values())
            if keys and is_its_own and (renamed := self._renamed(name, keys)):
                fitting[name] = keys, renamed
        if not fitting:
            others = [f"{name!r} {_misfit(live, saved)}" for name, saved in self.saved.items()]
            raise CheckpointError(
                f"no optimizer in the source fits {live.name!r}: its {format_list(others)}. Build "
                "the optimizer as that run did, with the same groups in the same order."
            )
        name = choose(live.name, list(fitting), place)
        return name, *fitting[name]

    def _trained_by(self, live: OptimizerState) -> list[ModelMatch]:
        components = {weight.info.component for weight in live.weights}
        return [model for model in self.models if model.live.name in components]

    def _by_name(self, live: OptimizerState, saved: SavedOptimizer) -> Keys:
        """Map saved parameter names to keys. An unknown name stays, as another rank may have it."""
        keys: dict[str, str] = {}
        for model in self._trained_by(live):
            component = model.live.name
            here = {name: w.info.key for w in model.live.members for name in w.info.names}
            tied = {id(t): here[name] for name, t in model.stored.tensors.items() if name in here}
            for name, tensor in model.stored.tensors.items():
                key = here.get(name) or tied.get(id(tensor), f"{component}/{name}")
                for each in (name, model.inside + name, f"{component}.{name}"):
                    keys.setdefault(each, key)
        return {member: keys.get(str(member), str(member)) for member in saved.members}

    def _by_position(self, live: OptimizerState, saved: SavedOptimizer) -> Keys | None:
        positions = Positions(saved)
        groups = [sorted(group, key=self.order_in_groups) for group in live.weights_by_group()]
        marks = list(_marks_of_groups(live, saved))
        if not any(here != there and sorted(here) == sorted(there) for here, there in marks):
            is_marked = any(here == there and len(set(here)) == len(here) for here, there in marks)
            listed = [group.members for group in saved.groups]
            stepped = [[member for member in group if member in saved.state] for group in listed]
            trained = [[w for w in group if w.info.role == TRAINABLE] for group in groups]
            # One side may list frozen weights, and empty groups, that the other leaves out.
            for members, weights in ((listed, groups), (stepped, trained)):
                if keys := self._as_listed(
                    positions, [*filter(None, members)], [*filter(None, weights)], is_marked
                ):
                    return keys
        return self._in_model_order(positions, live)

    def _as_listed(
        self,
        positions: Positions,
        members: list[list[Member]],
        groups: list[list[Weight]],
        is_marked: bool,
    ) -> Keys | None:
        """Pair parameters by position, as torch's `load_state_dict` does, if their shapes agree.

        `is_marked` says that the groups' settings tell them apart.
        """

        def fit(groups: list[list[Weight]]) -> bool:
            shapes = ([weight.info.shape for weight in group] for group in groups)
            return len(members) == len(groups) and all(map(positions.fit, members, shapes))

        if not fit(groups):
            return None
        places = {
            w.info.key: at for at, w in enumerate(w for m in self.models for w in m.live.members)
        }
        inside = [
            sorted(each, key=lambda weight: places.get(weight.info.key, 0)) for each in groups
        ]
        across = sorted(inside, key=lambda group: places.get(group[0].info.key, 0))
        keys = [weight.info.key for group in groups for weight in group]
        for usual in [inside] if is_marked else [inside, across]:
            is_other = keys != [weight.info.key for group in usual for weight in group]
            if is_other and positions.has_state and fit(usual):
                raise UncertainError("it fits both the order that they have here and the model's")
        return dict(zip((member for group in members for member in group), keys, strict=True))

    def _in_model_order(self, positions: Positions, live: OptimizerState) -> Keys | None:
        """Pair parameters in the model's order, for changed groups or a rank's part of a model."""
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


def _misfit(live: OptimizerState, saved: SavedOptimizer) -> str:
    here, there = live.weights_by_group(), [group.members for group in saved.groups]
    if not saved.is_named and [*map(len, here)] != [*map(len, there)]:
        return f"has groups of {[*map(len, there)]} parameters, and this one {[*map(len, here)]}"
    positions = Positions(saved)
    for member, weight in () if saved.is_named else zip(saved.members, chain(*here), strict=True):
        if not positions.fit([member], [weight.info.shape]):
            return f"has another shape in entry {member}, where this one has {weight.info.name!r}"
    return "trained other weights"


def _marks_of_groups(
    live: OptimizerState, saved: SavedOptimizer
) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the live and the saved groups' marks, for each way to know a group by its settings."""
    sides = live.optimizer.param_groups, [group.settings for group in saved.groups]
    for rate in ("initial_lr", "lr", ""):
        here, there = ([repr((g.get(rate), g.get("weight_decay"))) for g in side] for side in sides)
        yield here, there
