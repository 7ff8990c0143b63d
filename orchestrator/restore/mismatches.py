"""Whether a checkpoint fits the live state. Judged across ranks, before anything is loaded."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from orchestrator.control.dag import Decision, DecisionContext
from orchestrator.errors import CheckpointError, format_list, format_names


@dataclass
class Mismatches:
    """One rank's view."""

    strict: bool
    missing: set[str] = field(default_factory=set)
    unexpected: set[str] = field(default_factory=set)
    wrong_shape: set[str] = field(default_factory=set)
    conflicts: set[str] = field(default_factory=set)
    dropped_rank_state: set[str] = field(
        default_factory=set
    )  # per-rank state of another world size


def check_match(reports: Mapping[int, Mismatches], context: DecisionContext) -> Decision[list[str]]:
    """Raise if the checkpoint does not fit. Otherwise decide on the warnings to give."""
    ranks = reports.values()
    # Ranks may hold different layers, so a tensor is unexpected only if no rank wants it.
    unexpected = set.intersection(*(own.unexpected for own in ranks))
    faults = _union(own.conflicts for own in ranks)[:12]
    if missing := _union(own.missing for own in ranks):
        faults.append(f"missing from the checkpoint: {format_names(missing)}")
    if unexpected:
        faults.append(f"unexpected in the checkpoint: {format_names(unexpected)}")
    if wrong_shape := _union(own.wrong_shape for own in ranks):
        faults.append(f"of another shape: {format_list(wrong_shape)}")
    if wrong_shape or (faults and reports[0].strict):
        advice = (
            "Build the model as it was saved."
            if wrong_shape
            else "Pass strict=False to load what matches, or weights_only=True for weights alone."
        )
        raise CheckpointError(f"the checkpoint does not fit; {'; '.join(faults)}. {advice}")
    warnings = [f"loaded only what matches; {'; '.join(faults)}"] if faults else []
    if dropped := _union(own.dropped_rank_state for own in ranks):
        warnings.append(
            f"the number of ranks has changed, so this per-rank state starts afresh: "
            f"{format_names(dropped)}. Weights, optimizers and shared state are restored."
        )
    return Decision(warnings)


def _union(sets: Iterable[set[str]]) -> list[str]:
    return sorted(set().union(*sets))
