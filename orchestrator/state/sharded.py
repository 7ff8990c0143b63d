"""Takes the sharded tensors out of a state dict, so that they are saved as pieces like weights."""

from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any

import torch
import torch.distributed as dist

from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import is_dtensor, is_sharded
from orchestrator.state.codec import Sharded
from orchestrator.tensors.devices import dtype_name
from orchestrator.tensors.info import SHARDED, TensorInfo
from orchestrator.tensors.live import LiveTensor, Pieces
from orchestrator.tensors.regions import Box

CONTAINERS = (dict, list, tuple)
_DEEPEST = 16  # which also ends the search in a container that holds itself


def may_be_sharded() -> bool:
    return dist.is_available() and dist.is_initialized()


def take_out(entry: str, state: Any) -> tuple[Any, list[LiveTensor]]:
    """Return the state with a marker in place of each sharded tensor, and those tensors."""
    component, tensors = f"state.{entry.removeprefix('state/').replace('/', '.')}", []

    def marked(value: Any, path: tuple[object, ...]) -> Any:
        if not is_sharded(value):
            inner = ((key, marked(each, (*path, key))) for key, each in children(value, len(path)))
            return with_items(value, inner)
        key, dtype = f"{component}/{'.'.join(map(str, path))}", dtype_name(value.dtype)
        info = TensorInfo(key, SHARDED, dtype, tuple(value.shape), dtype)
        tensors.append(LiveTensor(info, pieces_of(key, value)))
        return Sharded(key)

    state = marked(state, ()) if may_be_sharded() else state
    for key, count in Counter(each.info.key for each in tensors).most_common(1):
        if count > 1:
            raise CheckpointError(f"the keys of two sharded tensors both spell {key!r}; rename one")
    return state, tensors


@torch.no_grad()
def pieces_of(name: str, tensor: Any) -> Pieces:
    if not is_dtensor(tensor):
        shards = ((each.metadata, each.tensor) for each in tensor.local_shards())
        return [(Box((*at.shard_offsets,), (*at.shard_sizes,)), t) for at, t in shards if t.numel()]
    from orchestrator.engines.dtensor import cut_dtensor  # which takes a second to import

    try:
        return cut_dtensor(tensor)
    except CheckpointError as error:
        raise CheckpointError(f"cannot checkpoint {name!r}: {error}") from None


def holds_sharded(value: Any, depth: int = 0) -> bool:
    """Whether a sharded tensor, or the marker of one, lies somewhere in the value."""
    inside = (holds_sharded(each, depth + 1) for _, each in children(value, depth))
    return isinstance(value, Sharded) or is_sharded(value) or any(inside)


def children(value: Any, depth: int = 0) -> Iterator[tuple[Any, Any]]:
    """Yield a container's items with their keys, except for plain numbers and text."""
    if isinstance(value, CONTAINERS) and depth < _DEEPEST:
        items = dict.items(value) if isinstance(value, dict) else enumerate(value)
        yield from (item for item in items if not isinstance(item[1], int | float | str))


def with_items(container: Any, items: Iterable[tuple[Any, Any]]) -> Any:
    """Return the container or, if some of the items are new, a copy of it with those."""
    if not (new := {key: value for key, value in items if value is not container[key]}):
        return container
    if isinstance(container, tuple):
        return tuple.__new__(type(container), (new.get(*each) for each in enumerate(container)))
    copied = copy(container)
    for key, value in new.items():
        copied[key] = value
    return copied
