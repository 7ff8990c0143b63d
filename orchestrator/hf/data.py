"""A rank's place in its training data.

The Trainer works it out from the step. That fails for a stream, at another batch size, and for a
sampler whose order depends on earlier random numbers.
"""

import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers.trainer_utils import has_length

from orchestrator import CheckpointError


class TrainerDataPosition:
    def __init__(self, trainer: Any, loader: Any) -> None:
        self._trainer, self._loader = trainer, loader
        self._length = len(loader) * trainer.get_sp_size() if has_length(loader) else None
        self._accumulation: int = trainer.args.gradient_accumulation_steps
        sharing = trainer.args.world_size if trainer.accelerator.split_batches else 1
        # In samples, of all ranks together.
        self.step_size: int = trainer.get_total_train_batch_size(trainer.args) // sharing
        self._batch_size = self.step_size // self._accumulation
        # A sampler that is given a size, as for `group_by_length`, has an order for that size.
        self._order = [
            each.batch_size
            for path, each in _parts(loader)
            if path.endswith(".sampler") and hasattr(each, "batch_size")
        ][:1]
        self._epoch_start: dict[str, Any] = {}
        self._is_epoch_over = False
        self.saved: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        _, share = _split(self._trainer.state.epoch)
        return {
            "samples": round(share * (self._length or self._stream_length())) * self._batch_size,
            "order": self._order,
            "epoch_start": self._epoch_start,
            "generators": self._generator_states(),
            "is_epoch_over": self._is_epoch_over,
        }

    def find(self, state: dict[str, Any], step_size: int) -> tuple[int, int]:
        """The epoch, and how many of its batches are done, from a saved `TrainerState`.

        `step_size` is the global batch size that it was saved with.
        """
        epoch, share = _split(state["epoch"])
        if self.saved.get("is_epoch_over", self._length and share == 1):
            return epoch + 1, 0
        end = math.ceil((self._length or 0) / self._accumulation) * self._accumulation
        # The Trainer takes a stream to be as long as all of training.
        total = self._length * self._batch_size if self._length else state["max_steps"] * step_size
        samples = self.saved.get("samples", round(share * total))
        batches = samples // self._batch_size
        if self._length and (share == 1 or batches >= self._length):
            return epoch, end  # which is yet to be logged, evaluated and saved
        self._check_exact(samples, step_size)
        if self._length or step_size != self.step_size:  # a stream's last step may have been short
            batches -= batches % self._accumulation
        if not self._length:
            self._trainer.state.epoch = epoch + batches / self._stream_length()
        return epoch, batches

    def _check_exact(self, samples: int, step_size: int) -> None:
        if step_size != self.step_size and samples % self.step_size:
            reason = f"which is no whole number of steps of {self.step_size}"
        elif samples and self.saved.get("order", self._order) != self._order:
            reason = "and its sampler's order depends on the batch size"
        else:
            return
        if self._trainer.exact_data:
            raise CheckpointError(
                f"the training data is {samples} samples into its epoch, {reason}. Resume with the "
                f"batches of the save ({step_size} samples a step), or from the end of an epoch. "
                "To accept some repeated samples, set exact_data = False on your Trainer class."
            )

    def begin_epoch(self, batches_done: int) -> None:
        """An epoch that is joined halfway draws its order from the numbers that it had then."""
        saved, self.saved = self.saved, {}
        if saved and batches_done and not self.is_used_up(batches_done):
            start = saved["epoch_start"]
            version, words, gauss = start["python"]
            random.setstate((version, tuple(words.tolist()), gauss))
            np.random.set_state(start["numpy"])
            torch.set_rng_state(start["torch"])
            saved = start
        for name, generator in _generators(self._loader):
            if name in saved.get("generators", ()):
                generator.set_state(saved["generators"][name])
        version, words, gauss = random.getstate()
        self._is_epoch_over = False
        self._epoch_start = {
            "python": (version, np.array(words, np.uint32), gauss),
            "numpy": np.random.get_state(),
            "torch": torch.get_rng_state(),
            "generators": self._generator_states(),
        }

    def end_epoch(self) -> None:
        """The Trainer also ends an epoch that it has cut short. A resume goes on within that."""
        is_complete = bool(self._length) and float(self._trainer.state.epoch).is_integer()
        self._is_epoch_over = is_complete or not self._trainer.control.should_training_stop

    def is_used_up(self, batches: int) -> bool:
        return self._length is not None and batches >= self._length

    def _stream_length(self) -> int:
        return int(self._trainer.state.max_steps * self._accumulation)

    def _generator_states(self) -> dict[str, torch.Tensor]:
        return {name: generator.get_state() for name, generator in _generators(self._loader)}


def _split(epochs: float | None) -> tuple[int, float]:
    """The epoch of the last step, and the share of it that is done."""
    epoch = max(math.ceil(epochs or 0) - 1, 0)
    return epoch, (epochs or 0) - epoch


def _generators(loader: Any) -> Iterator[tuple[str, torch.Generator]]:
    for path, part in _parts(loader):
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            yield path, generator


def _parts(owner: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """A loader and its samplers, which Accelerate wraps in others."""
    yield path, owner
    for name in ("batch_sampler", "sampler") if path.count(".") < 4 else ():
        if (inner := getattr(owner, name, None)) is not None:
            yield from _parts(inner, f"{path}.{name}")
