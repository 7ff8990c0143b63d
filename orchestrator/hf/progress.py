"""The Trainer's own state, as a checkpoint holds it."""

import dataclasses
import json
import warnings
from typing import Any

from transformers.trainer_callback import ExportableState

from orchestrator import CheckpointWarning, MainRankState
from orchestrator.hf import trl_state
from orchestrator.hf.data import TrainerDataPosition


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


def may_reuse(args: Any) -> bool:
    """Saves that follow each other share no file, but the best and the newest may."""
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
            "trl": trl_state.state_of(self._trainer),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved, self.data.saved = state, state.get("data", {})

    def place_in_data(self, state: dict[str, Any]) -> tuple[int, int]:
        """The epoch, and how many of its batches are done. `state` is the saved `TrainerState`."""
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
        """Gives the callbacks their state, once `on_train_begin` has set them up."""
        saved, self.saved = self.saved, {}
        if not saved:
            return
        trl_state.load_state(self._trainer, saved.get("trl", {}))
        callbacks = self._trainer.callback_handler.callbacks
        for name, states in json.loads(saved["state"])["stateful_callbacks"].items():
            alike = [each for each in callbacks if type(each).__name__ == name]
            states = states if isinstance(states, list) else [states]
            for callback, state in zip(alike, states, strict=False):
                for attribute, value in state.get("attributes", {}).items():
                    setattr(callback, attribute, value)
