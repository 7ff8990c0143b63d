"""`Checkpointer`: what a training loop talks to."""

import atexit
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, Self, cast

from orchestrator.arguments import (
    check_metrics,
    check_on_commit,
    check_overlap,
    check_skip,
    check_step,
    check_timeout,
)
from orchestrator.control import runner
from orchestrator.control.callers import Callers, check_signal_handler, guarded
from orchestrator.control.context import RankContext
from orchestrator.control.plan import Plan
from orchestrator.control.session import Session
from orchestrator.control.world import World
from orchestrator.errors import (
    CheckpointError,
    CheckpointWarning,
    describe,
    format_names,
    printable,
)
from orchestrator.export.layout import DEFAULT_SHARD_SIZE
from orchestrator.export.steps import ExportRequest
from orchestrator.formats.ours.manifest import Metric
from orchestrator.formats.ours.run import Run
from orchestrator.handle import Handle
from orchestrator.launchers import DEFAULT_TIMEOUT, find_context
from orchestrator.libraries.owners import has_adapters
from orchestrator.memory.finding import RunNote
from orchestrator.restore.choosing import Memory, RestoreRequest
from orchestrator.restore.match import Restored
from orchestrator.restore.plan import Restorer
from orchestrator.run.experts import Samples
from orchestrator.run.hooks import Commit, CommitHook
from orchestrator.run.opening import Introduction, open_run
from orchestrator.run.policy import Policy
from orchestrator.run.retention import Retention
from orchestrator.run.schedule import Due, Schedule
from orchestrator.run.writer import RunWriter, SaveRequest
from orchestrator.save.assignment import EXPORT, SAVE, SNAPSHOT
from orchestrator.save.capture import Scope
from orchestrator.save.export_call import export_request, format_options
from orchestrator.save.frozen import frozen_plan
from orchestrator.save.plan import KeepPlan, export_plan, keep_plan, save_plan, snapshot_plan
from orchestrator.save.reports import Outcome
from orchestrator.save.turnover import KeptSnapshots
from orchestrator.save.workspace import Workspace
from orchestrator.state.experts import sample_experts
from orchestrator.state.training_state import TrainingState, devices_of
from orchestrator.storage import Address, locate, locate_for_writing, path_on_other_nodes
from orchestrator.tensors.shares import Shares
from orchestrator.util.exiting import fail_at_exit
from orchestrator.util.units import parse_size

log = logging.getLogger("orchestrator")

_NO_KEEPERS = (
    "snapshot() does nothing here, since no keeper outlives this process. Start the job with "
    "`orchestrator run` or orchestrator.launch()."
)
_RESTORE_FAILED = (
    "{call}() is refused, since restore() has failed, and the model may be partly overwritten. "
    "Restore again. To start over, build the model and a Checkpointer anew."
)
_GOES_ON = (
    "step {step} was saved because the job is asked to stop, but training goes on. Leave the loop "
    "once `checkpoints.stopped` is set."
)


