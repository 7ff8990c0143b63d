"""Where megatron-core says that its modules' tensors belong, by their `sharded_state_dict()`."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

from orchestrator.libraries.wrappers import is_a, unwrap
from orchestrator.tensors.derived import Part
from orchestrator.tensors.live import Block, Place
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box, index_at

_MAPPING = "megatron.core.dist_checkpointing.mapping"
# The index of a layer or an expert: `layers.3.`, and `weight3` in a grouped layer.
_INDEX = re.compile(r"(?:^|(?<=\.)|(?<=\.weight)|(?<=\.bias))\d+(?=\.|$)")


def places_in(module: nn.Module) -> Iterator[tuple[Any, Place]]:
    return ((member, _place(name, member, shards)) for name, member, shards in _sharded(module))


def unstack(parts: Sequence[nn.Module], saved: Mapping[str, Readable]) -> dict[str, Readable]:
    """Give the tensors of Megatron's own checkpoint the names that `places_in` uses."""
    found, used = {}, set()
    for name, _, (shard, *_) in (each for part in parts for each in _sharded(part)):
        whole, stacked = saved.get(shard.key), shard.prepend_axis_num
        if whole and whole.shape[:stacked] == tuple(shard.global_shape[:stacked]):
            box = Box.whole(whole.shape)
            for dim, index in enumerate(shard.global_offset[:stacked]):
                box = box.narrow(dim, index, 1)
            found[_whole_name(name, shard)] = Part(whole, box, (*range(stacked, len(box.size)),))
            used.add(shard.key)
    return {name: tensor for name, tensor in saved.items() if name not in used} | found


def _sharded(module: nn.Module) -> Iterator[tuple[str, Any, list[Any]]]:
    for prefix, owner in _owners(module, "") if _MAPPING in sys.modules else ():
        members = dict(owner.named_parameters(prefix[:-1])) | dict(owner.named_buffers(prefix[:-1]))
        for name, entry in owner.sharded_state_dict(prefix=prefix).items():
            # A factory cuts one tensor, such as a gated layer's, into several shards.
            is_factory = is_a(entry, _MAPPING, "ShardedTensorFactory")
            shards = tree_leaves(entry.build()) if is_factory else [entry]
            if name in members and all(is_a(each, _MAPPING, "ShardedTensor") for each in shards):
                yield name, members[name], shards


def _owners(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    if hasattr(module := unwrap(module), "sharded_state_dict"):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _owners(child, f"{prefix}{name}.")


def _place(name: str, tensor: Any, shards: list[Any]) -> Place:
    stacked = shards[0].prepend_axis_num
    blocks = tuple(
        Block(
            Box(
                index_at(shard.data.storage_offset() - tensor.storage_offset(), (*tensor.shape,)),
                (*shard.data.shape,),
            ),
            (*shard.global_offset[stacked:],),
        )
        for shard in shards
    )
    whole_name, shape = _whole_name(name, shards[0]), (*shards[0].global_shape[stacked:],)
    return Place(whole_name) if shape == tensor.shape else Place(whole_name, shape, blocks)


def _whole_name(name: str, shard: Any) -> str:
    """Put into the name the indices along which Megatron stacks layers and experts."""
    indices = [*_INDEX.findall(shard.key), *map(str, shard.global_offset[: shard.prepend_axis_num])]
    if not indices or len(indices) != len(_INDEX.findall(name)):
        return ".".join([shard.key, *indices[len(indices) - shard.prepend_axis_num :]])
    return _INDEX.sub(lambda _: indices.pop(0), name)
