"""Decides whether a checkpoint fits the live state, across ranks and before anything is loaded.

Whatever either side has and the other lacks ends up here, as an error or as a warning.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.control.dag import Decision, DecisionContext
from orchestrator.errors import CheckpointError, format_list, format_names, format_ranks
from orchestrator.tensors.pieces import Shares, digests_of
from orchestrator.tensors.regions import Shape

_LENIENT = "Pass strict=False to load what matches, or weights_only=True for weights alone."


@dataclass
class Mismatches:
    """What does not fit, as one rank sees it."""

    strict: bool
    # Errors.
    id: str | None = None  # of the checkpoint, if ranks differ in it
    wrong_shape: set[str] = field(default_factory=set)
    refusals: set[str] = field(default_factory=set)
    cannot_go_on: dict[str, str] = field(default_factory=dict)  # why, by the name to skip
    skip: frozenset[str] = frozenset()
    choices: set[str] = field(default_factory=set)  # of `skip`
    # Errors if strict.
    to_skip: set[str] = field(default_factory=set)  # names by which some of them can be avoided
    from_first_rank: set[str] = field(default_factory=set)
    missing: set[str] = field(default_factory=set)
    unexpected: set[str] = field(default_factory=set)
    untrained: dict[str, set[str]] = field(default_factory=dict)  # by optimizer
    conflicts: set[str] = field(default_factory=set)
    digests: dict[str, str] = field(default_factory=dict)  # of the frozen weights that it lacks
    omitted: dict[str, tuple[Shape, Shares]] = field(default_factory=dict)  # what those are here
    # Warnings.
    absent: set[str] = field(default_factory=set)  # what a model adds to its state dict
    unused: set[str] = field(default_factory=set)  # whole models, optimizers and `state=` entries
    refilled: set[str] = field(default_factory=set)  # buffers that had values of their own
    has_new_seeds: bool = False
    notes: set[str] = field(default_factory=set)

    def conflict(self, fault: str, name: str) -> None:
        """Record a fault that is an error if strict, and that skipping `name` avoids."""
        self.conflicts.add(fault)
        self.to_skip.add(name)


class Leftovers(NamedTuple):
    """What one rank has learnt only by loading."""

    mismatches: Mismatches
    refused: set[str]  # by `load_state_dict`, and not in the model's `state_dict` either
    ignored: set[str]  # by `load_state_dict`, although they are, and with other values


def check_match(reports: Mapping[int, Mismatches], context: DecisionContext) -> Decision[list[str]]:
    """Raise if the checkpoint does not fit. Otherwise decide on the warnings to give."""
    ranks = reports.values()
    if others := [rank for rank, own in reports.items() if own.id != reports[0].id]:
        raise CheckpointError(
            f"rank 0 and {format_ranks(others)} see different checkpoints at this path. Copy the "
            "same one to all nodes, or name one on shared storage."
        )
    choices = _union(own.choices for own in ranks)
    if unknown := reports[0].skip.difference(choices):
        raise CheckpointError(
            f"skip names {format_names(unknown)}, which matches nothing. Choose from: "
            f"{format_list([*map(repr, choices)], limit=60)}"
        )
    stuck = {name: why for own in ranks for name, why in own.cannot_go_on.items()}
    refusals = _union(own.refusals for own in ranks)
    faults = refusals + _union(own.conflicts for own in ranks)[:12]
    # Ranks may hold different layers, so something is left over only if no rank wants it.
    for name in _union(set(own.untrained) for own in ranks):
        if keys := _common(own.untrained[name] for own in ranks if name in own.untrained):
            faults.append(f"{name!r} no longer trains {format_names(keys)}")
    if missing := _union(own.missing for own in ranks):
        faults.append(f"missing from the checkpoint: {format_names(missing)}")
    if unexpected := _common_to_a_group({r: own.unexpected for r, own in reports.items()}, context):
        faults.append(f"unexpected in the checkpoint: {format_names(unexpected)}")
    digests = {name: digest for own in ranks for name, digest in own.digests.items()}
    here = digests_of(own.omitted for own in ranks)
    if other := [name for name, saved in digests.items() if here.get(name) != saved]:
        faults.append(
            f"it was saved with save_frozen=False, on a base with other values or dtypes in "
            f"{format_names(other)} (load that base before restore())"
        )
    if wrong_shape := _union(own.wrong_shape for own in ranks):
        faults.append(f"of another shape: {format_list(wrong_shape)}")
    if first := _union(own.from_first_rank for own in ranks):
        faults.append(
            f"{format_names(first)} differed by rank, and every rank would get rank 0's values "
            "(resume with the ranks as they were)"
        )
    is_strict = bool(faults) and reports[0].strict
    if wrong_shape or refusals or stuck or is_strict:
        advice = ["Build the model as it was saved."] if wrong_shape or refusals else []
        if names := _union([set(stuck), *(own.to_skip for own in ranks if is_strict)]):
            skip = sorted({*names, *reports[0].skip})
            advice.append(f"Pass skip={skip} to keep the live values of those entries.")
        advice += [_LENIENT] if is_strict and not (wrong_shape or refusals) else []
        faults = [*stuck.values(), *faults]
        raise CheckpointError(
            f"the checkpoint does not fit; {'; '.join(faults)}. {' '.join(advice)}"
        )

    warnings = [f"loaded only what matches; {'; '.join(faults)}"] if faults else []
    if any(own.has_new_seeds for own in ranks):
        warnings.append(
            "the number of ranks has changed, so the random number generators are seeded anew."
        )
    if refilled := _union(own.refilled for own in ranks):
        warnings.append(
            "these buffers are not persistent, and differed from the saved model's, as they do "
            f"after to_empty(), so they were restored: {format_names(refilled)}. To keep yours, "
            "pass skip=['buffers']."
        )
    if absent := _union(own.absent for own in ranks):
        warnings.append(
            f"the model's state_dict() has entries that the checkpoint lacks: "
            f"{format_names(absent)}. They stay as they are; set them yourself if they matter."
        )
    if unused := _common(own.unused for own in ranks) - reports[0].skip:
        warnings.append(
            f"it also holds {format_names(unused)}, which this Checkpointer was not given. Pass "
            "them to it, or name them in restore(skip=...)."
        )
    return Decision(warnings + _union(own.notes for own in ranks))


def check_leftovers(
    reports: Mapping[int, Leftovers], context: DecisionContext
) -> Decision[list[str]]:
    ranks, faults = reports.values(), []
    left = {rank: own.mismatches.unexpected | own.refused for rank, own in reports.items()}
    unwanted = _common_to_a_group(left, context)
    if refused := unwanted.intersection(_union(own.refused for own in ranks)):
        faults.append(f"unexpected in the checkpoint: {format_names(refused)}")
    if ignored := _union(own.ignored for own in ranks):
        faults.append(
            f"the model's state_dict() gives {format_names(ignored)}, but its load_state_dict() "
            "does not take them back (give it a hook that does)"
        )
    if faults and reports[0].mismatches.strict:
        raise CheckpointError(
            f"the checkpoint does not fit; {'; '.join(faults)}. Pass strict=False to load what "
            "matches."
        )
    return Decision([f"loaded only what matches; {fault}" for fault in faults])


def _union(sets: Iterable[set[str]]) -> list[str]:
    return sorted(set().union(*sets))


def _common_to_a_group(by_rank: Mapping[int, set[str]], context: DecisionContext) -> set[str]:
    """Only the ranks of a model's group say what they do not want of it."""
    groups = context.world.groups.values()
    return set[str]().union(*(_common(by_rank[rank] for rank in ranks) for ranks in groups))


def _common(sets: Iterable[set[str]]) -> set[str]:
    return set.intersection(*sets)
