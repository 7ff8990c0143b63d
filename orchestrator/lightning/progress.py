"""What Lightning's own checkpoint holds, besides weights and optimizers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from orchestrator import MainRankState
from orchestrator.lightning import builtin_callbacks, weights
from orchestrator.lightning.gathered import Gathered
from orchestrator.lightning.internals import module_of


class FitProgress(MainRankState):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.gathered = Gathered(trainer)
        self.saved: dict[str, Any] | None = None
        self._saving: dict[str, Any] | None = None

    @contextmanager
    def with_final_weights(self) -> Iterator[bool]:
        """For a save, gives the module the weights that Lightning's `state_dict` would have.

        Whoever reads the checkpoint's model then gets those. Yields whether they are other ones.
        """
        module, state = self._trainer.lightning_module, self._collect()
        if state.get("state_dict") and weights.are_whole(self._trainer):
            state["exchanged"] = weights.replaced_in(state["state_dict"], module)
        weights.exchange(module, state)
        self._saving = state
        try:
            yield bool(state.get("exchanged"))
        finally:
            self._saving = None
            weights.exchange(module, state)

    def state_dict(self) -> dict[str, Any]:
        return self._saving or self._collect()

    def _collect(self) -> dict[str, Any]:
        trainer, call = self._trainer, module_of(self._trainer, "trainer.call")
        loop, module = trainer.fit_loop.state_dict(), trainer.lightning_module
        loop["state_dict"].pop("combined_loader", None)  # each rank has its own
        elsewhere = weights.for_hook(trainer, "on_save_checkpoint")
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
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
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
        return {key: weights.with_names(entry, live) for key, entry in checkpoint.items()} | {
            "gathered": self.gathered.state_dict(),
            "pruning": builtin_callbacks.pruning_state(trainer),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state

    def hand_over(self, saved: dict[str, Any], unrestored: list[Any]) -> None:
        """Once the weights are back. `unrestored` has the optimizers' states from before that."""
        trainer = self._trainer
        connector = trainer._checkpoint_connector
        weights.exchange(trainer.lightning_module, saved)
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
            self.gathered.load_state_dict(saved["gathered"])
        trainer.should_stop |= any(
            each.stopped_epoch > 0 or each.wait_count >= max(each.patience, 1)
            for each in trainer.early_stopping_callbacks
        )

    def _through_the_module(self, saved: dict[str, Any], unrestored: list[Any]) -> dict[str, Any]:
        """Lightning's checkpoint, after the module's `on_load_checkpoint` has had its effect."""
        trainer, module = self._trainer, self._trainer.lightning_module
        elsewhere = weights.for_hook(trainer, "on_load_checkpoint")
        # Copies, since a hook may keep them.
        copies = tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), elsewhere["state_dict"])
        checkpoint = {key: weights.with_weights(entry, copies) for key, entry in saved.items()}
        checkpoint = elsewhere | checkpoint | {"optimizer_states": elsewhere["optimizer_states"]}
        module.on_load_checkpoint(checkpoint)
        if copies:
            # Of a weight that `on_save_checkpoint` changed, we have the exact value already.
            unchanged = weights.left_as_they_were(saved.get("state_dict", {}), copies)
            given = checkpoint.get("state_dict", {})
            module.load_state_dict({n: given[n] for n in unchanged if n in given}, strict=False)
            states = list(checkpoint.get("optimizer_states", ()))
            states += unrestored[len(states) :]
            for optimizer, state in zip(weights.whole_optimizers(trainer), states, strict=False):
                optimizer.load_state_dict(state)
        return checkpoint

    def place_loops(self, saved: dict[str, Any]) -> None:
        """As if they had run there. Lightning's own restart repeats some hooks and skips some."""
        fit = self._trainer.fit_loop
        fit.load_state_dict(saved["loops"]["fit_loop"])
        epoch = fit.epoch_loop
        optimization = (epoch.automatic_optimization, epoch.manual_optimization)
        for loop in (fit, epoch, epoch.val_loop, *optimization):
            loop.on_iteration_done()
