"""Holds the documents of saved optimizers against the live ones."""

from collections.abc import Mapping

from orchestrator.errors import parsing
from orchestrator.restore.match import Match
from orchestrator.restore.schedulers import Scheduled
from orchestrator.state.optimizer import Document
from orchestrator.state.optimizer_set import OptimizerSet, merge, parts_in


def match_optimizers(
    found: Match,
    name: str,
    optimizers: OptimizerSet,
    versions: Mapping[int, Document],
    is_own: bool,
) -> Scheduled:
    """`versions` are by a rank that saved each. `is_own` says that the first is for this rank."""
    mismatches, matched = found.mismatches, []
    with parsing(name):
        documents = parts_in([*versions.values()])
        documents, found.entries = optimizers.follow_ties(documents, found.entries)
        for optimizer, own in optimizers.pair(documents):
            if others := [each for each in own if not optimizer.is_same_kind(each)]:
                mismatches.conflicts.add(optimizer.describe_other_kind(others[0]))
                continue
            matched.append((optimizer, saved := merge(own)))
            mismatches.conflicts.update(optimizer.conflicts(saved))
            mismatches.refusals.update(optimizer.refusals(saved, found.entries))
            if optimizer.is_incomplete(saved):
                mismatches.notes.add(
                    f"it was saved in format 1, which lacks whatever {optimizer.name!r} adds to "
                    "its state_dict(). That part starts afresh."
                )
        if matched:
            mismatches.untrained[optimizers.name] = optimizers.no_longer_trained(documents)
            if not is_own and optimizers.disagree(documents):
                mismatches.from_first_rank.add(optimizers.name)
            found.documents[name] = matched
        groups = ([group["parameters"] for group in each["groups"]] for each in documents)
        by_rank = {rank: [next(groups) for _ in parts_in([own])] for rank, own in versions.items()}
    return Scheduled(optimizers, by_rank, is_own)
