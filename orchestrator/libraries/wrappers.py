"""Sees through wrappers, so that names are those of the plain model."""

import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, cast

from torch import nn

ENGINE_CODE = ("deepspeed.", "torch.distributed.", "accelerate.")

# By class, never by attribute name: a model may have a real submodule called `module`.
_WRAPPERS = {
    ("torch.nn.parallel", "DistributedDataParallel"): "module",
    ("torch.nn.parallel", "DataParallel"): "module",
    ("torch.distributed.fsdp", "FullyShardedDataParallel"): "_fsdp_wrapped_module",
    ("torch._dynamo.eval_frame", "OptimizedModule"): "_orig_mod",
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
    ): "_checkpoint_wrapped_module",
    ("deepspeed", "DeepSpeedEngine"): "module",
    ("megatron.core.distributed", "DistributedDataParallel"): "module",
    ("megatron.core.transformer.module", "Float16Module"): "module",
    ("torch_xla.distributed.fsdp", "XlaFullyShardedDataParallel"): "_fsdp_wrapped_module",
    (
        "torch_xla.distributed.fsdp.xla_flatten_params_wrapper",
        "XlaFlattenParamsWrapper",
    ): "_fpw_module",
    (
        "torch_xla.experimental.spmd_fully_sharded_data_parallel",
        "SpmdFullyShardedDataParallel",
    ): "_orig_module",
}


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` for optional libraries: if one is not imported, none of its objects exist."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def unwrap(module: nn.Module) -> nn.Module:
    while attribute := _wrapped_attribute(cast(type, type(module))):
        module = getattr(module, attribute)
    return module


@cache
def _wrapped_attribute(kind: type) -> str | None:
    for (library, name), attribute in _WRAPPERS.items():
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return attribute
    return None


def plain_class(module: nn.Module) -> type:
    """FSDP2 swaps in a subclass."""
    return next(k for k in type(module).__mro__ if not k.__module__.startswith(ENGINE_CODE))


def without_unloaded_peft(module: Any) -> nn.Module:
    """After `merge_and_unload()`, a PeftModel is an empty shell around its base."""
    if not is_a(module, "peft.peft_model", "PeftModel"):
        return cast(nn.Module, module)
    tuner = module.base_model
    tuners = "peft.tuners.tuners_utils"
    if is_a(tuner, tuners, "BaseTuner") and not any(
        is_a(layer, tuners, "BaseTunerLayer") for layer in tuner.modules()
    ):
        return unwrap(tuner.model)
    return cast(nn.Module, module)


def is_users_hook(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)  # torch wraps those of `load_state_dict`
    code = getattr(getattr(function, "func", function), "__module__", None) or ""
    return not code.startswith(ENGINE_CODE)


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each plain module with the prefix of its tensors' names, once for each way to reach it."""
    module = unwrap(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{prefix}{name}.")
