"""`ManagedSaves`: the Trainer's steps that it overrides."""

import copy
import json
import os
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from transformers import Trainer

from orchestrator import Checkpointer, CheckpointError, list_checkpoints
from orchestrator.hf.announcing import announce, keeping_the_run_off_the_hub, needs_its_step
from orchestrator.hf.folders import TRAINER_STATE, Folders
from orchestrator.hf.progress import Progress, metrics_of, retention_of, state_as_json
from orchestrator.hf.resuming import resolve_resume, warn_unless_whole
from orchestrator.hf.seams import check_seams


class _InFlight(NamedTuple):
    state: Any  # the Trainer's, at the save
    published: Future[None]


class ManagedSaves(Trainer):
    """Goes before the Trainer class: `class MyTrainer(ManagedSaves, Seq2SeqTrainer)`.

    `args.output_dir` becomes a run. Every rank must call `train` and `save_model`.
    """

    checkpoint_timeout: float = 600
    # As for `Checkpointer`. `save_every` adds to the saves of `args.save_strategy`.
    save_every: Any = None
    snapshot_every: Any = None
    save_frozen = True
    stopped = False  # whether `train` has returned early, because it was asked to stop
    _checkpoints: Checkpointer | None = None
    _in_flight: _InFlight | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        check_seams()
        self._resume = resolve_resume(self.args.output_dir, resume_from_checkpoint, self._is_shared)
        if self._resume.stock and not self.args.save_only_model and self.is_world_process_zero():
            warn_unless_whole(Path(self._resume.stock))
        self._saved_step: int | None = None
        self.stopped = False
        # What we restore reaches the Trainer through this folder, as its own files.
        with tempfile.TemporaryDirectory() as self._handover, ThreadPoolExecutor(1) as self._worker:
            try:
                return super().train(self._resume.stock, *arguments, **keywords)
            finally:
                self._close()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        destination = output_dir or self.args.output_dir
        if self._checkpoints:
            self._checkpoints.export(destination).wait()
        else:
            with self._open(self.args.output_dir) as checkpoints:
                checkpoints.export(destination).wait()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def push_to_hub(self, *arguments: Any, **keywords: Any) -> Any:
        with keeping_the_run_off_the_hub(self.args.output_dir):
            return super().push_to_hub(*arguments, **keywords)

    # Resuming:

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        if self._resume.is_ours:  # any value makes the loop skip the batches it has seen
            keywords["resume_from_checkpoint"] = self.args.output_dir
        return super()._inner_training_loop(*arguments, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any, *others: Any) -> Any:
        self._loader = dataloader
        self._epochs, *values = super().set_initial_training_values(args, dataloader, *others)
        # It counts the epochs to `max_steps` as if the batch had always had this size.
        is_open_ended = args.max_steps > 0 and self._resume.is_ours
        return (sys.maxsize if is_open_ended else self._epochs, *values)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, end: int, _: str | None, trial: Any
    ) -> Any:
        """Prepares the model early: which step to resume at is known only after the restore."""
        initialise, stock, epochs = super()._init_training_state, self._resume.stock, self._epochs
        position = initialise(max_steps, steps_per_epoch, epochs, stock, trial)
        self._prepared = super()._prepare_for_training(max_steps, self._loader, stock)
        self._close()
        self._progress = Progress(self)
        self._open_and_restore(self._get_output_dir(trial=trial))
        if not self._progress.restored:
            return position
        self._save_rng_state(self._handover)
        Path(self._handover, TRAINER_STATE).write_text(self._progress.restored)
        position = initialise(max_steps, steps_per_epoch, epochs, self._handover, trial)
        if not self._find_best() and json.loads(self._progress.restored)["best_model_checkpoint"]:
            self.state.best_metric = self.state.best_global_step = None
        if self.state.global_step >= max_steps:  # the Trainer would take one more step
            return end, 0
        return self._progress.place_in_data(position, self._loader, max_steps)

    def _open_and_restore(self, run: str) -> None:
        state = {"trainer": self._progress, "scheduler": self.lr_scheduler}
        state |= {"scaler": self.accelerator.scaler} if self.accelerator.scaler else {}
        options = {"optimizer": self.optimizer, "state": state}
        self._run, self._folders, resume = run, Folders(run), self._resume
        if self.args.should_save:
            self._folders.clear_debris()
        options |= {"save_every": self.save_every, "snapshot_every": self.snapshot_every}
        retention = retention_of(self.args) if self._folders.is_remote else {}
        self._checkpoints = self._open(run, save_frozen=self.save_frozen, **options, **retention)
        if resume.copy:  # by way of an empty run, since one with commits would prefer its own
            with self._open(str(self._folders.empty_run), **options) as checkpoints:
                checkpoints.restore(resume.copy)
        elif resume.is_ours:
            self._checkpoints.restore(resume.source)

    def _find_best(self) -> bool:
        """A save that a failure overtook has no folder, or not even a commit."""
        if step := self.state.best_global_step:
            found = [commit.path for commit in self._commits() if commit.step == step]
            found += [str(self._folders.of(step))] if self._folders.of(step).is_dir() else []
            if found:
                self.state.best_model_checkpoint = found[-1]
        return not step or bool(self.state.best_model_checkpoint)

    def _prepare_for_training(self, *arguments: Any) -> Any:
        prepared, self._prepared = self._prepared, None
        return prepared

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The Trainer calls this once it has skipped batches, which draws random numbers."""
        if not self._resume.is_ours:
            super()._load_rng_state(checkpoint)
        elif self._progress.restored:
            super()._load_rng_state(self._handover)

    # Saving:

    def _maybe_log_save_evaluate(
        self, loss: Any, grad_norm: Any, model: Any, trial: Any, *others: Any, **keywords: Any
    ) -> None:
        """Runs after every step."""
        assert self._checkpoints
        self.callback_handler.on_save = lambda args, state, control: control  # `announce` does it
        try:
            super()._maybe_log_save_evaluate(loss, grad_norm, model, trial, *others, **keywords)
        finally:
            del self.callback_handler.on_save
        self.control.should_save, step = False, self.state.global_step
        due = self._checkpoints.due(step)
        self.stopped = self._checkpoints.stopped
        if due and (self._saved_step != step or (self.stopped and self.args.save_only_model)):
            # A restart must not go back to the folder that this job was started from.
            is_first = self._saved_step is None and (self._resume.stock or self._resume.copy)
            if due == "save" or is_first:
                self._save_checkpoint(model, trial)
                self.control.should_save = False  # or the epoch's end would save again
            else:
                self._checkpoints.snapshot(step)
        published = self._in_flight.published if self._in_flight else None
        if published and published.done() and not published.exception():
            self._finish_save()  # a failure is left to `due`, where all ranks raise it
        self.control.should_training_stop |= self.stopped

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not self._checkpoints:
            raise CheckpointError("checkpoints are saved only during train(); use save_model()")
        self._finish_save()
        self.control.should_save = True  # which telling of the last save has cleared
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        state, step, folders = self.state, self.state.global_step, self._folders
        if (best := state.best_global_step) and (best == step or folders.of(best).is_dir()):
            state.best_model_checkpoint = str(folders.of(best))
        export = None if folders.is_remote else folders.staged(step)
        if is_whole := self.stopped or not export or not self.args.save_only_model:
            handle = self._checkpoints.save(step, metrics_of(state), export=export)
        else:
            handle = self._checkpoints.export(folders.staged(step))
        self._saved_step, text, state = step, state_as_json(self), copy.deepcopy(state)

        def publish() -> None:
            path, limit = handle.wait(), self.args.save_total_limit or 0
            if not (export and self.args.should_save):
                return
            commit = path if is_whole else None
            if folders.publish(step, text, commit, has_rivals=not self._is_shared) and limit > 0:
                folders.rotate(limit, spared=[folders.of(step), state.best_model_checkpoint])

        self._in_flight = _InFlight(state, self._worker.submit(publish))
        is_extended = type(self)._save_checkpoint is not ManagedSaves._save_checkpoint  # noqa: SLF001
        if is_extended or any(map(needs_its_step, self.callback_handler.callbacks)):
            self._wait_for_folder()

    def _wait_for_folder(self) -> None:
        assert self._checkpoints
        if self._in_flight:
            self._in_flight.published.result()
        self._checkpoints.should_stop()  # as a barrier that has a time-out

    def _finish_save(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight.published.result()
            if self._folders.is_remote:
                self._find_best()
            step = in_flight.state.global_step
            state = self.state if step == self.state.global_step else in_flight.state
            announce(self, str(self._folders.of(step)), state)

    def _finalize_training(self, *arguments: Any) -> Any:
        self._wait_for_folder()
        self._finish_save()
        # With a limit of 1, the Trainer deletes all but the best, even what a resume needs.
        limit = self.args.save_total_limit
        self.args.save_total_limit = None if self.stopped else limit
        try:
            return super()._finalize_training(*arguments)
        finally:
            self.args.save_total_limit = limit

    def _load_best_model(self) -> None:
        assert self._checkpoints
        best = os.path.realpath(self.state.best_model_checkpoint)
        own = [c.path for c in self._commits() if best in _with_parent(c.path)]
        if own:
            self._checkpoints.restore(own[-1], weights_only=True)
        else:
            super()._load_best_model()

    @property
    def _is_shared(self) -> bool:
        return not self.args.save_on_each_node

    def _commits(self) -> list[Any]:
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

    def _close(self) -> None:
        """After an exception, the save in flight still gets its folder."""
        checkpoints, self._checkpoints = self._checkpoints, None
        in_flight, self._in_flight = self._in_flight, None
        if checkpoints:
            with checkpoints:
                if in_flight:
                    in_flight.published.exception()
            if self.args.should_save:
                self._folders.tidy()


def _with_parent(path: str) -> tuple[str, str]:
    return os.path.realpath(path), os.path.realpath(os.path.dirname(path))
