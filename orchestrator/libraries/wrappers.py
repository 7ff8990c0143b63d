"""Looks at a module as its author wrote it, through the wrappers and hooks that engines add.

That gives the names of the plain model, and shows whether it makes its state dict in its own way.
"""

import sys
from collections.abc import Iterator, Mapping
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

_METHODS = {
    "state_dict",
    "_save_to_state_dict",
    "get_extra_state",
    "load_state_dict",
    "_load_from_state_dict",
}
# Their overrides only read the state dicts of old versions of torch.
_KNOWN_CODE = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
)


def is_a(value: object, module: str, name: str) -> bool:
    """Test for a class of an optional library, without importing that library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_sharded(value: object) -> bool:
    """Whether it is a DTensor, or a ShardedTensor as in FSDP1's state dicts."""
    return is_dtensor(value) or is_a(
        value, "torch.distributed._shard.sharded_tensor", "ShardedTensor"
    )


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
    """Return the module's class from before an engine, such as FSDP2, swapped in a subclass."""
    return next(k for k in type(module).__mro__ if not k.__module__.startswith(ENGINE_CODE))


def is_users_hook(hook: Any) -> bool:
    function = getattr(hook, "hook", hook)  # torch wraps those of `load_state_dict`
    code = getattr(getattr(function, "func", function), "__module__", None) or ""
    return not code.startswith(ENGINE_CODE)


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each plain module with the prefix of its tensors' names, once for each path to it."""
    module = unwrap(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{prefix}{name}.")


def has_hooks(module: nn.Module) -> bool:
    kinds: tuple[Mapping[int, Any], ...] = (
        module._state_dict_pre_hooks,
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,
        module._load_state_dict_post_hooks,
    )
    return any(kinds) and any(is_users_hook(hook) for hooks in kinds for hook in hooks.values())


def has_own_rules(module: nn.Module) -> bool:
    """Whether hooks or overridden methods change how the module makes or loads its state dict."""
    is_patched = not vars(module).keys().isdisjoint(_METHODS)
    return _overrides(cast(type, type(module))) or is_patched or has_hooks(module)


@cache
def _overrides(kind: type) -> bool:
    return any(getattr(kind, name).__module__ not in _KNOWN_CODE for name in _METHODS)


def have_same_rules(first: nn.Module, second: nn.Module) -> bool:
    methods = ((getattr(type(each), name) for each in (first, second)) for name in _METHODS)
    return all(a is b for a, b in methods) and has_hooks(first) == has_hooks(second)


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state
