"""Runs a restore: choose a checkpoint, then load it. Damage moves all ranks to an older one."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from orchestrator.control import runner
from orchestrator.control.dag import TRAINING, from_first_rank
from orchestrator.control.plan import Plan, PlanBuilder, combine
from orchestrator.control.session import Session
from orchestrator.control.world import FIRST, RankInfo
from orchestrator.errors import CheckpointError, DamageError, format_list
from orchestrator.formats.ours.manifest import Fork, Uptime
from orchestrator.formats.ours.run import MOST_REREADS, PRUNED_TOO_FAST, SaveAttempt
from orchestrator.restore.choosing import Choice, RestoreRequest, choose
from orchestrator.restore.loading import apply, load
from orchestrator.restore.matching import match
from orchestrator.restore.mismatches import check_leftovers, check_match
from orchestrator.restore.targets import Match, Restored, arrive, transfer
from orchestrator.run.writer import RunWriter
from orchestrator.state.training_state import TrainingState
from orchestrator.storage import Location
from orchestrator.tiers.remote import any_doubt_is_damage
from orchestrator.tiers.snapshots import Resumed, SnapshotSource, WholeSnapshot

Step = TypeVar("Step", bound=Callable[..., Any])

_OTHER_WAYS = (
    "You can also pass restore() the path of any other checkpoint that `orchestrator list` shows, "
    "or name a new run folder to start over."
)
_LEAVE_OUT_THE_SOURCE = (
    "The run has checkpoints of its own, so restore() ignored the source and the arguments that "
    "came with it. To apply those arguments to this checkpoint, leave out the source."
)


class Result(NamedTuple):
    done: int  # the step that training has behind it
    restored: Restored | None
    notes: list[str]  # the warnings to give
    for_tiers: Resumed = Resumed()
    committed: int = 0  # of those steps, the ones that storage has
    uptime: Uptime = Uptime()
    is_own: bool = False  # whether it is a checkpoint or a snapshot of this run
    is_of_one_group: bool = False  # of a driver's workers, as a warm start may be


def choose_plan(
    call: str,
    rank: RankInfo,
    writer: RunWriter,
    tiers: Sequence[SnapshotSource],
    request: RestoreRequest,
    tried: list[WholeSnapshot | SaveAttempt],
) -> Plan[Choice]:
    plan = PlanBuilder(call)
    choice = plan.step(choose, rank, writer, tiers, request, tried, on=FIRST)
    return plan.build(plan.decide(from_first_rank, choice))


def load_plan(
    call: str,
    rank: RankInfo,
    state: TrainingState,
    folder: Location,
    request: RestoreRequest,
    on_load: Callable[[Match], Match],
    is_snapshot: bool = False,
) -> Plan[tuple[Match, list[str]]]:
    """Plan a load, which gives the match and the warnings. A misfit on any rank loads nothing."""
    plan = PlanBuilder(call, label="restore")
    if state.is_lazy:
        targets = plan.step(transfer, state, request, thread=TRAINING, collective=True)
    else:
        targets = plan.step(arrive, state, request, thread=TRAINING)

    def reading(step: Step) -> Step:
        return any_doubt_is_damage()(step) if is_snapshot else step

    matched = plan.step(reading(match), rank, targets, folder, request)
    notes = plan.decide(check_match, matched.map(lambda matched: matched.mismatches))
    loaded = plan.step(reading(load), rank, targets, folder, matched.map(on_load), after=[notes])
    applied = plan.step(apply, targets, matched, loaded, thread=TRAINING, collective=True)
    notes = combine(operator.add, notes, plan.decide(check_leftovers, applied))
    plan.on_end(TrainingState.drop_host_copies, state)
    return plan.build(combine(lambda a, b: (a, b), matched, notes))


class Restorer:
    """Runs a Checkpointer's restores, and remembers a failure, after which nothing may be saved."""

    def __init__(self, session: Session, writer: RunWriter) -> None:
        self._has_failed = False
        self._session, self._writer = session, writer
        self._is_overwritten = False  # some of the live state, by a load that did not finish

    def restore(
        self,
        state: TrainingState,
        tiers: Sequence[SnapshotSource],
        requests: Sequence[RestoreRequest],
    ) -> Result:
        """Load the best candidate into `state`, and go on to the next one if it is damaged."""
        self._has_failed = True
        self._writer.hook.cancel_deletions()  # a rollback may want those
        result = self._load_best(state, tiers, requests[0])
        for request in requests[1:] if result.is_of_one_group else ():
            result = _joined(result, self._load_best(state, tiers, request))
        state.accumulation.forget_steps()
        self._has_failed = self._is_overwritten = False
        return result

    def check_has_not_failed(self, call: str) -> None:
        if self._has_failed:
            raise CheckpointError(
                f"{call}() is refused, since restore() has failed, and the model may be partly "
                "overwritten. Restore again. To start over, build the model and a Checkpointer "
                "anew."
            )

    def _load_best(
        self, state: TrainingState, tiers: Sequence[SnapshotSource], request: RestoreRequest
    ) -> Result:
        session, rank, writer = self._session, self._session.rank, self._writer
        call = request.format_call(rank.disks)
        faults: dict[WholeSnapshot | SaveAttempt, str] = {}
        while True:
            choosing = choose_plan(call, rank, writer, tiers, request, [*faults])
            choice = runner.run(session, choosing)
            damaged = {each: why for each, why in faults.items() if each not in choice.pruned}
            if not choice.is_warm_start:
                writer.damaged.update(each for each in damaged if isinstance(each, SaveAttempt))
            if (candidate := choice.candidate) is None or len(choice.pruned) >= MOST_REREADS:
                _check_is_new(call, choice, list(damaged.values()), self._is_overwritten)
                notes = [f"starting from step 0: {note}" for note in choice.notes]
                return Result(0, None, notes, Resumed(outdated=choice.outdated_snapshots))
            folder = _folder_of(candidate, rank)
            # The arguments describe the warm start. A run with saves of its own just resumes.
            wanted = RestoreRequest() if choice.ignores_source else request
            is_snapshot = isinstance(candidate, WholeSnapshot)
            group = wanted.group if choice.is_warm_start else None
            own = rank, state
            if group and group in choice.groups:
                own = rank, state.only(group)
            elif group:
                own = rank.within(group), state.as_whole_job(group)
            loading = load_plan(call, *own, folder, wanted, self._begin_load, is_snapshot)
            try:
                loaded, notes = runner.run(session, loading)
            except DamageError as damage:
                fault = str(damage).removeprefix(f"{call} failed ")
                if isinstance(candidate, Location):
                    raise _nothing_loads(call, [fault]) from None
                faults[candidate] = fault
                continue
            except CheckpointError as error:
                if choice.ignores_source:
                    raise CheckpointError(f"{error} {_LEAVE_OUT_THE_SOURCE}") from error
                raise
            notes = [*_passed_over(choice, damaged.values(), request), *choice.notes, *notes]
            if group:
                state.inspect()  # its buffers have changed behind its back
            result = self._go_on_from(choice, loaded, [f"restoring {folder}: {n}" for n in notes])
            return result._replace(is_own=not choice.is_warm_start, is_of_one_group=bool(group))

    def _begin_load(self, matched: Match) -> Match:
        self._is_overwritten = True
        return matched

    def _go_on_from(self, choice: Choice, loaded: Match, notes: list[str]) -> Result:
        writer, lineage, done = self._writer, choice.lineage, loaded.restored.step or 0
        resumed = Resumed(loaded.restored.path, outdated=choice.outdated_snapshots)
        source, fork = loaded.restored, None
        if choice.is_warm_start or choice.goes_back:
            fork = Fork(source.path, source.step, lineage.id if lineage else None, "")
        if choice.is_warm_start and loaded.is_weights_only:
            writer.descend_from(None, None, fork)
            return Result(0, loaded.restored, notes, resumed)
        own = None if choice.is_warm_start else loaded.manifest
        result = Result(
            done, loaded.restored, notes, resumed, done, own.uptime if own else Uptime()
        )
        parent, position = lineage.id if lineage else None, (choice.source_generation + 1, 0)
        if isinstance(snapshot := choice.candidate, WholeSnapshot):
            commit, restored = choice.committed, replace(loaded.restored, tier=snapshot.tier)
            parent, position = commit.id if commit else snapshot.lineage.parent, snapshot.after
            is_unsaved = not (loaded.is_weights_only or parent == snapshot.lineage.id)
            resumed = resumed._replace(snapshot=snapshot, is_unsaved=is_unsaved)
            committed = commit.step if commit else 0
            result = result._replace(restored=restored, for_tiers=resumed, committed=committed)
        # To load the best weights at the end of training is no rollback.
        if not (loaded.is_weights_only and writer.has_history):
            writer.descend_from(lineage, parent, fork)
        writer.sort_after(*position)
        return result


