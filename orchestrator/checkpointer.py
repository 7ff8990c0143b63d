"""`Checkpointer`: what a training loop talks to."""

import atexit
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

from orchestrator.control.messages import DEFAULT_TIMEOUT
from orchestrator.control.world import RankInfo
from orchestrator.errors import CheckpointError, describe
from orchestrator.export.layout import DEFAULT_SHARD_SIZE
from orchestrator.launchers import find_context
from orchestrator.options import Options
from orchestrator.restore.choosing import RestoreRequest
from orchestrator.restore.plan import Restorer
from orchestrator.restore.targets import Restored
from orchestrator.run.calls import Calls, fail_at_exit, public
from orchestrator.run.hooks import Commit, CommitHook
from orchestrator.run.opening import Introduction, StorageOptions, open_run
from orchestrator.run.policy import Policy
from orchestrator.run.schedule import Due, Interval, Schedule
from orchestrator.run.writer import RunWriter
from orchestrator.save.local import LocalSnapshots
from orchestrator.save.memory import MemorySnapshots
from orchestrator.save.saver import NO_TIER, Handle, Saver
from orchestrator.save.tier import SnapshotTier
from orchestrator.save.workspace import StagingOptions, Workspace, open_workspace
from orchestrator.storage import Address
from orchestrator.tiers.local.folder import NodeFolder
from orchestrator.tiers.retention import Retention
from orchestrator.util.units import parse_count, parse_timeout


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
        snapshot_every: How often `maybe_save` takes a snapshot, given like `save_every`.
        snapshot_path: A folder on each node's own disk, or in /dev/shm. Snapshots go there, under
            any launcher, and saves are uploaded from there. Without it, they go to memory on Ray.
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

    _calls: Calls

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
        snapshot_path: Address | None = None,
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
        options = Options(
            parse_timeout("timeout", timeout),
            StorageOptions.parse(path, shared_storage, replicate, reuse, snapshot_path),
            StagingOptions.parse(save_frozen, overlap, memory_budget),
            Retention.parse(keep_last, keep_total, keep_best, keep_every),
            Interval.parse("save_every", save_every),
            Interval.parse("snapshot_every", snapshot_every),
            on_commit,
        )
        self.restored: Restored | None = None
        self._open(options, model, optimizer, state, tokenizer)

    @public()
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
        return self._saver_for("save").save(_parse_step(step), metrics, export, overlap)

    @public()
    def maybe_save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Handle | None:
        """Save or take a snapshot if one is due, or save if a stop was asked. Call it at each step.

        Leave the loop once `stopped` is set. A snapshot is skipped while the last is in flight.
        """
        saver, step = self._saver_for("maybe_save"), _parse_step(step)
        if not (due := saver.due(step)):
            return None
        return saver.save(step, metrics) if due == "save" else saver.snapshot(step, metrics)

    @public()
    def due(self, step: int) -> Due | None:
        """What `maybe_save` would do, alike on all ranks. You must then make that call yourself."""
        return self._saver_for("maybe_save").due(_parse_step(step))

    @public()
    def snapshot(self, step: int, metrics: Mapping[str, Any] | None = None) -> Handle:
        """Copy the state to a place that outlives the ranks, for `restore` after a restart.

        That is `snapshot_path`, or else the nodes' memory. It waits for the previous snapshot, but
        not for the run's storage.
        """
        return self._saver_for("snapshot").snapshot(_parse_step(step), metrics)

    @public()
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
        return self._saver_for("export").export(dst, model, dtype, merge, max_shard_size)

    @public()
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
        request = RestoreRequest.parse(source, step, weights_only, strict, resume, skip)
        saver = self._open_saver()
        saver.make_way_for_restore()
        sources = [each for tier in self._tiers if (each := tier.source)]
        result = self._restorer.restore(saver.workspace.state, sources, request)
        self.restored = result.restored
        saver.pin_ahead()
        for tier in self._tiers:
            tier.go_on_from(result.for_tiers)
        committed = result.done if saver.resume_upload(result.for_tiers) else result.committed
        self._policy.schedule.resume(result.done, committed, result.uptime)
        self._calls.warn(*result.notes)
        return result.done

    @public()
    def should_stop(self) -> bool:
        """Whether the job has been asked to end: by SIGTERM, `ray job stop` or a draining node.

        Every rank must call it, and all get the same answer. It does not wait for a save.
        """
        self._open_saver().workspace.state.watch_gradients()
        return self._policy.sync("should_stop()").should_stop

    @property
    def stopped(self) -> bool:
        """Whether `should_stop` or `maybe_save` has found that the job is asked to end."""
        return self._policy.is_stopped

    @public(takes_turns=False)
    def wait(self) -> None:
        """Wait for all that is in flight. Raises its failure, if nothing has."""
        self._open_saver().wait()
        self._hook.wait(self._session.timeout)

    def close(self) -> None:
        """Wait for everything in flight, and free the snapshot. Leaving `with` does this."""
        if self._needs_closing:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._needs_closing:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._close()
            return
        try:
            self._close(error)
        except CheckpointError as failure:
            error.add_note(f"Also, {failure}")
            if isinstance(error, SystemExit):  # Python prints no notes for it
                print(f"error: {failure}", file=sys.stderr)

    def _open(
        self, options: Options, model: Any, optimizer: Any, state: Any, tokenizer: Any
    ) -> None:
        """Meet the other ranks, and put the parts together."""
        storage, timeout = options.storage, options.timeout
        schedule = Schedule(options.save_every, options.snapshot_every)
        has_disks = bool(storage.snapshot_root)
        self._context = context = find_context(timeout, has_disks or not storage.is_shared)

        def prepare(rank: RankInfo) -> tuple[Workspace, Introduction]:
            if schedule.has_snapshots and not (has_disks or context.agents):
                raise CheckpointError(f"snapshot_every needs a place for snapshots. {NO_TIER}")
            alike = (*schedule.steps, has_disks)
            return open_workspace(model, optimizer, state, tokenizer, options.staging, alike, rank)

        session, workspace, opened = open_run(context, storage, timeout, prepare)
        self._session, self._calls = session, Calls(is_first_rank=context.rank == 0)
        self._hook = CommitHook(options.on_commit if context.rank == 0 else None)
        self._policy = Policy(session, context, schedule, self._hook, workspace.state.accumulation)
        writer = RunWriter.of(session.rank, storage, opened, options.retention, self._hook)
        settings = opened.settings(storage, options.retention, bool(options.on_commit))
        # A restore looks in all of these, and snapshots go to the first.
        self._tiers: list[SnapshotTier[Any]] = []
        common = session, writer, self._calls
        if opened.local:
            folder = NodeFolder(context.rank, opened.local, context.mount_nodes, context.writers)
            self._tiers.append(LocalSnapshots(*common, folder, settings))
        if context.agents:
            self._tiers.append(MemorySnapshots(*common, context.agents, settings, opened.is_new))
        self._restorer = Restorer(session, writer)
        saver = Saver(
            session, workspace, writer, next(iter(self._tiers), None), self._policy, self._calls
        )
        self._saver: Saver | None = saver  # until it is closed
        # A job that ends without `close` must still get its last save.
        context.on_exit.append(self.close)
        atexit.register(self._close_at_exit)
        saver.open()

    def _open_saver(self) -> Saver:
        if not self._saver:
            raise CheckpointError("this Checkpointer is closed; open a new one")
        return self._saver

    def _saver_for(self, call: str) -> Saver:
        saver = self._open_saver()
        self._restorer.check_has_not_failed(call)
        saver.workspace.state.watch_gradients()
        return saver

    @property
    def _needs_closing(self) -> bool:
        return bool(self._saver) and not self._calls.is_forked  # a child inherits the exit handler

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except CheckpointError as error:
            fail_at_exit()
            print(f"error: {error}", file=sys.stderr)

    @public(stacklevel=3)
    def _close(self, error: BaseException | None = None) -> None:
        if not (saver := self._saver):
            return
        reason = f"raised {describe(error)}" if error else "has closed its Checkpointer"
        # These run from last to first, each whatever becomes of the others.
        with ExitStack() as steps:
            steps.callback(self._policy.close)
            steps.callback(self._hook.wait, self._session.timeout)  # no other rank waits for it
            steps.callback(self._context.release, reason)  # under Ray Train, it raises after a stop
            for tier in self._tiers:
                steps.callback(tier.close, has_ended_well=not error)
            steps.callback(saver.workspace.close)
            steps.callback(self._session.leave, reason)
            steps.callback(self._mark_closed)
            saver.wait()

    def _mark_closed(self) -> None:
        self._saver = None
        self._context.on_exit.remove(self.close)
        atexit.unregister(self._close_at_exit)


def _parse_step(step: Any) -> int:
    return parse_count("step", step, least=0)
