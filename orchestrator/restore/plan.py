"""A restore: choose once, then load together. Damage moves every rank back one checkpoint."""

import warnings

from orchestrator.control import runner
from orchestrator.control.dag import TRAINING, from_first_rank
from orchestrator.control.plan import Plan, PlanBuilder, combine
from orchestrator.control.rank import Rank
from orchestrator.control.session import Session
from orchestrator.control.world import FIRST
from orchestrator.errors import CheckpointError, CheckpointWarning, DamageError
from orchestrator.formats.ours.run import Attempt
from orchestrator.restore.choosing import Choice, RestoreRequest, choose
from orchestrator.restore.loading import apply, load
from orchestrator.restore.matching import Match, Restored, match
from orchestrator.restore.mismatches import check_match
from orchestrator.restore.targets import arrive, transfer
from orchestrator.run.writer import RunWriter
from orchestrator.state.training_state import TrainingState
from orchestrator.storage import Location


def choose_plan(call: str, rank: Rank, writer: RunWriter, request: RestoreRequest) -> Plan[Choice]:
    plan = PlanBuilder(call)
    choice = plan.step(choose, rank, writer, request, on=FIRST)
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
    plan.step(apply, targets, matched, thread=TRAINING, collective=True, after=[loaded])
    plan.on_end(TrainingState.drop_host_copies, state)
    return plan.build(combine(lambda a, b: (a, b), matched, notes))


def restore(
    session: Session, state: TrainingState, writer: RunWriter, request: RestoreRequest
) -> tuple[int, Restored | None]:
    """The step that training has behind it, and what was loaded."""
    rank = session.rank
    call = request.format_call(rank.disks)
    choice = runner.run(session, choose_plan(call, rank, writer, request))
    if request.source and not choice.is_warm_start:
        # The arguments describe the warm start. A run with saves of its own just resumes.
        request = RestoreRequest()
    faults = []
    for candidate in choice.candidates:
        folder = candidate.folder if isinstance(candidate, Attempt) else candidate
        try:
            loaded, notes = runner.run(session, load_plan(call, rank, state, folder, request))
        except DamageError as damage:
            faults.append(str(damage).removeprefix(f"{call} failed "))
            if isinstance(candidate, Attempt) and not choice.is_warm_start:
                writer.damaged.append(candidate)
            continue
        notes = [f"passed over a damaged checkpoint {fault}" for fault in faults] + notes
        for note in notes if rank.index == 0 else ():
            warnings.warn(f"restoring {folder}: {note}", CheckpointWarning, stacklevel=3)
        starts_over = choice.is_warm_start and loaded.is_weights_only
        return 0 if starts_over else loaded.restored.step or 0, loaded.restored
    if faults:
        raise CheckpointError(
            f"{call} found no checkpoint that loads: {'; '.join(faults[:3])}. Bring the files "
            "back, or name a new run folder to start over."
        )
    return 0, None
