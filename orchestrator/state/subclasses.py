"""How a subclass of Tensor splits into plain tensors, and joins again.

Any that torch can trace does, by its own `__tensor_flatten__`. To be cut into shards as well, a
kind must say here how its parts lie.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from orchestrator.errors import CheckpointError
from orchestrator.state import classes

KIND = "__kind__"  # among the parts, what `join` needs besides them


class Arrangement(NamedTuple):
    """Parts that are not named here have the tensor's own shape."""

    blockwise: tuple[str, ...]  # one value for each block of the flattened tensor
    constant: tuple[str, ...] = ()
    caches: tuple[str, ...] = ()  # they derive from the rest, and are None until computed


_ARRANGEMENTS = {
    ("torchao.optim.subclass_8bit", "OptimState8bit"): Arrangement(("scale",), ("qmap",)),
    ("torchao.optim.subclass_fp8", "OptimStateFp8"): Arrangement(("scale",)),
    ("torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor"): Arrangement(
        (), caches=("_precomputed_scale",)
    ),
}


def is_composite(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")


def split(tensor: Any) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    return parts | {KIND: (*classes.name_of(type(tensor)), context)}


def leaves(tensor: Tensor, prefix: str = "") -> dict[str, Tensor]:
    """The plain tensors that hold its values, by their paths in it."""
    if not is_composite(tensor):
        return {prefix[:-1]: tensor}
    parts, caches = split(tensor), _caches_of(tensor)
    inner = {n: t for n, t in parts.items() if isinstance(t, Tensor) and n not in caches}
    return {p: leaf for n, t in inner.items() for p, leaf in leaves(t, f"{prefix}{n}.").items()}


def numbers_in(tensor: Any) -> list[float]:
    """The floats that it keeps beside its tensors."""
    return [each for each in tree_leaves(tensor.__tensor_flatten__()[1]) if type(each) is float]


def forget_caches(tensor: Any) -> None:
    if is_composite(local := getattr(tensor, "_local_tensor", tensor)):
        for name in _caches_of(local):
            setattr(local, name, None)


def _caches_of(tensor: Tensor) -> tuple[str, ...]:
    layout = arrangement_of(classes.name_of(type(tensor)))
    return layout.caches if layout else ()


def arrangement_of(kind: Any) -> Arrangement | None:
    return _ARRANGEMENTS.get(tuple(kind[:2]))


def join(parts: dict[str, Any], shape: torch.Size, packages: Collection[str]) -> Tensor:
    """Only a class of those packages is ever called."""
    module, name, context = parts[KIND]
    kind = classes.find(Tensor, module, name)
    if kind.__module__.partition(".")[0] not in packages:
        raise CheckpointError(f"the saved state holds a {module}.{name}, which is not plain data")
    inner = {name: part for name, part in parts.items() if name != KIND}
    strides = torch.empty(shape, device="meta").stride()
    tensor: Tensor = kind.__tensor_unflatten__(inner, context, shape, strides)
    return tensor
