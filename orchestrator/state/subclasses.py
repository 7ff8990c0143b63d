"""Splits a subclass of Tensor, such as a quantized one, into plain tensors, and joins it again.

Any subclass that torch can trace splits by its own `__tensor_flatten__`. To be cut into shards as
well, it needs a row in `_ARRANGEMENTS`.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from orchestrator.engines.plain import Holding, Weight, cut_whole
from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.shard import checksum
from orchestrator.libraries.wrappers import is_dtensor
from orchestrator.state.instances import class_name, find_class
from orchestrator.tensors.devices import dtype_name
from orchestrator.tensors.info import PART
from orchestrator.tensors.regions import Box

KIND = "__kind__"  # among the parts, what `join` needs besides them


class Arrangement(NamedTuple):
    """How the parts of a subclass lie. Those that are not named here have the tensor's shape."""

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
    return hasattr(value, "__tensor_flatten__") and isinstance(value, Tensor)


def split(tensor: Any) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    return parts | {KIND: (*class_name(type(tensor)), context)}


def leaves(tensor: Tensor, prefix: str = "") -> dict[str, Tensor]:
    """Collect the plain tensors that hold a tensor's values, by their paths in it."""
    if not is_composite(tensor):
        return {prefix[:-1]: tensor}
    parts, caches = split(tensor), _caches_of(tensor)
    inner = {n: t for n, t in parts.items() if isinstance(t, Tensor) and n not in caches}
    return {p: leaf for n, t in inner.items() for p, leaf in leaves(t, f"{prefix}{n}.").items()}


def _numbers_in(tensor: Any) -> list[float]:
    """List the floats that a subclass keeps beside its tensors."""
    return [each for each in tree_leaves(tensor.__tensor_flatten__()[1]) if type(each) is float]


def forget_caches(tensor: Any) -> None:
    if is_composite(local := local_of(tensor)):
        for name in _caches_of(local):
            setattr(local, name, None)


def _caches_of(tensor: Tensor) -> tuple[str, ...]:
    layout = arrangement_of(class_name(type(tensor)))
    return layout.caches if layout else ()


def arrangement_of(kind: Any) -> Arrangement | None:
    return _ARRANGEMENTS.get(tuple(kind[:2]))


def join(parts: dict[str, Any], shape: torch.Size, packages: Collection[str]) -> Tensor:
    """Undo `split`. Only a class of `packages` is ever called."""
    module, name, context = parts[KIND]
    kind = find_class(Tensor, module, name)
    if kind.__module__.partition(".")[0] not in packages:
        raise CheckpointError(f"the saved state holds a {module}.{name}, which is not plain data")
    inner = {name: part for name, part in parts.items() if name != KIND}
    strides = torch.empty(shape, device="meta").stride()
    tensor: Tensor = kind.__tensor_unflatten__(inner, context, shape, strides)
    return tensor


def split_subclasses(weights: Iterable[Weight]) -> list[Weight]:
    """Replace each weight of a tensor subclass by the plain tensors that are stored."""
    plain: list[Weight] = []
    for weight in weights:
        if weight.pieces and is_composite(weight.pieces[0][1]):
            plain += _stored_parts(weight)
        else:
            plain.append(weight)
    return plain


def _stored_parts(weight: Weight) -> list[Weight]:
    info, local = weight.info, local_of(weight.member)
    inner = leaves(local)
    if [(each.shape, each.dtype) for each in inner.values()] == [(local.shape, local.dtype)]:
        # A mere wrapper, as for training in float8. It is stored as the plain weight would be.
        pieces = [(at, leaf) for at, view in weight.pieces for leaf in leaves(view).values()]
        return [replace(weight, pieces=pieces)]
    # Nothing says how the parts of a shard lie in those of the whole, and a load cannot set a scale
    # that is a Python number. Either goes into the name, so that only the same finds it.
    regions, numbers = [region for region, _ in weight.pieces], _numbers_in(local)
    is_portable = regions == [Box.whole(info.shape)] and not numbers
    layout = "" if is_portable else layout_name(regions, numbers) + PART
    parts = []
    for path, tensor in inner.items():
        suffix, dtype, shape = PART + layout + path, dtype_name(tensor.dtype), tuple(tensor.shape)
        aliases = tuple(alias + suffix for alias in info.aliases)
        own = info._replace(
            key=info.key + suffix, dtype=dtype, shape=shape, live_dtype=dtype, aliases=aliases
        )
        holding = Holding(shape, tensor, cut_whole, tensor.dtype)
        parts.append(Weight(own, cut_whole(tensor), holding, tensor, weight.is_placed))
    return parts


def layout_name(*facts: object) -> str:
    return f"layout-{checksum(repr(facts).encode())[:12]}"


def local_of(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local
