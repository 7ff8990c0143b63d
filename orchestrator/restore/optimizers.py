"""Pairs saved optimizers with the live ones, and has their schedulers' state follow.

State follows its parameters, even if those have moved to another optimizer, group or rank.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from orchestrator.errors import CheckpointError, parsing
from orchestrator.restore import adams
from orchestrator.restore.resharding import join_ranks
from orchestrator.restore.skipping import without_settings
from orchestrator.restore.targets import Match
from orchestrator.state.codec import are_equal
from orchestrator.state.extras import as_one, items_of, naming, states_in
from orchestrator.state.optimizer import NonTensorDict
from orchestrator.state.optimizer_set import OptimizerSet, merge, parts_in
from orchestrator.state.sharded import holds_sharded

Groups = list[list[str]]  # an optimizer's, as the keys of their parameters

# The lists in which the schedulers of torch and timm have an entry for each group.
_PER_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums"}
_PER_GROUP |= {"max_momentums", "base_values", "warmup_steps"}


class Scheduled(NamedTuple):
    """The live optimizers, and the groups that they had on each rank that saved them."""

    live: OptimizerSet
    saved: Mapping[int, list[Groups]]  # this rank's first, if it is among them
    is_own: bool

    def has_moved(self, schedulers: Any) -> bool:
        """Whether `schedulers` belong to these optimizers, and the groups are not as saved."""
        optimizers = [id(getattr(each, "optimizer", None)) for each in items_of(schedulers)]
        if optimizers != [id(each.optimizer) for each in self.live.optimizers]:
            return False
        live = [each.keys_by_group() for each in self.live.optimizers]
        return any(
            groups != live for groups in [*self.saved.values()][: 1 if self.is_own else None]
        )

    def regrouped(self, name: str, read: Callable[[int], Any]) -> Any | None:
        """Build the schedulers' state from what each rank saved, or None if a group has none."""
        sources: dict[str, tuple[Any, int]] = {}  # by parameter: a state, and its group there
        for rank, optimizers in self.saved.items():
            if len(states := states_in(read(rank), len(optimizers))) != len(optimizers):
                return None
            for state, groups in zip(states, optimizers, strict=True):
                for index, keys in enumerate(groups):
                    sources |= {key: (state, index) for key in keys if key not in sources}
        found = [
            [next((sources[key] for key in keys if key in sources), None) for keys in groups]
            for groups in (each.keys_by_group() for each in self.live.optimizers)
        ]
        if not all(each and all(each) for each in found):
            return None
        return as_one([_join(name, *zip(*filter(None, each), strict=True)) for each in found])


def _join(name: str, values: Sequence[Any], groups: Sequence[int], key: object = None) -> Any:
    """Build one scheduler's state, whose group `n` was group `groups[n]` of `values[n]`."""
    first = values[0]
    if key in _PER_GROUP and type(first) is list:
        return [value[group] for value, group in zip(values, groups, strict=True)]
    if type(first) is dict and all(value.keys() == first.keys() for value in values):
        return {each: _join(name, [v[each] for v in values], groups, each) for each in first}
    if key == "_schedulers" and len(set(map(len, values))) == 1:  # those of a SequentialLR
        return [_join(name, inner, groups) for inner in zip(*values, strict=True)]
    if not are_equal(values, f"state[{name!r}]"):
        raise CheckpointError(
            f"state[{name!r}] joins schedulers that differed in {key or 'kind'}. Split the "
            f"optimizers as they were saved, or pass skip={[name]}."
        )
    return first


def match_optimizers(
    found: Match,
    name: str,
    optimizers: OptimizerSet,
    versions: Mapping[int, NonTensorDict],
    is_own: bool,
) -> Scheduled:
    """Pair the optimizers of one name with their non-tensor state, by the rank that saved it.

    `is_own` says that the first of `versions` is this rank's.
    """
    mismatches, matched, skippable = found.mismatches, [], name.partition("/")[2]
    with parsing(name):
        states = [without_settings(each, found.skip) for each in parts_in([*versions.values()])]
        states, found.entries = optimizers.follow_ties(states, found.entries)
        for optimizer, own in optimizers.pair(states):
            if others := [each for each in own if not optimizer.is_same_kind(each)]:
                kinds = f"is {optimizer.family}, but {others[0]['family']} was saved"
                mismatches.conflict(f"{optimizer.name!r} {kinds}", skippable)
                continue
            saved, conflicts = merge(own), []
            if holds_sharded(saved["frame"]):
                with naming(f"joining the ranks' states of {optimizer.name!r}"):
                    saved["frame"] = join_ranks([each["frame"] for each in own])
            if adams.is_needed(optimizer, saved):
                converted = adams.Conversion(optimizer, saved, found.entries)
                saved, found.entries = converted.saved, converted.entries
                conflicts = [*converted.conflicts()]
            matched.append((optimizer, saved))
            for conflict in (*conflicts, *optimizer.conflicts(saved)):
                mismatches.conflict(conflict, skippable)
            for refusal in optimizer.refusals(saved, found.entries):
                mismatches.cannot_go_on[skippable] = refusal
        if matched:
            mismatches.untrained[optimizers.name] = optimizers.no_longer_trained(states)
            if not is_own and optimizers.disagree(states):
                mismatches.from_first_rank.add(optimizers.name)
            found.states[name] = matched
        groups = ([group["parameters"] for group in each["groups"]] for each in states)
        by_rank = {rank: [next(groups) for _ in parts_in([own])] for rank, own in versions.items()}
    return Scheduled(optimizers, by_rank, is_own)
