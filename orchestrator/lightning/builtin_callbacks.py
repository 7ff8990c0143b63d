"""Lightning's own callbacks that change the module or its optimizers, and restore only a part."""

from itertools import compress
from typing import Any

from torch.nn.utils import prune

from orchestrator import CheckpointError
from orchestrator.lightning.internals import are_whole, module_of


def of_kind(trainer: Any, *names: str) -> list[Any]:
    """Return the callbacks of these classes. Lightning 2.5 lacks `WeightAveraging`."""
    kinds = tuple(getattr(module_of(trainer, "callbacks"), name, ()) for name in names)
    return [each for each in trainer.callbacks if isinstance(each, kinds)]


def check_can_resume(trainer: Any) -> None:
    if of_kind(trainer, "WeightAveraging") and not are_whole(trainer):
        raise CheckpointError(
            "WeightAveraging loads a whole state dict, so it cannot resume under "
            f"{type(trainer.strategy).__name__}. Use DDP, or take the callback away and average "
            "checkpoints with `orchestrator average`."
        )


def changes_structure(trainer: Any) -> bool:
    return bool(of_kind(trainer, "BaseFinetuning", "ModelPruning"))


def rebuild_structure(trainer: Any, saved: dict[str, Any]) -> None:
    """Add the parameter groups and the pruning masks, which a restore must find in place."""
    for epoch in range(saved["loops"]["fit_loop"]["epoch_progress"]["total"]["started"]):
        for callback in of_kind(trainer, "BaseFinetuning"):
            for optimizer in trainer.optimizers:
                callback.finetune_function(trainer.lightning_module, epoch, optimizer)
    prunings = of_kind(trainer, "ModelPruning")
    for pruning, state in zip(prunings, saved.get("pruning", ()), strict=False):
        for layer, name in compress(pruning._parameters_to_prune, state["pruned"]):
            if not hasattr(layer, f"{name}_mask"):
                prune.identity(layer, name)
        for layer, original in zip(_first_layers(pruning), state["first_layers"], strict=False):
            layer.load_state_dict(original)
        if state["is_reset"]:
            pruning.apply_lottery_ticket_hypothesis()


def pruning_state(trainer: Any) -> list[dict[str, Any]]:
    return [_state_of_pruning(trainer, each) for each in of_kind(trainer, "ModelPruning")]


def _state_of_pruning(trainer: Any, pruning: Any) -> dict[str, Any]:
    layers = _first_layers(pruning)
    live = {weight.data_ptr() for weight in trainer.lightning_module.parameters()}
    return {
        "pruned": [hasattr(layer, f"{name}_mask") for layer, name in pruning._parameters_to_prune],
        "first_layers": [layer.state_dict() for layer in layers],
        # After a reset to the first layers, the module shares their memory.
        "is_reset": any(each.data_ptr() in live for layer in layers for each in layer.parameters()),
    }


def _first_layers(pruning: Any) -> list[Any]:
    """Return the layers as initialised, which the lottery ticket hypothesis goes back to."""
    return [each["data"] for each in (pruning._original_layers or {}).values()]


def restart_swa(trainer: Any) -> None:
    """Have SWA set its scheduler up, as at an epoch's start, but keep the restored rates."""
    for swa in of_kind(trainer, "StochasticWeightAveraging"):
        if swa._scheduler_state and swa.swa_start <= trainer.current_epoch <= swa.swa_end:
            groups = trainer.optimizers[0].param_groups
            restored = [dict(group) for group in groups]
            swa.on_train_epoch_start(trainer, trainer.lightning_module)
            for group, settings in zip(groups, restored, strict=True):
                group.update(settings)


def drop_swa_functions(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Drop the function that torch 2.9 has in the state of `SWALR`. Its constructor sets it."""
    keys = (swa.state_key for swa in of_kind(trainer, "StochasticWeightAveraging"))
    own = (checkpoint["callbacks"][key]["scheduler_state"] or {} for key in keys)
    for state in (*own, *checkpoint["lr_schedulers"]):
        state.pop("anneal_func", None)


def swa_weights(trainer: Any) -> dict[str, Any]:
    """Return the weights that SWA is about to give the module, after its last epoch."""
    return {
        name: weight.detach()
        for swa in _swa_at_its_end(trainer)
        for name, weight in swa._average_model.named_parameters(remove_duplicate=False)
    }


def finish(trainer: Any) -> None:
    """Set the final weights, since Lightning skips `on_train_end` for a fit that was done."""
    for each in (*of_kind(trainer, "WeightAveraging", "ModelPruning"), *_swa_at_its_end(trainer)):
        each.on_train_end(trainer, trainer.lightning_module)


def _swa_at_its_end(trainer: Any) -> list[Any]:
    """Return the SWA callbacks whose last epoch has just ended. With batch norm, one follows."""
    found = of_kind(trainer, "StochasticWeightAveraging")
    return [each for each in found if trainer.current_epoch - 1 == each.swa_end]
