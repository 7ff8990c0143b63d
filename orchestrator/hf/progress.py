"""The Trainer's own state, and its place in the data."""

import dataclasses
import json
import warnings
from typing import Any

from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from orchestrator import CheckpointWarning, MainRankState


def state_as_json(trainer: Any) -> str:
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    exportable = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    state = dataclasses.replace(trainer.state, stateful_callbacks=exportable)
    return json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True) + "\n"


def metrics_of(state: Any) -> dict[str, float]:
    """Those that were logged at this step."""
    metrics: dict[str, float] = {}
    for entry in state.log_history:
        if entry.get("step") == state.global_step:
            metrics |= {name: v for name, v in entry.items() if isinstance(v, int | float)}
    metrics.pop("step", None)
    return metrics


def retention_of(args: Any) -> dict[str, Any]:
    """The Trainer's limit, as arguments of a `Checkpointer`."""
    if (args.save_total_limit or 0) < 1:
        return {}
    best = None
    if metric := args.metric_for_best_model:
        best = (f"eval_{metric.removeprefix('eval_')}", "max" if args.greater_is_better else "min")
    return {"keep_total": args.save_total_limit, "keep_best": best}


class Progress(MainRankState):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._batch_size: int = trainer.get_total_train_batch_size(trainer.args)
        self._saved_batch_size: int | None = None
        self._has_changed_batch_size = False
        self.restored: str | None = None

    def state_dict(self) -> dict[str, Any]:
        batch_size = (self._batch_size, self._has_changed_batch_size)
        return {"state": state_as_json(self._trainer), "batch_size": batch_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored = state["state"]
        self._saved_batch_size, self._has_changed_batch_size = state.get(
            "batch_size", (None, False)
        )

    def place_in_data(self, by_step: Any, loader: Any, max_steps: int) -> Any:
        """The Trainer skips batches by the step, as if their size had never changed."""
        trainer, before, now = self._trainer, self._saved_batch_size, self._batch_size
        if before in (None, now) and not self._has_changed_batch_size:
            return by_step
        self._has_changed_batch_size = True
        is_exact = has_length(loader) and not trainer.args.ignore_data_skip
        if before not in (None, now) and trainer.is_world_process_zero():
            data = (
                "from where it was, to within one batch"
                if is_exact
                else "elsewhere, so samples may be repeated or skipped"
            )
            warnings.warn(
                f"the global batch size has changed from {before} to {now}. The data goes on "
                f"{data}. Steps and the learning rate go on from step "
                f"{trainer.state.global_step} of {max_steps}; check that this still suits, or keep "
                "the size with gradient_accumulation_steps.",
                CheckpointWarning,
                stacklevel=1,
            )
        if not is_exact:
            return by_step
        epoch, batches = divmod(int(trainer.state.epoch * len(loader) + 1e-6), len(loader))
        return epoch, batches - batches % trainer.args.gradient_accumulation_steps
