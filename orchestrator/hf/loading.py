"""The Trainer's hooks that resume, and that load the best model."""

import copy
import json
import math
import sys
from contextlib import nullcontext
from typing import Any

from orchestrator import CheckpointError
from orchestrator.hf import xla
from orchestrator.hf.base import TrainerWithRun
from orchestrator.hf.folders import TRAINER_STATE, Folders
from orchestrator.hf.progress import TrainerProgress, may_reuse, reference_models, retention_of
from orchestrator.hf.resuming import (
    Resume,
    check_has_optimizer,
    commits_at,
    resolve_resume,
    with_its_folder,
)
from orchestrator.storage import locate


class _SmallerBatchError(Exception):
    """The checkpoint has a batch size that `auto_find_batch_size` found."""


class LoadHooks(TrainerWithRun):
    _handover: str  # what we restore reaches the Trainer through this folder, as its own files
    _found_batch_size: int
    _is_loading = False  # whether a subclass's load hooks are running, around our restore

    def _resolve(self, wanted: Any) -> Resume:
        run, own = self.args.output_dir, self._own
        own.check(Folders(run).is_remote, self._takes_snapshots)
        resume = resolve_resume(run, wanted, self._is_shared)
        if resume.stock and not (own.state_savers or "optimizer" in self.resume_skip):
            check_has_optimizer(locate(resume.stock))
        if self._uses_folders and not self._takes_snapshots:
            return with_its_folder(resume, run, self._is_shared)
        return resume

    def _inner_training_loop(self, batch_size: int, *arguments: Any, **keywords: Any) -> Any:
        if self._resume.is_ours:  # any value makes the loop skip the batches it has seen
            keywords["resume_from_checkpoint"] = self._resume.folder or self.args.output_dir
        loop = super()._inner_training_loop
        try:
            return loop(min(batch_size, self._found_batch_size), *arguments, **keywords)
        except _SmallerBatchError:
            pass  # its traceback holds on to the first loop's memory
        return loop(self._found_batch_size, *arguments, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any, *others: Any) -> Any:
        self._loader = dataloader
        self._epochs, *values = super().set_initial_training_values(args, dataloader, *others)
        # It counts the epochs to `max_steps` as if the batch had always had this size.
        is_open_ended = args.max_steps > 0 and self._resume.is_ours
        return (sys.maxsize if is_open_ended else self._epochs, *values)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, end: int, _: str | None, trial: Any
    ) -> Any:
        """Prepare the model early and restore, since only that tells which step to resume at."""
        initialise, stock, epochs = super()._init_training_state, self._resume.stock, self._epochs
        position = initialise(max_steps, steps_per_epoch, epochs, stock, trial)
        self._prepared = super()._prepare_for_training(max_steps, self._loader, stock)
        self._close()
        self._progress = progress = TrainerProgress(self, self._loader, bool(self._own.names))
        self._open_and_restore(self._get_output_dir(trial=trial))
        if progress.saved:
            super()._save_rng_state(self._handover)
            (locate(self._handover) / TRAINER_STATE).write_atomic(progress.saved["state"].encode())
            position = initialise(max_steps, steps_per_epoch, epochs, self._handover, trial)
        self._first_step = self._last_step = self.state.global_step
        self._saved_steps = []
        if not (progress.saved or stock):
            return position
        saved = json.loads((locate(stock or self._handover) / TRAINER_STATE).read())
        if self.args.auto_find_batch_size:
            self._found_batch_size = saved["train_batch_size"] or sys.maxsize
            if self._found_batch_size < self._train_batch_size:
                raise _SmallerBatchError
            self.state.train_batch_size = self._train_batch_size
        if not self._find_best() and saved["best_model_checkpoint"]:
            self.state.best_metric = self.state.best_global_step = None
        if not self.args.ignore_data_skip:
            position = epoch, batches = progress.place_in_data(saved)
            if self.args.max_steps < 0:
                steps = math.ceil(batches / self.args.gradient_accumulation_steps)
                self._end_after(max_steps - epoch * steps_per_epoch - steps)
        # At its end, the Trainer would take one more step.
        return (end, 0) if self.state.global_step >= self.state.max_steps else position

    def _end_after(self, steps: int) -> None:
        """Move the end of training, since at another batch size an epoch has other steps."""
        total = self.state.global_step + max(steps, 0)
        if total == self.state.max_steps:
            return
        self.state.max_steps = total
        scheduler = self.lr_scheduler
        if self._created_lr_scheduler and hasattr(scheduler, "lr_lambdas"):
            rates = [group["lr"] for group in scheduler.optimizer.param_groups]
            self.lr_scheduler = None
            scheduler.lr_lambdas = self.create_scheduler(num_training_steps=total).lr_lambdas
            self.lr_scheduler = scheduler
            for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

    def _open_and_restore(self, run: str) -> None:
        state = {"trainer": self._progress, "scheduler": self.lr_scheduler}
        state |= reference_models(self)
        state |= {"scaler": self.accelerator.scaler} if self.accelerator.scaler else {}
        self._state_options = options = {"optimizer": self.optimizer, "state": state}
        self._run, self._folders = run, Folders(run)
        if self._may_write:
            self._folders.clear_leftovers()
        options = options | {"save_every": self.save_every, "snapshot_every": self.snapshot_every}
        options |= {"snapshot_path": self.snapshot_path, "step_timeout": self.step_timeout}
        options["report"] = self.report_commits and self.hp_search_backend is None
        is_remote = self._folders.is_remote
        options |= retention_of(self.args) if is_remote else {"reuse": may_reuse(self.args)}
        self._checkpoints = self._open(run, save_frozen=self.save_frozen, **options)
        if self._may_write and not (self._is_shared or is_remote):
            self._folders.join(self._rank)
        if self._resume.is_ours and self._own.reads_folder:
            self._restore_within_subclass_hooks()
        elif self._resume.is_ours:
            self._restore()

    def _restore(self) -> None:
        assert self._checkpoints
        resume, skip = self._resume, self.resume_skip
        if resume.copy:  # by way of an empty run, since one with commits would prefer its own
            with self._open(str(self._folders.empty_run), **self._state_options) as checkpoints:
                checkpoints.restore(resume.copy, skip=skip)
        else:
            (checkpoints := self._checkpoints).restore(resume.source, skip=skip)
        self._restored: Any = checkpoints.restored

    def _restore_within_subclass_hooks(self) -> None:
        """Run a subclass's hooks, and restore in place of `_load_optimizer_and_scheduler`."""
        expected, self._is_loading = self._resume.folder, True
        try:
            if expected:
                self._run_load_hooks(expected, has_weights=not self.is_fsdp_enabled)
            if not self._progress.saved:
                # A subclass that never calls `super()` has set them as it wants them.
                own = [self.optimizer, self.lr_scheduler] if expected else []
                own = own[1:] if self.is_deepspeed_enabled else own
                states = copy.deepcopy([each.state_dict() for each in own])
                self._restore()
                for each, state in zip(own, states, strict=True):
                    each.load_state_dict(state)
            folder = self._restored and self._folders.holding(self._restored.path)
            if not folder and self._progress.saved.get("has_own_files"):
                raise CheckpointError(
                    f"{self._restored.path} has no checkpoint-N folder, in which "
                    f"{type(self).__name__} keeps files of its own. Resume from such a folder, or "
                    "delete this checkpoint."
                )
            if folder and not (expected and locate(folder) == locate(expected)):  # it was damaged
                self._resume = self._resume._replace(folder=folder)
                self._run_load_hooks(folder, has_weights=False)
        finally:
            self._is_loading = False

    def _run_load_hooks(self, folder: str, has_weights: bool) -> None:
        if not has_weights and not self.is_deepspeed_enabled:
            self._load_from_checkpoint(folder, *([self.model_wrapped] * self.is_fsdp_enabled))
        self._load_optimizer_and_scheduler(folder)
        self._load_scaler(folder)

    def _load_from_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        if not self._is_loading:
            super()._load_from_checkpoint(*arguments, **keywords)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._is_loading:
            super()._load_optimizer_and_scheduler(checkpoint)
        elif not self._progress.saved:
            self._restore()

    def _prepare_for_training(self, *arguments: Any) -> Any:
        prepared, self._prepared = self._prepared, None
        return prepared

    def _run_epoch(self, *arguments: Any, **keywords: Any) -> None:
        is_first = keywords["epoch"] == keywords["epochs_trained"]
        done = keywords["steps_trained_in_current_epoch"] if is_first else 0
        if is_first and self._first_step:
            folder = self._resume.folder or keywords["resume_from_checkpoint"]
            keywords["resume_from_checkpoint"] = folder
            self._progress.hand_over()
            if self._resume.is_ours:  # XLA's seed is from before the loader's next batches
                super()._load_rng_state(self._handover)
            if not done or self._progress.data.is_used_up(done):  # it skips no batches
                self._load_rng_state(folder)
        self._progress.data.begin_epoch(done)
        super()._run_epoch(*arguments, **keywords)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The Trainer calls this once it has skipped batches, which draws random numbers."""
        is_ours = self._resume.is_ours
        with xla.keeping_seed(self.args.device) if is_ours else nullcontext():
            super()._load_rng_state(self._handover if is_ours else checkpoint)

    def _load_best_model(self) -> None:
        assert self._checkpoints
        if own := commits_at(self.state.best_model_checkpoint, self._commits()):
            self._checkpoints.restore(own[-1].path, weights_only=True)
        else:
            super()._load_best_model()
