"""Whether a checkpoint fits the live state. Judged across ranks, before anything is loaded."""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.control.plan import Decision, Reports, World
from orchestrator.errors import CheckpointError, abridge, name_some


@dataclass
class Findings:
    """One rank's view."""

    strict: bool
    missing: set[str] = field(default_factory=set)
    unexpected: set[str] = field(default_factory=set)
    misshapen: set[str] = field(default_factory=set)
    conflicts: set[str] = field(default_factory=set)
    left_behind: set[str] = field(default_factory=set)  # per-rank state of another world size


def judge(reports: Reports, world: World, memory: dict[str, Any]) -> Decision:
    """Raise if the checkpoint does not fit. Otherwise decide on the warnings to give."""

    def union(kind: str) -> list[str]:
        return sorted(set().union(*(getattr(findings, kind) for findings in reports.values())))

    # Ranks may hold different layers, so a tensor is unexpected only if no rank wants it.
    unexpected = set.intersection(*(findings.unexpected for findings in reports.values()))
    faults = union("conflicts")[:12]
    if missing := union("missing"):
        faults.append(f"missing from the checkpoint: {name_some(missing)}")
    if unexpected:
        faults.append(f"unexpected in the checkpoint: {name_some(unexpected)}")
    if misshapen := union("misshapen"):
        faults.append(f"of another shape: {abridge(misshapen)}")
    if misshapen or (faults and reports[0].strict):
        advice = (
            "Build the model as it was saved."
            if misshapen
            else "Pass strict=False to load what matches, or weights_only=True for weights alone."
        )
        raise CheckpointError(f"the checkpoint does not fit; {'; '.join(faults)}. {advice}")
    warnings = [f"loaded only what matches; {'; '.join(faults)}"] if faults else []
    if left_behind := union("left_behind"):
        warnings.append(
            f"the number of ranks has changed, so this per-rank state starts afresh: "
            f"{name_some(left_behind)}. Weights, optimizers and shared state are restored."
        )
    return Decision(warnings)
