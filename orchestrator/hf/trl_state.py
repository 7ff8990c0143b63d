"""What changes in TRL's trainers and callbacks, and is in no checkpoint of theirs."""

from typing import Any

import torch


def reference_models(trainer: Any) -> dict[str, torch.nn.Module]:
    """Those that a callback updates, as for `sync_ref_model`. Others never change."""
    found = {
        id(model): model
        for callback in trainer.callback_handler.callbacks
        for owner in [trainer if getattr(callback, "update_ref_model", False) else callback]
        if isinstance(model := getattr(owner, "ref_model", None), torch.nn.Module)
    }
    return {f"ref_model{at or ''}": model for at, model in enumerate(found.values())}


def state_of(trainer: Any) -> dict[str, Any]:
    state: dict[str, Any] = {"averages": _averages(trainer)}
    # GRPO and RLOO train on one batch of completions for several steps.
    if completions := getattr(trainer, "_buffered_inputs", None):
        steps = getattr(trainer.args, "steps_per_generation", None) or 1
        if (step := trainer._step) % (steps * getattr(trainer, "num_iterations", 1)):  # noqa: SLF001
            state["completions"] = (_layout(trainer), step, completions)
    return state


@torch.no_grad()
def load_state(trainer: Any, state: dict[str, Any]) -> None:
    """Once `on_train_begin` has set the callbacks up."""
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
