"""A restore: choose, then load together. Damage moves every rank back one checkpoint."""

import operator
from dataclasses import replace
from typing import NamedTuple

from orchestrator.control import runner
from orchestrator.control.dag import TRAINING, from_first_rank
from orchestrator.control.plan import Plan, PlanBuilder, combine
from orchestrator.control.rank import Rank
from orchestrator.control.session import Session
from orchestrator.control.world import FIRST
from orchestrator.errors import CheckpointError, DamageError, format_list
from orchestrator.formats.ours.manifest import Uptime
from orchestrator.formats.ours.run import MOST_REREADS, PRUNED_TOO_FAST, Attempt
from orchestrator.memory.finding import Kept
from orchestrator.restore.choosing import Choice, Memory, RestoreRequest, choose
from orchestrator.restore.loading import apply, load
from orchestrator.restore.match import Match, Restored
from orchestrator.restore.matching import match
from orchestrator.restore.mismatches import check_leftovers, check_match
from orchestrator.restore.targets import arrive, transfer
from orchestrator.run.writer import RunWriter
from orchestrator.state.training_state import TrainingState
from orchestrator.storage import Location


class Result(NamedTuple):
    done: int  # the step that training has behind it
    restored: Restored | None
    notes: list[str]  # the warnings to give
    snapshot: Kept | None = None
    committed: int = 0  # of those steps, the ones that storage has
    uptime: Uptime = Uptime()


def choose_plan(
    call: str,
    rank: Rank,
    writer: RunWriter,
    memory: Memory | None,
    request: RestoreRequest,
    tried: list[Kept | Attempt],
) -> Plan[Choice]:
    plan = PlanBuilder(call)
    choice = plan.step(choose, rank, writer, memory, request, tried, on=FIRST)
    return plan.build(plan.decide(from_first_rank, choice))


def load_plan(
    call: str, rank: Rank, state: TrainingState, folder: Location, request: RestoreRequest
) -> Plan[tuple[Match, list[str]]]:
    """Returns what was loaded, and the warnings to give. A misfit on any rank loads nothing."""
    plan = PlanBuilder(call, label="restore")
    if state.is_lazy:
        targets = plan.step(transfer, state, thread=TRAINING, collective=True)
    else:
        targets = plan.step(arrive, state, thread=TRAINING)
    matched = plan.step(match, rank, targets, folder, request)
    notes = plan.decide(check_match, matched.map(lambda matched: matched.mismatches))
    loaded = plan.step(load, rank, targets, folder, matched, after=[notes])
    applied = plan.step(apply, targets, matched, loaded, thread=TRAINING, collective=True)
    notes = combine(operator.add, notes, plan.decide(check_leftovers, applied))
    plan.on_end(TrainingState.drop_host_copies, state)
    return plan.build(combine(lambda a, b: (a, b), matched, notes))


def restore(
    session: Session,
    state: TrainingState,
    writer: RunWriter,
    memory: Memory | None,
    request: RestoreRequest,
) -> Result:
    rank = session.rank
    call = request.format_call(rank.disks)
    faults: dict[Kept | Attempt, str] = {}
    while True:
        choice = runner.run(session, choose_plan(call, rank, writer, memory, request, [*faults]))
        damaged = {each: why for each, why in faults.items() if each not in choice.pruned}
        if not choice.is_warm_start:
            writer.damaged.update(each for each in damaged if isinstance(each, Attempt))
        if (candidate := choice.candidate) is None or len(choice.pruned) >= MOST_REREADS:
            _check_is_new(call, choice, list(damaged.values()))
            return Result(0, None, [f"starting from step 0: {note}" for note in choice.notes])
        folder = _folder_of(candidate, memory, rank)
        # The arguments describe the warm start. A run with saves of its own just resumes.
        wanted = RestoreRequest() if choice.ignores_source else request
        try:
            loaded, notes = runner.run(session, load_plan(call, rank, state, folder, wanted))
            break
        except DamageError as damage:
            fault = str(damage).removeprefix(f"{call} failed ")
            if isinstance(candidate, Location):
                raise _nothing_loads(call, [fault]) from None
            faults[candidate] = fault

    passed_over = [f"passed over a damaged checkpoint {fault}" for fault in damaged.values()]
    if choice.diverged:
        passed_over.append(f"passed over {_describe_diverged(choice)}")
    notes = [f"restoring {folder}: {note}" for note in (*passed_over, *choice.notes, *notes)]
    done = 0 if choice.is_warm_start and loaded.is_weights_only else loaded.restored.step or 0
    if isinstance(candidate, Kept):
        restored = replace(loaded.restored, tier="memory")
        return Result(done, restored, notes, candidate, choice.committed, loaded.uptime)
    uptime = Uptime() if choice.is_warm_start else loaded.uptime
    return Result(done, loaded.restored, notes, None, done, uptime)


def _folder_of(candidate: Kept | Attempt | Location, memory: Memory | None, rank: Rank) -> Location:
    if isinstance(candidate, Kept):
        assert memory
        return candidate.folder(memory.keepers, rank.node)
    return candidate.folder if isinstance(candidate, Attempt) else candidate


def _check_is_new(call: str, choice: Choice, faults: list[str]) -> None:
    """A run that has checkpoints never starts again from 0."""
    if faults:
        raise _nothing_loads(call, faults)
    if choice.diverged:
        raise CheckpointError(
            f"{call} found only {_describe_diverged(choice)} "
            "Or name a new run folder to start over."
        )
    if choice.pruned:
        raise CheckpointError(f"{call} failed: {PRUNED_TOO_FAST}")


def _nothing_loads(call: str, faults: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{call} found no checkpoint that loads: {'; '.join(faults[:3])}. Bring the files "
        "back, or name a new run folder to start over."
    )


def _describe_diverged(choice: Choice) -> str:
    steps = format_list([str(attempt.step) for attempt in choice.diverged])
    return (
        f"checkpoints that are not finite, of step {steps}. To load one all the same, pass "
        f"step={choice.diverged[0].step}."
    )
