"""An unsharded twin of a model: the same modules, with no wrappers and no memory behind them.

Libraries can be asked about the twin (which names go to disk, what a prompt encoder yields)
without touching the hooks and collectives of the live model.
"""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.libraries.wrappers import ENGINE_CODE, is_users_hook, unwrap
from orchestrator.tensors.devices import torch_dtype
from orchestrator.tensors.info import BUFFER, TRAINABLE, TensorInfo


def make_meta_twin(module: nn.Module, weights: Sequence[TensorInfo]) -> nn.Module:
    twin = _copy_structure(module, {})
    for info in weights:
        put(twin, info, torch.empty(info.shape, dtype=torch_dtype(info.live_dtype), device="meta"))
    return twin


def put(twin: nn.Module, info: TensorInfo, values: Tensor) -> None:
    tensor: Any = values if info.role == BUFFER else nn.Parameter(values, info.role == TRAINABLE)
    for name in (info.name, *info.aliases):
        *path, attribute = name.split(".")
        owner: Any = twin
        for part in path:
            owner = owner._modules[part]
        vars(owner).pop(attribute, None)  # FSDP1 leaves views here
        (owner._buffers if info.role == BUFFER else owner._parameters)[attribute] = tensor


def _copy_structure(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    module = unwrap(module)
    if module not in copies:
        # FSDP2 swaps in a subclass.
        kind = next(k for k in type(module).__mro__ if not k.__module__.startswith(ENGINE_CODE))
        copies[module] = object.__new__(kind)
        state = vars(copies[module])
        for name, value in vars(module).items():
            if name in ("_forward_hooks", "_forward_pre_hooks"):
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
            name: None if child is None else _copy_structure(child, copies)
            for name, child in module._modules.items()
        }
    return copies[module]
