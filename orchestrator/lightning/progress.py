"""What Lightning's own checkpoint holds besides weights and optimizers, and the epoch's metrics.

The hooks `on_save_checkpoint` and `on_load_checkpoint` still see the weights and may change them.
A checkpoint holds the live weights once, so a weight in a hook's result is stored as its name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from orchestrator import MainRankState
from orchestrator.lightning import builtin_callbacks
from orchestrator.lightning.internals import are_whole, module_of

_ALL = "<the module's state dict>"
_ONE = "<the module's weight> "


class FitProgress(MainRankState):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.metrics = EpochMetrics(trainer)
        self.saved: dict[str, Any] | None = None
        self._saving: dict[str, Any] | None = None

    @contextmanager
    def with_final_weights(self) -> Iterator[bool]:
        """For a save, give the module the weights that Lightning's `state_dict` would have.

        Whoever reads the checkpoint's model then gets those. Yields whether they are other ones.
        """
        module, state = self._trainer.lightning_module, self._collect()
        if state.get("state_dict") and are_whole(self._trainer):
            state["exchanged"] = _replaced_in(state["state_dict"], module)
        _exchange(module, state)
        self._saving = state
        try:
            yield bool(state.get("exchanged"))
        finally:
            self._saving = None
            _exchange(module, state)

    def state_dict(self) -> dict[str, Any]:
        return self._saving or self._collect()

    def _collect(self) -> dict[str, Any]:
        trainer, call = self._trainer, module_of(self._trainer, "trainer.call")
        loop, module = trainer.fit_loop.state_dict(), trainer.lightning_module
        loop["state_dict"].pop("combined_loader", None)  # each rank has its own
        elsewhere = _for_hook(trainer, "on_save_checkpoint")
        if averaged := builtin_callbacks.swa_weights(trainer):
            elsewhere["state_dict"] = dict(module.state_dict())
        live = dict(elsewhere["state_dict"])
        checkpoint = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": module_of(trainer, "").__version__,
            "world_size": trainer.world_size,
            "batches_per_epoch": trainer.num_training_batches,
            **elsewhere,
            "state_dict": live | {name: averaged[name] for name in live if name in averaged},
            "loops": {"fit_loop": loop},
            "callbacks": call._call_callbacks_state_dict(trainer),
            "callback_metrics": dict(trainer.callback_metrics),
            "lr_schedulers": [each.state_dict() for each in self.lr_schedulers],
        }
        builtin_callbacks.drop_swa_functions(trainer, checkpoint)
        for owner in filter(None, (trainer.precision_plugin, trainer.datamodule)):
            if state := owner.state_dict():
                checkpoint[type(owner).__qualname__] = state
        call._call_callbacks_on_save_checkpoint(trainer, checkpoint)
        call._call_lightning_module_hook(trainer, "on_save_checkpoint", checkpoint)
        checkpoint.pop("optimizer_states", None)
        if module.hparams:  # they may be objects of any kind, and the resumed module has them
            checkpoint.pop(module.CHECKPOINT_HYPER_PARAMS_KEY, None)
        return {key: _with_names(entry, live) for key, entry in checkpoint.items()} | {
            "gathered": self.metrics.state_dict(),
            "pruning": builtin_callbacks.pruning_state(trainer),
        }

    @property
    def lr_schedulers(self) -> list[Any]:
        """By this name, `restore(skip=["lr"])` finds them."""
        return [each.scheduler for each in self._trainer.lr_scheduler_configs]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state

    def hand_over(self, saved: dict[str, Any], unrestored: list[Any]) -> None:
        """Give Lightning its state, after the restore. `unrestored` has the optimizers' old one."""
        trainer = self._trainer
        connector = trainer._checkpoint_connector
        _exchange(trainer.lightning_module, saved)
        connector._loaded_checkpoint = self._through_the_module(saved, unrestored)
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        self.place_loops(saved)
        builtin_callbacks.restart_swa(trainer)
        connector.restore_lr_schedulers()
        connector._loaded_checkpoint = {}
        trainer.callback_metrics.update(saved["callback_metrics"])
        if "gathered" in saved and saved["world_size"] == trainer.world_size:
            self.metrics.load_state_dict(saved["gathered"])
        trainer.should_stop |= any(
            each.stopped_epoch > 0 or each.wait_count >= max(each.patience, 1)
            for each in trainer.early_stopping_callbacks
        )

    def _through_the_module(self, saved: dict[str, Any], unrestored: list[Any]) -> dict[str, Any]:
        """Return Lightning's checkpoint, after the module's `on_load_checkpoint` has run."""
        trainer, module = self._trainer, self._trainer.lightning_module
        elsewhere = _for_hook(trainer, "on_load_checkpoint")
        # Copies, since a hook may keep them.
        copies = tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), elsewhere["state_dict"])
        checkpoint = {key: _with_weights(entry, copies) for key, entry in saved.items()}
        checkpoint = elsewhere | checkpoint | {"optimizer_states": elsewhere["optimizer_states"]}
        module.on_load_checkpoint(checkpoint)
        if copies:
            # Of a weight that `on_save_checkpoint` changed, we have the exact value already.
            unchanged = _left_as_they_were(saved.get("state_dict", {}), copies)
            given = checkpoint.get("state_dict", {})
            module.load_state_dict({n: given[n] for n in unchanged if n in given}, strict=False)
            states = list(checkpoint.get("optimizer_states", ()))
            states += unrestored[len(states) :]
            for optimizer, state in zip(whole_optimizers(trainer), states, strict=False):
                optimizer.load_state_dict(state)
        return checkpoint

    def place_loops(self, saved: dict[str, Any]) -> None:
        """Set the loops' counters. Lightning's own restart repeats some hooks and skips some."""
        fit = self._trainer.fit_loop
        fit.load_state_dict(saved["loops"]["fit_loop"])
        epoch = fit.epoch_loop
        optimization = (epoch.automatic_optimization, epoch.manual_optimization)
        for loop in (fit, epoch, epoch.val_loop, *optimization):
            loop.on_iteration_done()