class Checkpointer:
    """Saves, restores and exports one run. Every rank makes the same calls in the same order.

    Args:
        path: The run's folder.
        model: A module as it is trained (DDP, FSDP, a DeepSpeed engine, PEFT), a list of the parts
            of one model, or a dict of several models.
        optimizer: An optimizer, a list or a dict of them. A DeepSpeed engine brings its own.
        state: Further things by name: dicts, generators, and objects with `state_dict`.
        tokenizer: Goes into every checkpoint and export, as it is at that call.
        save_every: For `maybe_save`: a number of steps, a time such as `"10min"`, or `"auto"`.
        snapshot_every: Likewise.
        on_commit: Called with each commit, on rank 0 and in the background.
        save_frozen: False leaves the frozen weights out, and records their digests.
        keep_last: Keep this many of the newest checkpoints.
        keep_best: Keep the best by a metric: `"loss:min"`, or `("accuracy", "max", 3)`.
        keep_every: Keep the first save at or past each multiple. With no `keep_*`, all are kept.
        keep_total: Like `keep_last`, but the checkpoints of `keep_best` count towards it.
        timeout: The time without progress after which any wait fails: seconds, or like `"10min"`.
        shared_storage: False if each node has a disk of its own at `path`.
        replicate: With such disks, keep a copy of each file on a second node.
        reuse: Link a file that is unchanged since the last save, in place of writing it again.
        overlap: Return from `save` at once, and copy until the optimizer's next step.
        memory_budget: The most that a rank's snapshot may take, such as `"8GiB"`. What does not
            fit is written before `save` returns.
    """

    _callers: Callers
    _context: RankContext
    _is_open: bool
    _kept: KeptSnapshots | None
    _overlap: bool
    _policy: Policy
    _session: Session
    _workspace: Workspace
    _writer: RunWriter

    def __init__(
        self,
        path: Address,
        model: Any,
        optimizer: Any = None,
        *,
        state: Mapping[str, Any] | None = None,
        tokenizer: Any = None,
        save_every: int | str | timedelta | None = None,
        snapshot_every: int | str | timedelta | None = None,
        on_commit: Callable[[Commit], object] | None = None,
        save_frozen: bool = True,
        keep_last: int | None = None,
        keep_best: str | tuple[str, str] | tuple[str, str, int] | None = None,
        keep_every: int | None = None,
        keep_total: int | None = None,
        timeout: float | str | timedelta = DEFAULT_TIMEOUT,
        shared_storage: bool = True,
        replicate: bool = False,
        reuse: bool = True,
        overlap: bool = False,
        memory_budget: int | str | None = None,
    ) -> None:
        timeout = check_timeout(timeout)
        check_on_commit(on_commit)
        schedule = Schedule(save_every, snapshot_every)
        if replicate and shared_storage:
            raise CheckpointError("replicate=True is for node-local disks: shared_storage=False")
        retention = Retention.parse(keep_last, keep_total, keep_best, keep_every)
        budget = None if memory_budget is None else parse_size(memory_budget)
        self._overlap = check_overlap(overlap, budget is not None)
        run, elsewhere = locate_for_writing(path), path_on_other_nodes(path)
        self._context = context = find_context(timeout)
        nodes = context.nodes
        world = World(nodes) if shared_storage else World.with_a_disk_per_node(nodes)

        def prepare() -> tuple[Workspace, Introduction]:
            given = TrainingState(model, optimizer, {} if state is None else state)
            models = given.inspect().values()
            samples = Samples(*sample_experts(models, context.rank))
            own = Introduction(samples, devices_of(models), schedule.steps, (*given.engines,))
            to_write = tokenizer if context.rank in world.disks else None
            return Workspace(given, to_write, budget, world.size, bool(save_frozen)), own

        session, self._workspace, opened = open_run(
            context, world, run, elsewhere, timeout, prepare
        )

        def pooled() -> Run:
            return Run(session.rank.disks.pool(run, opened.folders, elsewhere))

        self._session = session
        for each in self._workspace.state.torch_optimizers if self._overlap else ():
            self._workspace.step_guard.watch(each)  # before the first steps make CUDA graphs
        disks = len(session.rank.world.disks)
        if replicate and disks == 1 and context.rank == 0:
            note = "replicate=True makes no copies, since all ranks write to the same disk"
            warnings.warn(note, CheckpointWarning, stacklevel=2)
        mirrors = bool(replicate) and disks > 1
        self._writer = RunWriter(
            Run(run), pooled, retention, reuse, opened.job, opened.token, mirrors, opened.folders
        )
        self._writer.hook = CommitHook(on_commit if context.rank == 0 else None)
        is_shared = shared_storage or not run.is_node_local
        about_run = RunNote(
            opened.elsewhere, opened.folders, is_shared, retention, opened.job, bool(on_commit)
        )
        service = context.keepers
        self._kept = KeptSnapshots(service, session, about_run, opened.is_new) if service else None
        self._workspace.state.watch_gradients()
        self._restorer = Restorer(session, self._writer)
        self._put_off: list[CheckpointError] = []  # failures that have let a stop's save go first
        self._warned: set[str] = set()
        self._policy = Policy(
            session, context, schedule, self._writer.hook, self._workspace.state.accumulation
        )
        self._unseen_metric: str | None = retention.best.metric if retention.best else None
        self._in_flight: Handle | None = None
        self._callers = Callers()
        self.restored: Restored | None = None
        self._is_open = True
        # A job that ends without `close` must still get its last save.
        context.on_exit.append(self.close)
        atexit.register(self._close_at_exit)
        self._find_omissible("Checkpointer(save_frozen=False)")
        self._writer.hook.catch_up(self._writer.run)

    @guarded(takes_turns=True)
    def save(
        self,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        *,
        export: Address | None = None,
        overlap: bool | None = None,
    ) -> Handle:
        """Copy the state, and write it in the background. Waits for the previous save first.

        The main rank's `metrics` are recorded. With `export`, the model is exported there too.
        `overlap` overrides the Checkpointer's setting.
        """
        called_at = self._begin_saving("save")
        self._wait_for_turn()
        step, kept = check_step(step), self._kept
        overlap = self._overlap if overlap is None else overlap
        scope, metrics = self._scope(SAVE, called_at, step, metrics, overlap)
        scope.is_kept = bool(kept and kept.is_in_use)
        self._check_best_metric(metrics)
        call, exporting = f"save(step={step})", None
        if export is not None:
            exporting = export_request(self._workspace, self._writer.next_token(), export)
            call = f"save(step={step}, export={self._format_destination(exporting)})"
        # An export is made from the checkpoint, and only an adapter's can do without the base.
        if not exporting or has_adapters(self._workspace.state.engines[exporting.model].module):
            scope.omissible = self._find_omissible(call)
        request = self._request(step, self._writer.next_sequence(), metrics, called_at)
        rank = self._session.rank
        handle = self._start(save_plan(call, rank, scope, self._writer, request, exporting), scope)
        if kept and scope.is_kept:
            with suppress(CheckpointError):  # the save has failed on this rank, and will say so
                self._keep(kept, keep_plan, scope, request)
        self._policy.schedule.mark("save", step)
        if scope.cut:
            self._wait()
            self._policy.end_attempt(scope.cut)
        if not self.stopped:
            self._writer.hook.raise_failure(scope.hook_failure)
        return handle

    def maybe_save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Handle | None:
        """Save or take a snapshot if one is due, or save if a stop was asked. Call it at each step.

        Leave the loop once `stopped` is set.
        """
        if not (due := self.due(step)):
            return None
        return self.save(step, metrics) if due == "save" else self.snapshot(step, metrics)

    @guarded(takes_turns=True)
    def due(self, step: int) -> Due | None:
        """What `maybe_save` would do, alike on all ranks. It is then taken to be done."""
        self._begin_saving("maybe_save")
        step, policy = check_step(step), self._policy
        unseen = (
            self._in_flight if self._in_flight and self._in_flight._future.is_unseen() else None
        )
        has_failed = bool(unseen and unseen._future.has_failed())
        agreed = policy.check(f"maybe_save(step={step})", step, has_failed)
        if unseen and agreed.has_failed and not self.stopped:
            unseen._result(stacklevel=5)
        due = policy.settle(step, agreed.due, self._has_last_call_failed)
        if policy.stop_step is not None and step > policy.stop_step:
            self._warn_once(_GOES_ON.format(step=policy.stop_step), stacklevel=5)
        if due == "snapshot" and not self._kept:
            self._warn_once(_NO_KEEPERS, stacklevel=5)
            return None
        return due

    @guarded(takes_turns=True)
    def snapshot(self, step: int, metrics: Mapping[str, Any] | None = None) -> Handle:
        """Copy the state to memory that outlives the ranks, for `restore` after a restart.

        It touches no storage, and waits for the previous snapshot but not for a save.
        """
        called_at = self._begin_saving("snapshot")
        step = check_step(step)
        if not (kept := self._kept):
            self._warn_once(_NO_KEEPERS, stacklevel=4)
            error = CheckpointError(f"step {step} is not held: {_NO_KEEPERS}")
            return Handle(runner.CallFuture.failed(self._session, error), self._callers)
        self._settle_snapshot(stacklevel=4)
        scope, metrics = self._scope(SNAPSHOT, called_at, step, metrics, self._overlap)
        scope.is_kept, scope.measure_room = True, partial(kept.measure_room, self._workspace)
        scope.omissible = self._find_omissible(f"snapshot(step={step})")
        request = self._request(step, self._writer.sequence, metrics, called_at)
        future = self._keep(kept, snapshot_plan, scope, request)
        kept.is_in_use = True
        self._policy.schedule.mark("snapshot", step)
        self._policy.schedule.measure("snapshot", time.monotonic() - called_at, future.outcome)
        self._writer.hook.raise_failure(scope.hook_failure)
        if scope.cut:
            self._settle_snapshot(stacklevel=4)
            if not kept.has_failed:
                self._wait()
                self._policy.end_attempt(scope.cut)
        return Handle(future, self._callers)

    @guarded(takes_turns=True)
    def export(
        self,
        dst: Address,
        *,
        model: str | None = None,
        dtype: Any = None,
        merge: bool = False,
        max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    ) -> Handle:
        """Write the live weights as a Hugging Face folder, or as an adapter for a PEFT model.

        `model` names one of several, `dtype` casts floats, and `merge` folds LoRA into the base.
        """
        called_at = self._begin_saving("export")
        self._wait_for_turn()
        token = self._writer.next_token()
        request = export_request(self._workspace, token, dst, model, dtype, merge, max_shard_size)
        options = format_options(request.options, model, max_shard_size)
        call = f"export({self._format_destination(request)}{options})"
        scope = Scope(self._workspace, EXPORT, called_at, only=request.model)
        scope.merged = request.model if merge else None
        return self._start(export_plan(call, self._session.rank, scope, request), scope)

    @guarded(takes_turns=True)
    def restore(
        self,
        source: Address | None = None,
        *,
        step: int | None = None,
        weights_only: bool = False,
        strict: bool = True,
        resume: bool = False,
        skip: str | Iterable[str] = (),
    ) -> int:
        """Load the newest whole snapshot or checkpoint and return its step, or 0 on a new run.

        `source` is one of this run's checkpoints, or else a warm start. That is used only while
        this run is empty, and the other arguments then apply to it. From weights alone, it gives 0.
        With `resume`, another tool's optimizer, scheduler and step are taken over too.
        `skip` names entries of `state`, or keys of the parameter groups, to leave as they are.
        """
        if resume and weights_only:
            raise CheckpointError("resume=True takes more than weights_only=True; pass one of them")
        request = RestoreRequest(
            None if source is None else locate(source),
            None if step is None else check_step(step),
            bool(weights_only),
            bool(strict),
            bool(resume),
            check_skip(skip),
        )
        self._begin("restore")
        self._wait()
        self._workspace.step_guard.wait()
        self._workspace.state.watch_gradients()
        session, kept = self._session, self._kept
        memory = Memory(kept.keepers, kept.note) if kept and kept.keepers else None
        loaded = self._restorer.restore(self._workspace.state, memory, request)
        self.restored = loaded.restored
        self._policy.schedule.resume(loaded.done, loaded.committed, loaded.uptime)
        if kept and loaded.snapshot:
            kept.go_on_from(loaded.snapshot.id)
        for note in loaded.notes if session.rank.index == 0 else ():
            warnings.warn(note, CheckpointWarning, stacklevel=3)
        return loaded.done

    @guarded(takes_turns=True)
    def should_stop(self) -> bool:
        """Whether the job has been asked to end: by SIGTERM, `ray job stop` or a draining node.

        Every rank must call it, and all get the same answer. It does not wait for a save.
        """
        self._check_open()
        self._workspace.state.watch_gradients()
        return self._policy.vote("should_stop()").should_stop

    @property
    def stopped(self) -> bool:
        """Whether `should_stop` or `maybe_save` has found that the job is asked to end."""
        return self._policy.is_stopped

    @guarded(takes_turns=False)
    def wait(self) -> None:
        """Wait for all that is in flight. Raises its failure, if nothing has."""
        self._wait()
        self._raise_put_off()
        self._writer.hook.wait(self._session.timeout)

    def close(self) -> None:
        """Wait for everything in flight, and free the snapshot. Leaving `with` does this."""
        self._close("has closed its Checkpointer")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
            return
        try:
            self._close(f"raised {describe(error)}")
        except CheckpointError as failure:
            error.add_note(f"Also, {failure}")
            if isinstance(error, SystemExit):  # Python prints no notes for it
                print(f"error: {failure}", file=sys.stderr)

    def _check_open(self) -> None:
        if not self._is_open:
            raise CheckpointError("this Checkpointer is closed; open a new one")

    def _begin(self, call: str) -> float:
        """The time, once it is clear that `call` may be made now."""
        called_at = time.monotonic()
        self._check_open()
        optimizers = self._workspace.state.torch_optimizers
        check_signal_handler(call, self._session.rank.world.size, optimizers)
        return called_at

    def _begin_saving(self, call: str) -> float:
        called_at = self._begin(call)
        if self._restorer.has_failed:
            raise CheckpointError(_RESTORE_FAILED.format(call=call))
        self._workspace.state.watch_gradients()
        return called_at

    def _find_omissible(self, call: str) -> Mapping[str, Shares]:
        if not (frozen := self._workspace.frozen):
            return {}
        runner.run(self._session, frozen_plan(call, frozen, self._workspace.state.is_lazy))
        return frozen.shares

    def _wait(self, stacklevel: int = 5) -> None:
        self._check_open()
        self._settle_snapshot(stacklevel)
        if self._in_flight and not self._in_flight._future.raised_on:
            self._in_flight._result(stacklevel)

    def _wait_for_turn(self) -> None:
        """No earlier failure cancels the save at a stop. It is raised by `wait` or `close`."""
        try:
            self._wait(stacklevel=6)
        except CheckpointError as failure:
            if not self.stopped:
                raise
            self._put_off.append(failure)

    def _raise_put_off(self) -> None:
        if self._put_off:
            raise self._put_off.pop(0)

    def _has_last_call_failed(self) -> bool:
        if self._in_flight:
            self._in_flight._future.join()
        return bool(self._in_flight and self._in_flight._future.has_failed())

    def _settle_snapshot(self, stacklevel: int) -> None:
        """Memory is a cache, so its failures only warn."""
        notes = self._kept.settle() if self._kept else []
        for note in notes if self._session.rank.index == 0 else ():
            warnings.warn(note, CheckpointWarning, stacklevel=stacklevel)

    def _check_best_metric(self, metrics: Mapping[str, Any]) -> None:
        """A typo in `keep_best` would cost the best checkpoint, so look at the first metrics."""
        if metrics and (wanted := self._unseen_metric):
            self._unseen_metric = None
            if wanted not in metrics and self._session.rank.index == 0:
                note = f"keep_best goes by {wanted!r}, but this save has {format_names(metrics)}"
                warnings.warn(note, CheckpointWarning, stacklevel=4)

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except CheckpointError as error:
            fail_at_exit()
            print(f"error: {error}", file=sys.stderr)

    def _close(self, reason: str) -> None:
        if self._is_open and not self._callers.is_forked:  # a child inherits the exit handler
            self._close_in_turn(reason)

    @guarded(takes_turns=True)
    def _close_in_turn(self, reason: str) -> None:
        if not self._is_open:
            return
        # Last to first, and each whatever becomes of the others. The other ranks need not wait
        # for `on_commit`.
        with ExitStack() as steps:
            steps.callback(self._policy.close)
            steps.callback(self._writer.hook.wait, self._session.timeout)
            steps.callback(self._leave, reason)
            self._wait()
            self._raise_put_off()

    def _leave(self, reason: str) -> None:
        self._is_open = False
        self._context.on_exit.remove(self.close)
        atexit.unregister(self._close_at_exit)
        self._session.leave(reason)
        self._workspace.step_guard.remove()
        self._workspace.state.accumulation.close()
        del self._workspace
        if self._kept:
            self._kept.close()
        self._context.release(reason)  # last, since it raises under Ray Train after a stop

    def _scope(
        self, purpose: str, called_at: float, step: int, metrics: Any, overlap: bool
    ) -> tuple[Scope, dict[str, Metric]]:
        overlap = check_overlap(overlap, self._workspace.buffers.budget is not None)
        scope = Scope(self._workspace, purpose, called_at, step, overlap=overlap)
        scope.is_signalled = self._policy.sigterm.is_received
        scope.hook_failure = self._writer.hook.failure()
        try:
            return scope, check_metrics(metrics)
        except CheckpointError as error:  # they differ by rank, so the other ranks must hear of it
            scope.refusal = error
            return scope, {}

    def _request(
        self, step: int, sequence: int, metrics: dict[str, Metric], called_at: float
    ) -> SaveRequest:
        lineage, uptime = self._writer.next_lineage(), self._policy.uptime()
        return SaveRequest(step, sequence, lineage, metrics, called_at, uptime)

    def _start(self, plan: Plan[Outcome], scope: Scope) -> Handle:
        def track(future: runner.CallFuture[Outcome]) -> None:
            self._in_flight = Handle(future, self._callers)

        future = runner.start(self._session, plan, track)
        future.outcome.add_done_callback(self._log_failure)
        self._policy.schedule.measure("save", time.monotonic() - scope.called_at, future.outcome)
        if scope.snapshot:
            scope.snapshot.lease_until(future.outcome)
        return cast(Handle, self._in_flight)

    def _keep(
        self, kept: KeptSnapshots, make_plan: KeepPlan, scope: Scope, save: SaveRequest
    ) -> runner.CallFuture[Outcome]:
        request, call = kept.request(save), f"snapshot(step={save.step})"
        plan = make_plan(call, self._session.rank, scope, self._writer, request)
        future = runner.start(self._session, plan, partial(kept.track, request, scope))
        if not kept.has_failed:  # or else each step could log the same
            future.outcome.add_done_callback(self._log_failure)
        return future

    def _log_failure(self, outcome: Future[Outcome]) -> None:
        """The call that raises it may be an hour away."""
        if (error := outcome.exception()) and self._session.rank.index == 0:
            log.error("\n".join(map(printable, describe(error).splitlines())))

    def _warn_once(self, note: str, stacklevel: int) -> None:
        if note not in self._warned and self._session.rank.index == 0:
            self._warned.add(note)
            warnings.warn(note, CheckpointWarning, stacklevel=stacklevel)

    def _format_destination(self, request: ExportRequest) -> str:
        return self._session.rank.disks.format_path(request.staging.destination)
