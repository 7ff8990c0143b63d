"""Holds the documents of saved optimizers against the live ones."""

from collections.abc import Mapping

from orchestrator.errors import parsing
from orchestrator.restore.match import Match
from orchestrator.restore.schedulers import Scheduled
from orchestrator.restore.skipping import without_settings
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
    mismatches, matched, skippable = found.mismatches, [], name.partition("/")[2]
    with parsing(name):
        documents = [without_settings(each, found.skip) for each in parts_in([*versions.values()])]
        documents, found.entries = optimizers.follow_ties(documents, found.entries)
        for optimizer, own in optimizers.pair(documents):
            if others := [each for each in own if not optimizer.is_same_kind(each)]:
                mismatches.conflict(optimizer.describe_other_kind(others[0]), skippable)
                continue
            matched.append((optimizer, saved := merge(own)))
            for conflict in optimizer.conflicts(saved):
                mismatches.conflict(conflict, skippable)
            for refusal in optimizer.refusals(saved, found.entries):
                mismatches.cannot_go_on[skippable] = refusal
            if optimizer.is_incomplete(saved):
                fault = f"format 1 lacks whatever {optimizer.name!r} adds to its state_dict()"
                mismatches.conflict(fault, skippable)
        if matched:
            mismatches.untrained[optimizers.name] = optimizers.no_longer_trained(documents)
            if not is_own and optimizers.disagree(documents):
                mismatches.from_first_rank.add(optimizers.name)
            found.documents[name] = matched
        groups = ([group["parameters"] for group in each["groups"]] for each in documents)
        by_rank = {rank: [next(groups) for _ in parts_in([own])] for rank, own in versions.items()}
    return Scheduled(optimizers, by_rank, is_own)
