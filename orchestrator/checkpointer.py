"""`Checkpointer`: what a training loop talks to."""

import atexit
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

from orchestrator.control.messages import DEFAULT_TIMEOUT
from orchestrator.control.world import CALLERS
from orchestrator.errors import CheckpointError, describe
from orchestrator.export.layout import DEFAULT_SHARD_SIZE
from orchestrator.launchers import find_context
from orchestrator.options import Options
from orchestrator.rank import RankCheckpointer
from orchestrator.restore.choosing import RestoreRequest
from orchestrator.restore.targets import Restored
from orchestrator.run.calls import Calls, fail_at_exit, public
from orchestrator.run.hooks import Commit
from orchestrator.run.opening import StorageOptions
from orchestrator.run.schedule import Due, Interval
from orchestrator.save.exporting import ExportArguments
from orchestrator.save.handle import Handle
from orchestrator.save.saver import Saver
from orchestrator.save.workspace import StagingOptions
from orchestrator.state.given import Given
from orchestrator.storage import Address
from orchestrator.tiers.retention import Retention
from orchestrator.util.units import parse_count, parse_timeout
from orchestrator.workers.driver import Workers


class Checkpointer:
    """Saves, restores and exports one run. Every rank makes the same calls in the same order.

    With `workers`, a Ray driver makes the calls alone.

    Args:
        path: The run's folder.
        model: A module as it is trained (DDP, FSDP, a DeepSpeed engine, PEFT), a list of the parts
            of one model, or a dict of several models.
        optimizer: An optimizer, a list or a dict of them. A DeepSpeed engine brings its own.
        state: Further things by name: dicts, generators, and objects with `state_dict`.
        workers: The handles of Ray actors that have called `attach`.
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
        step_timeout: A training step that takes longer ends the ranks, so that the job restarts.
        shared_storage: False if each node has a disk of its own at `path`.
        replicate: With such disks, keep a copy of each file on a second node.
        reuse: Link a file that is unchanged since the last save, in place of writing it again.
        overlap: Return from `save` at once, and copy until the optimizer's next step.
        memory_budget: The most that a rank's snapshot may take, such as `"8GiB"`. What does not
            fit is written before `save` returns.
        report: Under Ray Train or Tune, report each commit and its metrics to them.
    """

    def __init__(
        self,
        path: Address,
        model: Any = None,
        optimizer: Any = None,
        *,
        state: Mapping[str, Any] | None = None,
        workers: Iterable[Any] | None = None,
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
        step_timeout: float | str | timedelta | None = None,
        shared_storage: bool = True,
        replicate: bool = False,
        reuse: bool = True,
        overlap: bool = False,
        memory_budget: int | str | None = None,
        report: bool = True,
    ) -> None:
        options = Options(
            parse_timeout("timeout", timeout),
            StorageOptions.parse(path, shared_storage, replicate, reuse, snapshot_path),
            StagingOptions.parse(save_frozen, overlap, memory_budget),
            Retention.parse(keep_last, keep_total, keep_best, keep_every),
            Interval.parse("save_every", save_every),
            Interval.parse("snapshot_every", snapshot_every),
            on_commit,
            None if step_timeout is None else parse_timeout("step_timeout", step_timeout),
            bool(report),
        )
        self.restored: Restored | None = None
        self._open(options, Given(model, optimizer, state), workers, tokenizer)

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
        saver, step = self._saver_for("save"), self._note_step(step)
        exporting = None if export is None else ExportArguments.parse(saver.workspace.state, export)
        return saver.save(step, metrics, exporting, saver.workspace.options.overlaps(overlap))

    @public()
    def maybe_save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Handle | None:
        """Save or take a snapshot if one is due, or save if a stop was asked. Call it at each step.

        Leave the loop once `stopped` is set. A snapshot is skipped while the last is in flight.
        """
        if not (due := self._due(step := self._note_step(step))):
            return None
        saver = self._rank.saver
        return saver.save(step, metrics) if due == "save" else saver.snapshot(step, metrics)

    @public()
    def due(self, step: int) -> Due | None:
        """Return what `maybe_save` would do, which is the same on all ranks, for you to call."""
        return self._due(self._note_step(step))

    @public()
    def snapshot(self, step: int, metrics: Mapping[str, Any] | None = None) -> Handle:
        """Copy the state to a place that outlives the ranks, for `restore` after a restart.

        That is `snapshot_path`, or else the nodes' memory. It waits for the previous snapshot, but
        not for the run's storage.
        """
        return self._saver_for("snapshot").snapshot(self._note_step(step), metrics)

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
        state = (saver := self._saver_for("export")).workspace.state
        return saver.export(ExportArguments.parse(state, dst, model, dtype, merge, max_shard_size))

    @public()
    def publish(
        self, step: int, dst: Address, model: str | None = None, dtype: Any = None
    ) -> Handle:
        """Write the live weights to `dst` for `follow`, mostly as a patch on the last version.

        Readers get what `export` would have written. It waits for the previous version, but for no
        save. `model` names one of several, and `dtype` casts floats.
        """
        state = self._saver_for("publish").workspace.state
        arguments = ExportArguments.parse(state, dst, model, dtype, call="publish")
        return self._rank.publish(self._note_step(step), arguments)

    @public()
    def restore(
        self,
        source: Address | Mapping[str, Address] | None = None,
        *,
        step: int | None = None,
        weights_only: bool = False,
        strict: bool = True,
        resume: bool = False,
        skip: str | Iterable[str] = (),
    ) -> int:
        """Load the newest whole snapshot or checkpoint and return its step, or 0 on a new run.

        `source` may be one of this run's checkpoints, or a checkpoint or model from elsewhere to
        start from. The latter is used only while this run has no checkpoint. After that, `source`
        and the other arguments are ignored. A source that has only weights gives step 0.
        `weights_only` loads the models alone, and `strict=False` whatever matches.
        With `resume`, another tool's optimizer, scheduler and step are taken over too.
        `skip` names entries of `state`, or keys of the parameter groups, to leave as they are.
        With `workers`, `source` may be a dict with a warm start for each attached name.
        """
        rank, options = self._open_rank(), (step, weights_only, strict, resume, skip)
        result = rank.restore(RestoreRequest.parse_all(source, rank.context.workers, *options))
        if self._workers and not result.is_own:
            self._workers.check_are_untrained()
        self.restored = result.restored
        self._calls.clock.start()
        return result.done

    @public()
    def should_stop(self) -> bool:
        """Whether the job has been asked to end: by SIGTERM, `ray job stop` or a draining node.

        Every rank must call it, and all get the same answer. It does not wait for a save.
        """
        self._open_rank().workspace.state.watch_gradients()
        return self._rank.policy.sync("should_stop()").should_stop

    @property
    def stopped(self) -> bool:
        """Whether `should_stop` or `maybe_save` has found that the job is asked to end."""
        return self._rank.policy.is_stopped

    @public(takes_turns=False)
    def wait(self) -> None:
        """Wait for all background work, and raise any failure that no call has raised yet."""
        self._open_rank().wait()
        self._rank.hook.wait(self._rank.session.timeout)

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

    def _open(self, options: Options, own: Given, workers: Any, tokenizer: Any) -> None:
        if workers is not None:
            self._workers: Workers | None = Workers(workers, options, own)
            self._rank = self._workers.open(tokenizer)
        elif own.model is None and not own.optimizer and not own.state:
            raise CheckpointError("there is nothing to save; pass a model, state= or workers=")
        else:
            context, self._workers = find_context(options.timeout, options.reads_disks), None
            self._rank = RankCheckpointer(context, options, {CALLERS: own}, tokenizer)
        self._calls: Calls = self._rank.calls
        self._is_open = True
        # A job that ends without `close` must still get its last save.
        self._rank.context.on_exit.append(self.close)
        atexit.register(self._close_at_exit)
        self._rank.saver.open()

    def _note_step(self, step: Any) -> int:
        self._calls.clock.note(parsed := parse_count("step", step, least=0))
        return parsed

    def _due(self, step: int) -> Due | None:
        due = self._saver_for("maybe_save").due(step)
        if self._workers and not due:
            self._workers.note_step()
        return due

    def _open_rank(self) -> RankCheckpointer:
        if not self._is_open:
            raise CheckpointError("this Checkpointer is closed; open a new one")
        return self._rank

    def _saver_for(self, call: str) -> Saver:
        return self._open_rank().saver_for(call)

    @property
    def _needs_closing(self) -> bool:
        return self._is_open and not self._calls.is_forked  # a child inherits the exit handler

    def _close_at_exit(self) -> None:
        try:
            if self._needs_closing:
                self._close(getattr(sys, "last_value", None))  # an exception that nothing caught
        except CheckpointError as error:
            fail_at_exit()
            print(f"error: {error}", file=sys.stderr)

    @public(stacklevel=3)
    def _close(self, error: BaseException | None = None) -> None:
        if not self._is_open:
            return
        self._is_open, failure = False, describe(error) if error else None
        self._rank.context.on_exit.remove(self.close)
        atexit.unregister(self._close_at_exit)
        try:
            self._rank.close(failure)
        finally:
            if self._workers:  # the exception may be that call's own, or the one being handled
                handled = sys.exception()
                error = error or (None if isinstance(handled, SystemExit) else handled)
                self._workers.close(describe(error) if error else None)
