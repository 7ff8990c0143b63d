"""Starts a Checkpointer's saves, snapshots and exports, and follows them to their end."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any, cast

from orchestrator.control import runner
from orchestrator.control.plan import Plan, Results
from orchestrator.control.runner import CallFuture
from orchestrator.control.session import Session
from orchestrator.control.sync_point import RestartReason
from orchestrator.errors import CheckpointError, format_names
from orchestrator.export.plan import ExportRequest
from orchestrator.formats.ours.manifest import Metric, parse_metrics
from orchestrator.run.calls import Calls
from orchestrator.run.policy import Policy
from orchestrator.run.reporting import CommitReports
from orchestrator.run.schedule import Due
from orchestrator.run.writer import RunWriter, SaveRequest
from orchestrator.save import plan as plans
from orchestrator.save.assignment import EXPORT, SAVE, SNAPSHOT
from orchestrator.save.capture import CaptureRequest
from orchestrator.save.exporting import ExportArguments
from orchestrator.save.handle import Handle, log_failure
from orchestrator.save.planning import GlobalPlan
from orchestrator.save.reports import Outcome
from orchestrator.save.tier import SnapshotRequest, SnapshotTier
from orchestrator.save.upload import Upload
from orchestrator.save.workspace import Workspace
from orchestrator.tensors.pieces import Shares
from orchestrator.tiers.snapshots import Resumed

NO_TIER = (
    "Name a folder on each node's own disk, such as snapshot_path='/dev/shm/snapshots', or start "
    "the job with `orchestrator run`."
)
_DOES_NOTHING = (
    f"snapshot() does nothing here, since it has no place that outlives this process. {NO_TIER}"
)
_GOES_ON = (
    "step {step} was saved because the job is asked to stop, but training goes on. Leave the loop "
    "once `checkpoints.stopped` is set."
)


class Saver:
    """One save or export is in flight at a time, and one snapshot beside it."""

    def __init__(
        self,
        session: Session,
        workspace: Workspace,
        writer: RunWriter,
        tier: SnapshotTier[Any] | None,
        policy: Policy,
        calls: Calls,
        reports: CommitReports,
        tell_workers: Callable[..., None],
    ) -> None:
        """`tell_workers(method, *arguments)` has a driver's workers make the same call."""
        self._reports, self._tell_workers = reports, tell_workers
        self.workspace, self._tier = workspace, tier
        self._session, self._writer, self._policy, self._calls = session, writer, policy, calls
        self._in_flight: Handle | None = None
        self._has_trained = False
        self._deferred: list[CheckpointError] = []  # failures that have let a stop's save go first
        self._unseen_metric = writer.retention.best.metric if writer.retention.best else None

    def open(self) -> None:
        if self._tier and self._policy.schedule.has_snapshots:
            self._tier.expect_snapshots()
        self.workspace.watch_optimizers()
        self.prepare_buffers()
        self._find_omissible("Checkpointer(save_frozen=False)")
        self._writer.hook.catch_up(self._writer.run)

    def prepare_buffers(self) -> None:
        """Begin to make them ready. Call it again once the optimizer's state may have been made."""
        rank, tier = self._session.rank, self._tier
        buffers = tier.buffers if tier and self._policy.schedule.has_snapshots else 1
        # Shared memory has no huge pages, and so is slower to write to a disk.
        has_snapshots = tier and (tier.is_in_use or self._policy.schedule.has_snapshots)
        is_shared = bool(tier and has_snapshots and tier.shares_memory)
        self.workspace.prepare_buffers(buffers, is_shared, rank.world.nodes.count(rank.node))

    def save(
        self,
        step: int,
        metrics: Any,
        export: ExportArguments | None = None,
        overlap: bool | None = None,
    ) -> Handle:
        """Start a save. Once snapshots are in use, its copy goes into their tier too."""
        called_at = self.workspace.begin("save")
        self._wait_for_turn()
        self._reports.send()
        self._tell_workers(Saver.save, step, None, export, overlap)
        tier = self._tier if self._tier and self._tier.is_in_use else None
        capture, metrics = self._capture(SAVE, called_at, step, metrics, tier, overlap)
        self._check_best_metric(metrics)
        call, exporting, state = f"save(step={step})", None, self.workspace.state
        if export is not None:
            exporting = export.request(self.workspace, self._writer.next_token())
            call = f"save(step={step}, export={self._format_destination(exporting)})"
        # An export is made from the checkpoint, and only an adapter's can do without the base.
        if not exporting or state.traits()[exporting.model].has_adapters:
            capture = replace(capture, omissible=self._find_omissible(call))
        request = self._request(step, self._writer.next_sequence(), metrics, called_at)
        in_tier = tier.request(request, is_save=True) if tier else None
        rank, upload = self._session.rank, in_tier.upload if in_tier else None
        plan = plans.save_plan(call, rank, capture, self._writer, request, exporting, upload)
        handle, agreed = self._start(plan, called_at, in_tier)
        self._policy.schedule.mark("save", step)
        self._reports.expect(handle._future.outcome, step, metrics)
        if agreed and agreed.restart:
            self._settle()
            self._policy.end_attempt(agreed.restart)
        if agreed and not self._policy.is_stopped:
            self._writer.hook.raise_failure(agreed.notice)
        return handle

    def snapshot(self, step: int, metrics: Any) -> Handle:
        """Start a snapshot, after waiting for the previous one."""
        called_at, schedule = self.workspace.begin("snapshot"), self._policy.schedule
        if not (tier := self._tier):
            self._calls.warn_once(_DOES_NOTHING)
            error = CheckpointError(f"step {step} is not held: {_DOES_NOTHING}")
            return Handle(CallFuture.failed(self._session, error), self._calls)
        tier.make_way(self.workspace.buffers)
        self._tell_workers(Saver.snapshot, step, None)
        capture, metrics = self._capture(SNAPSHOT, called_at, step, metrics, tier)
        capture = replace(
            capture,
            measure_capacity=partial(tier.measure_capacity, self.workspace.buffers),
            omissible=self._find_omissible(f"snapshot(step={step})"),
        )
        request = self._request(step, self._writer.sequence, metrics, called_at)
        is_typical = tier.is_warm
        future, agreed = self._put_in_tier(tier.request(request, is_save=False), capture)
        tier.is_in_use = True
        schedule.mark("snapshot", step)
        if is_typical:
            schedule.measure("snapshot", time.monotonic() - called_at, future.outcome)
        self._writer.hook.raise_failure(agreed.notice if agreed else None)
        if agreed and agreed.restart is RestartReason.STOP and not tier.has_emergency_save:
            return self.save(step, metrics)  # the nodes may be about to go, with their disks
        if agreed and agreed.restart:
            tier.settle()
            if not tier.has_failed:
                self._settle()
                self._policy.end_attempt(agreed.restart)
        return Handle(future, self._calls)

    def resume_upload(self, resumed: Resumed) -> bool:
        """Go on with the save that a restored snapshot was taken for. False if there is none."""
        if not (self._tier and (planned := self._tier.resume_upload(resumed))):
            return False
        _, results = self._run_in_background(planned.plan, planned.upload)
        return bool(results.get(planned.is_under_way))

    def export(self, arguments: ExportArguments) -> Handle:
        called_at = self.workspace.begin("export")
        self._wait_for_turn()
        self._tell_workers(Saver.export, arguments)
        workspace, merges = self.workspace, arguments.options.merge
        request = arguments.request(workspace, self._writer.next_token())
        call = f"export({self._format_destination(request)}{arguments.as_typed})"
        capture = CaptureRequest(workspace, EXPORT, called_at, only=request.model, merges=merges)
        plan = plans.export_plan(call, self._session.rank, capture, self._writer, request)
        return self._start(plan, called_at)[0]

    def due(self, step: int) -> Due | None:
        if not self._has_trained:
            self._has_trained = True
            self.prepare_buffers()
        policy, last = self._policy, self._in_flight
        unseen = last if last and last._future.is_unseen() else None
        has_failed = bool(unseen and unseen._future.has_failed())
        is_busy = bool(self._tier and self._tier.is_busy)
        has_ended = has_failed or self._reports.is_due
        agreed = policy.check(f"maybe_save(step={step})", step, has_ended, is_busy)
        if agreed.has_ended and not policy.is_stopped:
            if self._reports.is_pending:  # of an earlier save, or of that in flight
                self._reports.send()
            elif unseen:
                unseen._result()
        due = policy.settle(step, agreed.due, self._has_last_call_failed)
        if policy.stop_step is not None and step > policy.stop_step:
            self._calls.warn_once(_GOES_ON.format(step=policy.stop_step))
        return due

    def wait(self) -> None:
        """Wait for all that is in flight, and raise the first failure that no call has raised."""
        self._settle()
        if self._deferred:
            raise self._deferred.pop(0)

    def make_way_for_restore(self) -> None:
        self._settle()
        self.workspace.step_guard.wait()
        self.workspace.state.watch_gradients()

    def _settle(self) -> None:
        if self._tier:
            self._tier.settle()
        if self._in_flight:
            self._in_flight._settle()

    def _wait_for_turn(self) -> None:
        """No earlier failure cancels the save at a stop. It is raised by `wait` or `close`."""
        try:
            self._settle()
        except CheckpointError as failure:
            if not self._policy.is_stopped:
                raise
            self._deferred.append(failure)
        if self._tier:
            self._tier.make_way(self.workspace.buffers)

    def _has_last_call_failed(self) -> bool:
        if self._in_flight:
            self._in_flight._future.join()
        return bool(self._in_flight and self._in_flight._future.has_failed())

    def _find_omissible(self, call: str) -> Mapping[str, Shares]:
        if not (frozen := self.workspace.frozen):
            return {}
        runner.run(self._session, plans.frozen_plan(call, frozen, self.workspace.state.is_lazy))
        return frozen.shares

    def _check_best_metric(self, metrics: Mapping[str, Metric]) -> None:
        """Point out what looks like a typo. Any other metric may come later, by `annotate`."""
        if metrics and (wanted := self._unseen_metric):
            self._unseen_metric = None
            if wanted not in metrics and get_close_matches(wanted, metrics, cutoff=0.7):
                note = f"keep_best ranks by {wanted!r}, but this save has {format_names(metrics)}"
                self._calls.warn(note)

    def _capture(
        self,
        purpose: str,
        called_at: float,
        step: int,
        metrics: Any,
        tier: SnapshotTier[Any] | None,
        overlap: bool | None = None,
    ) -> tuple[CaptureRequest, dict[str, Metric]]:
        capture = CaptureRequest(
            self.workspace,
            purpose,
            called_at,
            step,
            overlap=self.workspace.options.overlaps(overlap),
            is_for_memory=bool(tier and tier.shares_memory),
            is_signalled=self._policy.sigterm.is_received,
            notice=self._policy.notice(),
        )
        try:
            self.workspace.state.refresh()
            return capture, parse_metrics(metrics)
        except CheckpointError as error:  # it may be this rank's alone, so the others must hear
            return replace(capture, refusal=error), {}

    def _request(
        self, step: int, sequence: int, metrics: dict[str, Metric], called_at: float
    ) -> SaveRequest:
        lineage, uptime = self._writer.next_lineage(), self._policy.uptime()
        return SaveRequest(step, sequence, lineage, metrics, called_at, uptime)

    def _start(
        self, plan: plans.SavePlan, called_at: float, in_tier: SnapshotRequest | None = None
    ) -> tuple[Handle, GlobalPlan | None]:
        """Start a save or an export. Its global plan is None if it has failed before that."""
        upload, snapshot_call = in_tier.upload if in_tier else None, None
        try:
            handle, results = self._run_in_background(plan.steps, upload)
            outcome = handle._future.outcome
            self._policy.schedule.measure("save", time.monotonic() - called_at, outcome)
            if snapshot := results.get(plan.snapshot):
                snapshot.lease_until(released := upload.buffer_released if upload else outcome)
                if self._tier:
                    self._tier.lend_buffer(released)
            if in_tier:
                with suppress(CheckpointError):  # the save has failed on this rank, and will say so
                    source = plans.OfSave(snapshot, results.get(plan.streamed))
                    handle._snapshot_call = snapshot_call = self._put_in_tier(in_tier, source)[0]
        finally:
            if upload:
                upload.depend_on(snapshot_call.outcome if snapshot_call else None)
        return handle, results.get(plan.agreed)

    def _run_in_background(
        self, plan: Plan[Outcome], upload: Upload | None
    ) -> tuple[Handle, Results]:
        def track(future: CallFuture[Outcome]) -> None:
            self._in_flight = Handle(future, self._calls)
            if upload:
                upload.follow(future.outcome)

        future, results = runner.start(self._session, plan, track)
        if self._session.rank.index == 0:
            future.outcome.add_done_callback(log_failure)
        return cast(Handle, self._in_flight), results

    def _put_in_tier(
        self, request: SnapshotRequest, source: CaptureRequest | plans.OfSave
    ) -> tuple[CallFuture[Outcome], GlobalPlan | None]:
        tier, call = self._tier, f"snapshot(step={request.save.step})"
        assert tier
        plan = plans.snapshot_plan(call, self._session.rank, source, request)
        future, results = runner.start(self._session, plan.steps, partial(tier.track, request))
        tier.taken = results.get(plan.snapshot)
        if self._session.rank.index == 0 and not tier.has_failed:  # not at every step
            future.outcome.add_done_callback(log_failure)
        return future, results.get(plan.agreed)

    def _format_destination(self, request: ExportRequest) -> str:
        return self._session.rank.disks.format_path(request.staging.destination)
