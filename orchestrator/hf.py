"""Managed saves for the Hugging Face `Trainer`.

The Trainer has no public seam for saving, so this file overrides its private steps. Of this
package it uses the public names alone, as any other integration could.
"""

import dataclasses
import json
import os
import re
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator import (
    Checkpointer,
    CheckpointError,
    CheckpointWarning,
    MainRankState,
    list_checkpoints,
)

try:
    from transformers import Trainer
    from transformers.trainer_callback import ExportableState
    from transformers.trainer_utils import get_last_checkpoint, has_length
except ImportError as error:
    raise CheckpointError(
        'orchestrator.hf needs transformers. In your clone, run: pip install ".[hf]"'
    ) from error

__all__ = ["ManagedSaves"]

_TRAINER_STATE = "trainer_state.json"
_CHECKPOINT = re.compile(r"step-[0-9]+_e[0-9]+_s[0-9]+")  # see docs/format.md


class ManagedSaves(Trainer):
    """Goes before the Trainer class: `class MyTrainer(ManagedSaves, Seq2SeqTrainer)`.

    `args.output_dir` becomes a run. Every rank must call `train` and `save_model`.
    """

    checkpoint_timeout: float = 600
    snapshot_steps: int | None = None  # take a snapshot at every so many steps
    stopped = False  # whether `train` has returned early, because it was asked to stop
    _checkpoints: Checkpointer | None = None
    _linking: threading.Thread | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        self._resume, stock = self._resolve_resume(resume_from_checkpoint)
        self._is_from_stock = stock is not None
        self._saved_step: int | None = None
        self._kept_step: int | None = None
        self._found_step: int | None = None  # that of `best_model_checkpoint`
        self.stopped, every = False, self.snapshot_steps
        if every is not None and (type(every) is not int or every < 1):
            raise CheckpointError(f"snapshot_steps must be a whole number from 1 up, not {every!r}")
        # The Trainer may well save more often than it evaluates.
        warnings.filterwarnings("ignore", "keep_best goes by", CheckpointWarning, __name__)
        try:
            # What we restore reaches the Trainer through this folder, as its own files.
            with tempfile.TemporaryDirectory() as self._handover:
                return super().train(stock, *arguments, **keywords)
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

    def _resolve_resume(self, wanted: Any) -> tuple[dict[str, Any] | None, str | None]:
        """The arguments for our `restore`, or else a folder that the stock Trainer wrote."""
        output_dir = self.args.output_dir
        commits = list_checkpoints(output_dir)
        is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if (is_restart and not wanted) or ((is_restart or wanted is True) and commits):
            return {}, None
        if wanted is True:
            wanted = os.path.isdir(output_dir) and get_last_checkpoint(output_dir)
            if not wanted:
                return {}, None
        if not wanted:
            return None, None
        # `get_last_checkpoint` gives the last link, be it sound or not. A last word has none.
        linked = {os.path.realpath(link) for link in Path(output_dir).glob("checkpoint-*")}
        paths = [commit.path for commit in commits]
        if os.path.realpath(wanted) in paths[-1:] + [path for path in paths if path in linked][-1:]:
            return {}, None
        if os.path.isfile(os.path.join(os.path.expanduser(wanted), _TRAINER_STATE)):
            return None, str(wanted)
        return {"source": wanted}, None

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        if self._resume is not None:  # any value makes the loop skip the batches it has seen
            keywords["resume_from_checkpoint"] = self.args.output_dir
        return super()._inner_training_loop(*arguments, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any, *others: Any) -> Any:
        self._loader = dataloader
        return super().set_initial_training_values(args, dataloader, *others)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, stock: str | None, trial: Any
    ) -> Any:
        """Prepares the model early: which step to resume at is known only after the restore."""
        stock = stock if self._resume is None else None
        initialise = super()._init_training_state
        position = initialise(max_steps, steps_per_epoch, epochs, stock, trial)
        self._prepared = super()._prepare_for_training(max_steps, self._loader, stock)
        self._close()
        self._progress = _Progress(self, self._find_best_checkpoint)
        state = {"trainer": self._progress, "scheduler": self.lr_scheduler}
        state |= {"scaler": self.accelerator.scaler} if self.accelerator.scaler else {}
        self._run = self._get_output_dir(trial=trial)
        options = {"optimizer": self.optimizer, "state": state}
        if (limit := self.args.save_total_limit or 0) > 0:
            options |= {"keep_total": limit, "keep_best": self._best_rule()}
        self._checkpoints = self._open(self._run, **options)
        if self._resume is not None:
            self._checkpoints.restore(**self._resume)
        if self._progress.restored:
            if not self._best_commits():  # a snapshot may know of a save that was never committed
                self._progress.forget_best()
            self._save_rng_state(self._handover)
            Path(self._handover, _TRAINER_STATE).write_text(self._progress.restored)
            position = initialise(max_steps, steps_per_epoch, epochs, self._handover, trial)
            position = self._place_in_data(position, max_steps)
        return position

    def _place_in_data(self, by_step: Any, max_steps: int) -> Any:
        """The Trainer skips batches by the step, as if their size had never changed."""
        before, now = self._progress.saved_batch_size, self._progress.batch_size
        if before in (None, now) and not self._progress.has_changed_batch_size:
            return by_step
        self._progress.has_changed_batch_size = True
        is_exact = has_length(self._loader) and not self.args.ignore_data_skip
        if before not in (None, now) and self.is_world_process_zero():
            data = (
                "from where it was, to within one batch"
                if is_exact
                else "elsewhere, so samples may be repeated or skipped"
            )
            warnings.warn(
                f"the global batch size has changed from {before} to {now}. The data goes on "
                f"{data}. Steps and the learning rate go on from step "
                f"{self.state.global_step} of {max_steps}; check that this still suits, or keep "
                "the size with gradient_accumulation_steps.",
                CheckpointWarning,
                stacklevel=1,
            )
        if not is_exact:
            return by_step
        accumulation = self.args.gradient_accumulation_steps
        epoch, batches = divmod(int(self.state.epoch * len(self._loader) + 1e-6), len(self._loader))
        return epoch, batches - batches % accumulation

    def _prepare_for_training(self, *arguments: Any) -> Any:
        prepared, self._prepared = self._prepared, None
        return prepared

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The Trainer calls this once it has skipped batches, which draws random numbers."""
        if self._resume is None:
            super()._load_rng_state(checkpoint)
        elif self._progress.restored:
            super()._load_rng_state(self._handover)

    def _maybe_log_save_evaluate(
        self, loss: Any, grad_norm: Any, model: Any, trial: Any, *others: Any, **keywords: Any
    ) -> None:
        """Runs after every step."""
        super()._maybe_log_save_evaluate(loss, grad_norm, model, trial, *others, **keywords)
        if not self._checkpoints:
            return
        step, every = self.state.global_step, self.snapshot_steps
        if self._checkpoints.should_stop():
            if self._saved_step != step:
                self._save_checkpoint(model, trial)
            self.stopped = self.control.should_training_stop = True
        elif every and step % every == 0 and step not in (self._saved_step, self._kept_step):
            if self._is_from_stock and self._saved_step is None:  # or a restart would go back there
                self._save_checkpoint(model, trial)
            else:
                self._checkpoints.snapshot(step)
            self._kept_step = step

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        assert self._checkpoints
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        step = self.state.global_step
        metrics: dict[str, float] = {}
        for entry in self.state.log_history:
            if entry.get("step") == step:
                metrics |= {name: v for name, v in entry.items() if isinstance(v, int | float)}
        metrics.pop("step", None)
        if (rule := self._best_rule()) and rule[0] in metrics:
            self._progress.consider(step, metrics[rule[0]], rule[1])
        handle, self._saved_step = self._checkpoints.save(step, metrics), step
        if self._linking:
            self._linking.join()
        self._linking = threading.Thread(target=self._link, args=(handle.done, step), daemon=True)
        self._linking.start()

    def _finalize_training(self, *arguments: Any) -> Any:
        assert self._checkpoints
        self._checkpoints.wait()
        self._find_best_checkpoint()
        return super()._finalize_training(*arguments)

    def _load_best_model(self) -> None:
        assert self._checkpoints
        self._checkpoints.restore(step=self._progress.best_step, weights_only=True)

    def _find_best_checkpoint(self) -> None:
        if self._found_step != self._progress.best_step and (best := self._best_commits()):
            self.state.best_model_checkpoint, self._found_step = best[-1], self._progress.best_step

    def _best_commits(self) -> list[str]:
        if self._progress.best_step is None:
            return []
        commits = list_checkpoints(self._run, shared_storage=not self.args.save_on_each_node)
        return [commit.path for commit in commits if commit.step == self._progress.best_step]

    def _link(self, is_saved: Callable[[], bool], step: int) -> None:
        """Keep `checkpoint-N` links, by which many scripts look for something to resume."""
        # Not by `wait`: to the Checkpointer, a failure that anyone has been told of is handled.
        while self.args.should_save and not is_saved():
            time.sleep(0.05)
        with suppress(CheckpointError, OSError):  # not every file system has links
            commits = list_checkpoints(self._run) if self.args.should_save else []
            saved = [Path(commit.path) for commit in commits if commit.step == step]
            if not saved or not saved[-1].is_dir():
                return
            folder, newest = saved[-1], f"checkpoint-{step}"
            for link in folder.parent.glob("checkpoint-*"):
                is_ours = link.is_symlink() and _CHECKPOINT.fullmatch(os.readlink(link))
                if is_ours and (link.name == newest or not link.exists()):
                    link.unlink()
            (folder.parent / newest).symlink_to(folder.name)

    def _best_rule(self) -> tuple[str, str] | None:
        """The metric, and whether "min" or "max" is best."""
        if not (metric := self.args.metric_for_best_model):
            return None
        name = metric if metric.startswith("eval_") else f"eval_{metric}"
        return name, "max" if self.args.greater_is_better else "min"

    def _open(self, path: str, **options: Any) -> Checkpointer:
        return Checkpointer(
            path,
            self.model_wrapped,
            tokenizer=self.processing_class or getattr(self.data_collator, "tokenizer", None),
            timeout=self.checkpoint_timeout,
            shared_storage=not self.args.save_on_each_node,
            **options,
        )

    def _close(self) -> None:
        checkpoints, self._checkpoints = self._checkpoints, None
        try:
            if checkpoints:
                checkpoints.close()
        finally:
            if self._linking:
                self._linking.join(self.checkpoint_timeout)


class _Progress(MainRankState):
    """The Trainer's own state, and the best step among those that were saved."""

    def __init__(self, trainer: Any, before_save: Callable[[], None]) -> None:
        self._trainer, self._before_save = trainer, before_save
        self.batch_size: int = trainer.get_total_train_batch_size(trainer.args)
        self.saved_batch_size: int | None = None
        self.has_changed_batch_size = False
        self.restored: str | None = None
        self.forget_best()

    def forget_best(self) -> None:
        self.best_step: int | None = None
        self._best_score = float("inf")

    def consider(self, step: int, value: float, direction: str) -> None:
        score = value if direction == "min" else -value
        if score < self._best_score:
            self.best_step, self._best_score = step, score

    def state_dict(self) -> dict[str, Any]:
        self._before_save()
        trainer = self._trainer
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        exportable = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        state = dataclasses.replace(trainer.state, stateful_callbacks=exportable)
        return {
            "state": json.dumps(dataclasses.asdict(state)),
            "best": (self.best_step, self._best_score),
            "batch_size": (self.batch_size, self.has_changed_batch_size),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored = state["state"]
        self.best_step, self._best_score = state["best"]
        self.saved_batch_size, self.has_changed_batch_size = state.get("batch_size", (None, False))
