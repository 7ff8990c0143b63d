"""What has been gathered for the epoch's end: logged means, and the module's torchmetrics."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric


class Gathered:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._logged: dict[str, Any] = {}  # of the job before, until this one has logged them too

    def state_dict(self) -> dict[str, Any]:
        logged = {
            key: (each.value, getattr(each, "cumulated_batch_size", None))
            for key, each in self._results().items()
            if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }
        metrics = {
            name: {slot: getattr(each, slot) for slot in (*each._defaults, "_update_count")}
            for name, each in self._metrics().items()
            if each._update_count
        }
        return {"logged": self._logged | logged, "metrics": metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._logged = state["logged"]
        for name, metric in self._metrics().items():
            for slot, value in state["metrics"].get(name, {}).items():
                setattr(
                    metric,
                    slot,
                    tree_map_only(Tensor, partial(Tensor.to, device=metric.device), value),
                )

    def add_to_logged(self) -> None:
        """After a batch, since Lightning sets a value up only when it is first logged."""
        for key in self._logged.keys() & self._results().keys():
            result, (value, count) = self._results()[key], self._logged.pop(key)
            value, meta = value.to(result.value.device), result.meta
            is_extreme = meta.is_max_reduction or meta.is_min_reduction
            result.value = (
                meta.reduce_fx(result.value, value) if is_extreme else result.value + value
            )
            if count is not None:
                result.cumulated_batch_size = result.cumulated_batch_size + count.item()

    def end_epoch(self) -> None:
        self._logged = {}

    def _results(self) -> Any:
        return self._trainer.fit_loop.epoch_loop._results

    def _metrics(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: each for name, each in modules if isinstance(each, Metric)}