class EpochMetrics:
    """What has accumulated for the epoch's end: logged means, and the module's torchmetrics."""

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
            to_device = partial(Tensor.to, device=metric.device)
            for slot, value in state["metrics"].get(name, {}).items():
                setattr(metric, slot, tree_map_only(Tensor, to_device, value))

    def add_to_logged(self) -> None:
        """Add the restored sums, once a batch has made Lightning set those values up."""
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


def _for_hook(trainer: Any, hook: str) -> dict[str, Any]:
    """Return the entries of Lightning's checkpoint that we keep elsewhere, for hooks to see."""
    module = trainer.lightning_module
    is_overridden = module_of(trainer, "utilities.model_helpers").is_overridden
    entries: dict[str, Any] = {"state_dict": {}, "optimizer_states": []}
    if module.hparams:
        entries[module.CHECKPOINT_HYPER_PARAMS_KEY] = dict(module.hparams)
    if are_whole(trainer) and any(is_overridden(hook, o) for o in (module, *trainer.callbacks)):
        entries["state_dict"] = dict(module.state_dict())
        entries["optimizer_states"] = [each.state_dict() for each in whole_optimizers(trainer)]
    return entries


def whole_optimizers(trainer: Any) -> list[Any]:
    is_sharded = any(hasattr(each, "consolidate_state_dict") for each in trainer.optimizers)
    return [] if is_sharded or not are_whole(trainer) else list(trainer.optimizers)


def _replaced_in(entry: Any, module: Any) -> list[str]:
    """Return the weights for which a hook's `state_dict` has other values, such as their average.

    Frozen ones stay as they are, since a checkpoint may link them or leave them out.
    """
    live = module.state_dict(keep_vars=True)
    return [
        name
        for name, value in (entry.items() if isinstance(entry, dict) else ())
        if isinstance(value, Tensor) and isinstance(own := live.get(name), Tensor)
        if (value.shape, value.dtype) == (own.shape, own.dtype)
        if value.data_ptr() != own.data_ptr()
        if own.requires_grad or not isinstance(own, torch.nn.Parameter)
    ]


@torch.no_grad()
def _exchange(module: Any, saved: dict[str, Any]) -> None:
    """Swap the replaced weights between the module and `saved`. A second call undoes it."""
    if names := saved.get("exchanged"):
        live, entry = module.state_dict(), saved["state_dict"]
        saved["state_dict"] = entry | {name: live[name].to("cpu", copy=True) for name in names}
        for name in names:
            live[name].copy_(entry[name])


def _with_names(entry: Any, live: dict[str, Any]) -> Any:
    """Return an entry of the checkpoint with names in place of the `live` weights."""
    if not isinstance(entry, dict):
        return entry
    names = {id(value): _ONE + name for name, value in live.items() if isinstance(value, Tensor)}
    if live and entry.keys() == live.keys() and all(entry[name] is live[name] for name in live):
        return _ALL
    if names.keys().isdisjoint(map(id, entry.values())):
        return entry
    return {key: names.get(id(value), value) for key, value in entry.items()}


def _with_weights(entry: Any, weights: dict[str, Any]) -> Any:
    """Return an entry of the checkpoint with `weights` in place of their names."""
    if isinstance(entry, str) and entry == _ALL:
        return dict(weights)
    if not isinstance(entry, dict) or not any(map(_is_name, entry.values())):
        return entry
    return {k: weights.get(v.removeprefix(_ONE)) if _is_name(v) else v for k, v in entry.items()}


def _left_as_they_were(entry: Any, weights: dict[str, Any]) -> list[str]:
    """Return the weights that a saved `state_dict` has under their own names."""
    if isinstance(entry, str):
        return list(weights)
    return [key for key, value in entry.items() if _is_name(value) and value == _ONE + key]


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_ONE)
