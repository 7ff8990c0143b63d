"""Lightning's fine-tuning callbacks add parameter groups, which a restore must find in place."""

import warnings
from typing import Any

from orchestrator import Checkpointer, CheckpointWarning
from orchestrator.lightning.internals import module_of
from orchestrator.lightning.progress import Progress


def unfreeze_as_saved(trainer: Any, path: Any, options: dict[str, Any], progress: Progress) -> None:
    kind = module_of(trainer, "callbacks").BaseFinetuning
    if not (callbacks := [each for each in trainer.callbacks if isinstance(each, kind)]):
        return
    with (
        warnings.catch_warnings(action="ignore", category=CheckpointWarning),
        Checkpointer(path, trainer.strategy.model, **options) as without_optimizers,
    ):
        without_optimizers.restore(strict=False)
    if not progress.saved:
        return
    epochs = progress.saved["loops"]["fit_loop"]["epoch_progress"]["total"]["started"]
    for epoch in range(epochs):
        for callback in callbacks:
            for optimizer in trainer.optimizers:
                callback.finetune_function(trainer.lightning_module, epoch, optimizer)
