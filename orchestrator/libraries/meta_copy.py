"""An unsharded meta-device copy of a model: the same modules, with no wrappers and no memory.

Libraries can be asked about the copy (which names go to disk, what a prompt encoder yields)
without touching the hooks and collectives of the live model.
"""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from orchestrator.libraries.owners import base_of, has_adapters
from orchestrator.libraries.wrappers import is_users_hook, plain_class, unwrap
from orchestrator.tensors.devices import placeholder
from orchestrator.tensors.info import BUFFER, TRAINABLE, TensorInfo

_ADAPTED = {"base_layer", "original_module", "token_adapter"}  # where PEFT keeps what it wraps


def make_meta_copy(module: nn.Module, weights: Sequence[TensorInfo]) -> nn.Module:
    meta_model = copy_structure(module, {})
    for info in weights:
        put(meta_model, info, placeholder(info.shape, info.live_dtype))
    return meta_model


def make_base_copy(module: nn.Module, weights: Sequence[TensorInfo]) -> nn.Module:
    """Make a meta-device copy without the adapters, which is the model that a merge would leave."""
    meta_model: nn.Module = base_of(make_meta_copy(module, weights))
    if has_adapters(module):
        _take_off_adapters(meta_model)
    return meta_model


def _take_off_adapters(module: nn.Module) -> None:
    for name, child in module._modules.items():
        while child is not None and (inner := _ADAPTED & child._modules.keys()):
            # Beside `token_adapter`, `original_module` is None.
            module._modules[name] = child = child._modules[max(inner)]
        if child is not None:
            _take_off_adapters(child)


def put(meta_model: nn.Module, info: TensorInfo, values: Tensor) -> None:
    tensor: Any = values if info.role == BUFFER else nn.Parameter(values, info.role == TRAINABLE)
    for name in (info.name, *info.aliases):
        *path, attribute = name.split(".")
        owner: Any = meta_model
        for part in path:
            owner = owner._modules[part]
        vars(owner).pop(attribute, None)  # FSDP1 leaves views here
        (owner._buffers if info.role == BUFFER else owner._parameters)[attribute] = tensor


def copy_structure(
    module: nn.Module, copies: dict[nn.Module, nn.Module], keeps_state_hooks: bool = False
) -> nn.Module:
    module = unwrap(module)
    if module not in copies:
        copies[module] = object.__new__(plain_class(module))
        state = vars(copies[module])
        for name, value in vars(module).items():
            is_state_hook = name in ("_state_dict_hooks", "_state_dict_pre_hooks")
            if name in ("_forward_hooks", "_forward_pre_hooks") or (
                is_state_hook and keeps_state_hooks
            ):
                state[name] = OrderedDict((k, h) for k, h in value.items() if is_users_hook(h))
            elif "hooks" in name and isinstance(value, OrderedDict) and "forward" not in name:
                state[name] = OrderedDict()
            elif name not in ("forward", "_compiled_call_impl"):  # bound to the live module
                state[name] = copy.copy(value) if type(value) in (dict, list) else value
        state["training"] = False
        state["_parameters"] = dict.fromkeys(dict.keys(module._parameters))
        state["_parameters"].pop("_flat_param", None)
        state["_buffers"] = dict(module._buffers)
        state["_modules"] = {
            name: None if child is None else copy_structure(child, copies, keeps_state_hooks)
            for name, child in module._modules.items()
        }
    return copies[module]
