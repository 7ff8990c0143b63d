"""Sees through wrappers, so that names are those of the plain model."""

import sys
from collections.abc import Iterator
from functools import cache
from typing import cast

from torch import nn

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


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each plain module with the prefix of its tensors' names, once for each way to reach it."""
    module = unwrap(module)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{prefix}{name}.")
