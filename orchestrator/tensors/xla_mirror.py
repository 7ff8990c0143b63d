"""Host copies of XLA tensors, whose own memory cannot be read or written.

torch_xla's public calls move one tensor at a time, or end the step and so advance the RNG. This
file is the one place that uses its private bindings.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import torch
import torch_xla
from torch import Tensor
from torch_xla import _XLAC
from torch_xla.core import xla_model
from torch_xla.distributed.spmd import ShardingType

from orchestrator.tensors.live import Pieces
from orchestrator.tensors.regions import Box

_CUT_UP = (ShardingType.TILED, ShardingType.PARTIAL)


@dataclass
class _HostCopy:
    tensor: Tensor
    like: Tensor  # whose sharding it must have on the device
    blocks: dict[Box, Tensor]  # each as its device holds it, with padding at the far ends
    devices: dict[str, Box]  # empty for a tensor that is whole on each device


class Mirror:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """Run whatever is pending for `tensors`, and fetch this host's shards together."""
        if tensors:
            _XLAC._xla_sync_multi(list(tensors), devices=[], wait=True, sync_xla_data=False)
        xla_model.wait_device_ops()
        cut_up = [t for t in tensors if _XLAC._get_xla_sharding_type(t) in _CUT_UP]
        whole = [t for t in tensors if _XLAC._get_xla_sharding_type(t) not in _CUT_UP]
        self._copies = {
            id(tensor): _HostCopy(
                tensor, tensor, {Box.whole(tuple(tensor.shape)): host.detach()}, {}
            )
            for tensor, host in zip(whole, _XLAC._xla_get_cpu_tensors(whole), strict=True)
        }
        if not cut_up:
            return
        shards, places = _XLAC._get_local_shards, _XLAC._get_local_shard_replica_and_indices
        for tensor, data, where in zip(cut_up, shards(cut_up), places(cut_up), strict=True):
            copy = self._copies[id(tensor)] = _HostCopy(tensor, tensor, {}, {})
            for (block, device), (_, slices) in zip(data, where, strict=True):
                box = Box(tuple(s.start for s in slices), tuple(s.stop - s.start for s in slices))
                copy.blocks.setdefault(box, block.detach())
                copy.devices[device] = box

    def pieces(self, tensor: Tensor, like: Tensor) -> Pieces:
        """Return host pieces. A tensor not fetched is new optimizer state, sharded as `like`."""
        if id(tensor) not in self._copies:
            model = self._copies[id(like)]
            blocks = {
                box: torch.zeros_like(b, dtype=tensor.dtype) for box, b in model.blocks.items()
            }
            self._copies[id(tensor)] = replace(model, tensor=tensor, blocks=blocks)
        return [
            (box, block[tuple(slice(size) for size in box.size)])
            for box, block in self._copies[id(tensor)].blocks.items()
            if prod(box.size) or not tensor.numel()
        ]

    @torch.no_grad()
    def write_back(self) -> None:
        for copy in self._copies.values():
            is_marked = _XLAC._get_xla_sharding_type(copy.like) not in (None, ShardingType.UNKNOWN)
            sharding = _XLAC._get_xla_op_sharding(copy.like) if is_marked else None
            if not copy.devices:
                (whole,) = copy.blocks.values()
                copy.tensor.copy_(whole)  # which drops any sharding
            if is_marked and (not copy.devices or copy.tensor is not copy.like):
                _XLAC._xla_mark_sharding(copy.tensor, sharding)
            if copy.devices:
                blocks = [copy.blocks[box] for box in copy.devices.values()]
                _XLAC._load_local_shards(copy.tensor, blocks, list(copy.devices))
        seed = xla_model.get_rng_state()
        torch_xla.sync()
        xla_model.set_rng_state(seed)
