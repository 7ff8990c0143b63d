"""The weights and optimizers that `on_save_checkpoint` and `on_load_checkpoint` see and change.

A checkpoint holds the live weights once. Where a hook's result has one of them, it gets a name.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from orchestrator.lightning.internals import module_of

_ALL = "<the module's state dict>"
_ONE = "<the module's weight> "


def are_whole(trainer: Any) -> bool:
    """Sharded weights and optimizers would have to be gathered, so hooks do not see those."""
    wrapped = trainer.strategy.model
    return wrapped is trainer.lightning_module or isinstance(wrapped, DistributedDataParallel)


def for_hook(trainer: Any, hook: str) -> dict[str, Any]:
    """The entries of Lightning's checkpoint that we keep elsewhere, if any hook may want them."""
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


def replaced_in(entry: Any, module: Any) -> list[str]:
    """The weights for which a hook's `state_dict` has other values, such as their average.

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
def exchange(module: Any, saved: dict[str, Any]) -> None:
    """Swaps the replaced weights between the module and `saved`. A second call undoes it."""
    if names := saved.get("exchanged"):
        live, entry = module.state_dict(), saved["state_dict"]
        saved["state_dict"] = entry | {name: live[name].to("cpu", copy=True) for name in names}
        for name in names:
            live[name].copy_(entry[name])


def with_names(entry: Any, live: dict[str, Any]) -> Any:
    """An entry of the checkpoint, with names in place of the `live` weights."""
    if not isinstance(entry, dict):
        return entry
    names = {id(value): _ONE + name for name, value in live.items() if isinstance(value, Tensor)}
    if live and entry.keys() == live.keys() and all(entry[name] is live[name] for name in live):
        return _ALL
    if names.keys().isdisjoint(map(id, entry.values())):
        return entry
    return {key: names.get(id(value), value) for key, value in entry.items()}


def with_weights(entry: Any, weights: dict[str, Any]) -> Any:
    """Undoes `with_names`."""
    if isinstance(entry, str) and entry == _ALL:
        return dict(weights)
    if not isinstance(entry, dict) or not any(map(_is_name, entry.values())):
        return entry
    return {k: weights.get(v.removeprefix(_ONE)) if _is_name(v) else v for k, v in entry.items()}


def left_as_they_were(entry: Any, weights: dict[str, Any]) -> list[str]:
    """The weights that a saved `state_dict` has under their own names."""
    if isinstance(entry, str):
        return list(weights)
    return [key for key, value in entry.items() if _is_name(value) and value == _ONE + key]


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_ONE)