def _joined(first: Result, second: Result) -> Result:
    """Join the warm starts of two groups. One from weights alone leaves the step to the other."""
    if first.done and second.done and first.done != second.done:
        raise CheckpointError(
            f"the sources are of steps {first.done} and {second.done}. Name those of one step, or "
            "pass weights_only=True to start from step 0."
        )
    return (second if second.done else first)._replace(notes=first.notes + second.notes)


def _passed_over(choice: Choice, faults: Iterable[str], request: RestoreRequest) -> Iterator[str]:
    yield from (f"passed over a damaged checkpoint {fault}" for fault in faults)
    if choice.diverged:
        yield f"passed over {_describe_diverged(choice)}"
    if choice.ignores_source:
        unapplied = (
            f" skip={sorted(request.skip)} was ignored too. To apply it to the run's own "
            "checkpoint, leave out the source."
        )
        yield (
            f"passed over the source {request.source}, since this run has saves of its own. To "
            f"start from the source again, name a new run folder.{unapplied * bool(request.skip)}"
        )


def _folder_of(candidate: WholeSnapshot | SaveAttempt | Location, rank: RankInfo) -> Location:
    if isinstance(candidate, WholeSnapshot):
        return candidate.folder(rank.node)
    return candidate.folder if isinstance(candidate, SaveAttempt) else candidate


def _check_is_new(call: str, choice: Choice, faults: list[str], is_overwritten: bool) -> None:
    """Refuse to start from step 0 in a run that has checkpoints, or on an overwritten model."""
    if faults:
        raise _nothing_loads(call, faults)
    if choice.diverged:
        raise CheckpointError(f"{call} found only {_describe_diverged(choice)} {_OTHER_WAYS}")
    if choice.pruned:
        raise CheckpointError(f"{call} failed: {PRUNED_TOO_FAST}")
    if is_overwritten:
        raise CheckpointError(
            f"{call} found nothing to load, and a failed restore has overwritten part of the "
            "model. To start from step 0, build the model and a Checkpointer anew."
        )


def _nothing_loads(call: str, faults: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{call} found no checkpoint that loads: {'; '.join(faults[:3])}. Bring the files "
        f"back. {_OTHER_WAYS}"
    )


def _describe_diverged(choice: Choice) -> str:
    steps = format_list([str(attempt.step) for attempt in choice.diverged])
    return (
        f"checkpoints that are not finite, of step {steps}. To load one anyway, pass "
        f"step={choice.diverged[0].step}."
    )
