"""`ManagedSaves`: the Trainer's public methods that it overrides."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from orchestrator import CheckpointError
from orchestrator.hf.hub import HubUploads
from orchestrator.hf.loading import LoadHooks
from orchestrator.hf.saving import SaveHooks, around
from orchestrator.hf.subclasses import SubclassHooks, bases_with, check_overridden_hooks


class ManagedSaves(LoadHooks, SaveHooks, HubUploads):
    """Mix it into a Trainer class: `class MyTrainer(ManagedSaves, Seq2SeqTrainer)`.

    `args.output_dir` becomes a run. Every rank must call `train` and `save_model`. The mixin
    replaces the methods of `Trainer` alone, so those of its subclasses run in either order.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.__bases__ = bases_with(ManagedSaves, cls.__bases__)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        check_overridden_hooks()
        _check_device(self.args)
        self._own = SubclassHooks(self)
        self._resume = resume = self._resolve(resume_from_checkpoint)
        self._found_batch_size = sys.maxsize
        self.stopped, self._deferred = False, None
        folder = resume.folder if self._own.reads_folder else None
        with (
            tempfile.TemporaryDirectory() as self._handover,
            ThreadPoolExecutor(1) as self._worker,
            # Around the subclasses' too, since some copy this hook and never call `super()`.
            around(self, "_maybe_log_save_evaluate", self._after_step),
        ):
            try:
                return super().train(resume.stock or folder, *arguments, **keywords)
            except BaseException as error:
                self._close(error)
                raise
            finally:
                self._close()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        destination = output_dir or self.args.output_dir
        if SubclassHooks(self).writes_model_itself:
            super().save_model(destination, _internal_call=True)
        elif self._checkpoints:
            self._checkpoints.export(destination).wait()
        else:
            with self._open(self.args.output_dir) as checkpoints:
                checkpoints.export(destination).wait()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)


def _check_device(args: Any) -> None:
    """Refuse a Trainer that has fallen back to the CPU where that cannot be meant."""
    if args.device.type != "cpu":
        return
    if (chips := os.environ.get("PJRT_DEVICE") or "CPU") != "CPU" and not args.use_cpu:
        raise CheckpointError(
            f"PJRT_DEVICE is {chips}, but the Trainer has no torch_xla and would train on the "
            "CPU. Install torch_xla, or pass use_cpu=True to TrainingArguments."
        )
    if args.world_size == 1 < (ranks := int(os.environ.get("WORLD_SIZE", 1))):
        raise CheckpointError(
            f"each of the {ranks} ranks would train alone. On CPUs, pass use_cpu=True to "
            "TrainingArguments."
        )
