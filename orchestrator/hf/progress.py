"""The Trainer's own state, as a checkpoint holds it.

That is its `TrainerState`, its callbacks, its position in the data, and what TRL does not save.
"""

import dataclasses
import json
import math
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from orchestrator import CheckpointError, CheckpointWarning, MainRankState


def state_as_json(trainer: Any) -> str:
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    exportable = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    state = dataclasses.replace(trainer.state, stateful_callbacks=exportable)
    return json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True) + "\n"


def metrics_of(state: Any) -> dict[str, float]:
    """Return the metrics that were logged at the current step."""
    metrics: dict[str, float] = {}
    for entry in state.log_history:
        if entry.get("step") == state.global_step:
            metrics |= {name: v for name, v in entry.items() if isinstance(v, int | float)}
    metrics.pop("step", None)
    return metrics


def retention_of(args: Any) -> dict[str, Any]:
    """Turn the Trainer's limit into arguments of a `Checkpointer`."""
    if (args.save_total_limit or 0) < 1:
        return {}
    best = None
    if metric := args.metric_for_best_model:
        best = (f"eval_{metric.removeprefix('eval_')}", "max" if args.greater_is_better else "min")
    return {"keep_total": args.save_total_limit, "keep_best": best}


def may_reuse(args: Any) -> bool:
    """Whether saves may link files. The best and the newest must share none if only they stay."""
    return not (args.metric_for_best_model and args.save_total_limit in (1, 2))


class TrainerProgress(MainRankState):
    def __init__(self, trainer: Any, loader: Any, has_own_files: bool) -> None:
        self._trainer, self._has_own_files = trainer, has_own_files
        self.data = TrainerDataPosition(trainer, loader)
        self.saved: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": state_as_json(self._trainer),
            "batch_size": [self.data.step_size],
            "data": self.data.state_dict(),
            "has_own_files": self._has_own_files,
            "trl": _trl_state(self._trainer),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved, self.data.saved = state, state.get("data", {})

    def place_in_data(self, state: dict[str, Any]) -> tuple[int, int]:
        """Return the epoch and its finished batches. `state` is the saved `TrainerState`."""
        now = self.data.step_size
        before = self.saved.get("batch_size", [now])[0]
        place = self.data.find(state, before)
        if before != now and self._trainer.is_world_process_zero():
            warnings.warn(
                f"the global batch size has changed from {before} to {now}. To keep it, change "
                "gradient_accumulation_steps.",
                CheckpointWarning,
                stacklevel=1,
            )
        return place

    def hand_over(self) -> None:
        """Give the callbacks their state, once `on_train_begin` has set them up."""
        saved, self.saved = self.saved, {}
        if not saved:
            return
        _load_trl_state(self._trainer, saved.get("trl", {}))
        callbacks = self._trainer.callback_handler.callbacks
        for name, states in json.loads(saved["state"])["stateful_callbacks"].items():
            alike = [each for each in callbacks if type(each).__name__ == name]
            states = states if isinstance(states, list) else [states]
            for callback, state in zip(alike, states, strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)


class TrainerDataPosition:
    """A rank's position in its training data.

    The Trainer works it out from the step. That fails for a stream, at another batch size, and for
    a sampler whose order depends on earlier random numbers.
    """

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
        """Return the epoch, and how many of its batches are done, from a saved `TrainerState`.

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
            reason = f"which is not a whole number of steps of {self.step_size}"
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
        """Note the RNGs' states. To join an epoch halfway, first rewind them to its start."""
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
        """Note the epoch's end, unless it was cut short and a resume must go on within it."""
        is_complete = bool(self._length) and float(self._trainer.state.epoch).is_integer()
        self._is_epoch_over = is_complete or not self._trainer.control.should_training_stop

    def is_used_up(self, batches: int) -> bool:
        return self._length is not None and batches >= self._length

    def _stream_length(self) -> int:
        return int(self._trainer.state.max_steps * self._accumulation)

    def _generator_states(self) -> dict[str, torch.Tensor]:
        return {name: generator.get_state() for name, generator in _generators(self._loader)}


def _split(epochs: float | None) -> tuple[int, float]:
    """Return the epoch of the last step, and the share of it that is done."""
    epoch = max(math.ceil(epochs or 0) - 1, 0)
    return epoch, (epochs or 0) - epoch


def _generators(loader: Any) -> Iterator[tuple[str, torch.Generator]]:
    for path, part in _parts(loader):
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            yield path, generator


def _parts(owner: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a loader and its samplers, which Accelerate wraps in others."""
    yield path, owner
    for name in ("batch_sampler", "sampler") if path.count(".") < 4 else ():
        if (inner := getattr(owner, name, None)) is not None:
            yield from _parts(inner, f"{path}.{name}")


def reference_models(trainer: Any) -> dict[str, torch.nn.Module]:
    """Return the reference models that a TRL callback updates, as for `sync_ref_model`."""
    found = {
        id(model): model
        for callback in trainer.callback_handler.callbacks
        for owner in [trainer if getattr(callback, "update_ref_model", False) else callback]
        if isinstance(model := getattr(owner, "ref_model", None), torch.nn.Module)
    }
    return {f"ref_model{at or ''}": model for at, model in enumerate(found.values())}


def _trl_state(trainer: Any) -> dict[str, Any]:
    state: dict[str, Any] = {"averages": _averages(trainer)}
    # GRPO and RLOO train on one batch of completions for several steps.
    if completions := getattr(trainer, "_buffered_inputs", None):
        steps = getattr(trainer.args, "steps_per_generation", None) or 1
        if (step := trainer._step) % (steps * getattr(trainer, "num_iterations", 1)):  # noqa: SLF001
            state["completions"] = (_layout(trainer), step, completions)
    return state


@torch.no_grad()
def _load_trl_state(trainer: Any, state: dict[str, Any]) -> None:
    """Give TRL its state back, once `on_train_begin` has set the callbacks up."""
    for live, saved in zip(_averages(trainer), state.get("averages", ()), strict=False):
        live.copy_(saved)
    layout, step, completions = state.get("completions", (None, 0, None))
    if completions and layout == _layout(trainer):  # otherwise it generates new ones
        trainer._step, trainer._buffered_inputs = step, completions  # noqa: SLF001


def _layout(trainer: Any) -> list[int]:
    args = trainer.args
    sizes = (args.per_device_train_batch_size, args.gradient_accumulation_steps, args.world_size)
    return [*sizes, args.steps_per_generation]


def _averages(trainer: Any) -> list[torch.Tensor]:
    return [
        tensor.detach()
        for each in trainer.callback_handler.callbacks
        if any(kind.__name__ == "BEMACallback" for kind in type(each).__mro__)
        for tensor in (*each.theta0_params, *each.ema_params, *each.running_model.parameters())
    ]
