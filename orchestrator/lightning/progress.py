"""What Lightning's own checkpoint holds, besides weights and optimizers."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel

from orchestrator import MainRankState
from orchestrator.lightning.internals import module_of

_WEIGHTS = "<the module's state dict>"


class Progress(MainRankState):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.saved: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        trainer, call = self._trainer, module_of(self._trainer, "trainer.call")
        loop, weights = trainer.fit_loop.state_dict(), self._weights("on_save_checkpoint")
        loop["state_dict"].pop("combined_loader", None)  # each rank has its own
        checkpoint = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": module_of(trainer, "").__version__,
            "world_size": trainer.world_size,
            "batches_per_epoch": trainer.num_training_batches,
            "state_dict": weights,
            "optimizer_states": [],
            "loops": {"fit_loop": loop},
            "callbacks": call._call_callbacks_state_dict(trainer),
            "callback_metrics": dict(trainer.callback_metrics),
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
        }
        for owner in filter(None, (trainer.precision_plugin, trainer.datamodule)):
            if state := owner.state_dict():
                checkpoint[type(owner).__qualname__] = state
        call._call_callbacks_on_save_checkpoint(trainer, checkpoint)
        call._call_lightning_module_hook(trainer, "on_save_checkpoint", checkpoint)
        return {key: _WEIGHTS if value is weights else value for key, value in checkpoint.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state

    def hand_over(self, saved: dict[str, Any]) -> None:
        """Once the weights are back."""
        trainer, weights = self._trainer, self._weights("on_load_checkpoint")
        connector = trainer._checkpoint_connector
        connector._loaded_checkpoint = checkpoint = {
            key: weights if isinstance(value, str) and value == _WEIGHTS else value
            for key, value in saved.items()
        }
        trainer.lightning_module.on_load_checkpoint(checkpoint)
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_lr_schedulers()
        connector._loaded_checkpoint = {}
        trainer.callback_metrics.update(saved["callback_metrics"])
        self.place_loops(saved)
        trainer.should_stop |= any(
            each.stopped_epoch > 0 or each.wait_count >= max(each.patience, 1)
            for each in trainer.early_stopping_callbacks
        )

    def place_loops(self, saved: dict[str, Any]) -> None:
        """As if they had run there. Lightning's own restart repeats some hooks and skips some."""
        fit = self._trainer.fit_loop
        fit.load_state_dict(saved["loops"]["fit_loop"])
        epoch = fit.epoch_loop
        optimization = (epoch.automatic_optimization, epoch.manual_optimization)
        for loop in (fit, epoch, epoch.val_loop, *optimization):
            loop.on_iteration_done()

    def _weights(self, hook: str) -> dict[str, Any]:
        """For hooks that look at them. Sharded ones would have to be gathered."""
        trainer = self._trainer
        module, wrapped = trainer.lightning_module, trainer.strategy.model
        is_overridden = module_of(trainer, "utilities.model_helpers").is_overridden
        is_whole = wrapped is module or isinstance(wrapped, DistributedDataParallel)
        if is_whole and any(is_overridden(hook, each) for each in (module, *trainer.callbacks)):
            return dict(module.state_dict())
        return {}
