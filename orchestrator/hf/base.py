"""What the mixin's hooks for loading and for saving have in common."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist
from transformers import Trainer, TrainerCallback

from orchestrator import Checkpointer, CheckpointError, list_checkpoints
from orchestrator.hf.folders import Folders
from orchestrator.hf.progress import TrainerProgress
from orchestrator.hf.resuming import Resume
from orchestrator.hf.subclasses import SubclassHooks
from orchestrator.util.units import parse_timeout
from orchestrator.util.waiting import retrying_for


class InFlight(NamedTuple):
    state: Any  # the Trainer's, at the save
    handle: Any
    published: Future[None]

    def join(self) -> Future[None]:
        """Wait in a call of the Checkpointer, so that a slow save is not taken for a slow step."""
        with suppress(CheckpointError):  # `published` has it
            if self.handle:
                self.handle.wait()
        return self.published


class TrainerWithRun(Trainer):
    checkpoint_timeout: float | str = 600
    # As for `Checkpointer`. `save_every` adds to the saves of `args.save_strategy`.
    save_every: Any = None
    snapshot_every: Any = None
    snapshot_path: Any = None
    step_timeout: Any = None
    save_frozen = True
    report_commits = True  # to Ray Train or Tune
    resume_skip: Sequence[str] = ()  # as `skip` of `restore`
    exact_data = True  # False accepts a resume that repeats or leaves out samples of its epoch
    stopped = False  # whether `train` has returned early, because it was asked to stop

    state: Any
    control: Any
    lr_scheduler: Any
    _checkpoints: Checkpointer | None = None
    _in_flight: InFlight | None = None
    # Each `train` sets these.
    _own: SubclassHooks
    _resume: Resume
    _worker: ThreadPoolExecutor
    _run: str
    _folders: Folders
    _progress: TrainerProgress
    _first_step: int
    _last_step: int
    _saved_steps: list[int]

    def is_world_process_zero(self) -> bool:
        return self._rank == 0

    @property
    def _rank(self) -> int:
        """This process's rank in its group. Under XLA's SPMD, Accelerate calls every host 0."""
        return dist.get_rank() if dist.is_initialized() else int(self.args.process_index)

    @property
    def _may_write(self) -> bool:
        """Whether this rank may be the first on its disk. On XLA, an unknown local index is -1."""
        return self._rank == 0 if self._is_shared else self.args.local_process_index <= 0

    @property
    def _is_shared(self) -> bool:
        return not self.args.save_on_each_node

    @property
    def _tends_folders(self) -> bool:
        """Whether this rank makes and deletes `checkpoint-N`. One rank does so on each disk."""
        may = self._may_write and not self._folders.is_remote
        return may and (self._is_shared or self._folders.is_first(self._rank))

    @property
    def _takes_snapshots(self) -> bool:
        return self.snapshot_every is not None or self.snapshot_path is not None

    @property
    def _uses_folders(self) -> bool:
        """Whether a subclass or a callback may keep files of its own in `checkpoint-N`."""
        callbacks = self.callback_handler.callbacks
        return bool(self._own.names) or any(map(_must_hear_at_once, callbacks))

    def _commits(self) -> list[Any]:
        with retrying_for(parse_timeout("checkpoint_timeout", self.checkpoint_timeout)):
            return list_checkpoints(self._run, shared_storage=self._is_shared)

    def _open(self, path: str, **options: Any) -> Checkpointer:
        return Checkpointer(
            path,
            self.model_wrapped,
            tokenizer=self.processing_class or getattr(self.data_collator, "tokenizer", None),
            timeout=self.checkpoint_timeout,
            shared_storage=self._is_shared,
            **options,
        )

    def _find_best(self) -> bool:
        """Point the state at the best checkpoint. Return False if a failure has left none."""
        state = self.state
        if step := state.best_global_step:
            found = [commit for commit in self._commits() if commit.step == step]
            found.sort(key=lambda c: (state.best_metric in c.metrics.values(), c.is_current))
            if found:
                path = found[-1].path
                state.best_model_checkpoint = self._folders.holding(path) or path
            elif step in self._folders.by_step():
                state.best_model_checkpoint = self._folders.path_of(step)
        return not step or bool(state.best_model_checkpoint)

    def _barrier(self) -> None:
        assert self._checkpoints
        self._checkpoints.should_stop()  # unlike torch's, it has our time-out

    def _close(self, error: BaseException | None = None) -> None:
        """Close the run. Even after an `error`, the save in flight gets its folder."""
        checkpoints, self._checkpoints = self._checkpoints, None
        in_flight, self._in_flight = self._in_flight, None
        if checkpoints:
            failure = in_flight.join().exception() if in_flight else None
            if error and failure and failure is not error:
                error.add_note(f"Also, {failure}")
            checkpoints.__exit__(type(error) if error else None, error, None)
            if self._may_write:
                self._folders.tidy(self._rank)


def _must_hear_at_once(callback: Any) -> bool:
    """Whether the callback's `on_save` may look at the model, or steer training.

    The reporters that come with transformers read only the folder, so they can be told later.
    """
    method = getattr(callback.on_save, "__func__", callback.on_save)
    is_reporter = getattr(method, "__module__", "").startswith("transformers.integrations.")
    return method is not TrainerCallback.on_save and not is_reporter
