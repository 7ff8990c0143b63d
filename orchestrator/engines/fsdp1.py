"""Defines the engine for FullyShardedDataParallel.

Its public state dict gathers or re-chunks with collectives, so we read the private description of
each flat parameter instead: which weights it holds, and which part of each is on this rank.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from orchestrator.engines.plain import Engine, Holding, cut_span
from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import unwrap
from orchestrator.tensors.info import FROZEN, TRAINABLE
from orchestrator.tensors.live import Place, declared_place


@dataclass
class _FlattenedWeight:
    flat: Any
    index: int

    @property
    def original(self) -> Any:
        return self.flat._params[self.index] if self.flat._params else self.flat

    @property
    def requires_grad(self) -> bool:
        return bool(self.original.requires_grad)


class Fsdp1Engine(Engine):
    is_sharded = True
    takes_gradients = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        units = FullyShardedDataParallel.fsdp_modules(model)
        self._handles: list[Any] = [unit._handle for unit in units if unit._handle]
        self._flattened: dict[nn.Module, dict[str, _FlattenedWeight]] = defaultdict(dict)
        for flat in (handle.flat_param for handle in self._handles):
            for index, (name, module, _) in enumerate(flat._param_infos):
                self._flattened[unwrap(module)][name] = _FlattenedWeight(flat, index)
            for name, module, _, owner_name, owner, _ in flat._shared_param_infos:
                self._flattened[unwrap(module)][name] = self._flattened[unwrap(owner)][owner_name]

    def check_supported(self) -> None:
        if any(any(handle.flat_param._param_extensions) for handle in self._handles):
            raise CheckpointError("FSDP1 over tensor parallelism is not supported; use FSDP2")

    def places_in(self, part: nn.Module) -> Iterator[tuple[Any, Place]]:
        yield from super().places_in(part)
        for member in (m for members in self._flattened.values() for m in members.values()):
            if place := declared_place(member.original):
                yield member, place

    def members(self, module: nn.Module) -> Iterator[tuple[str, Any, str]]:
        flattened = self._flattened.get(module, {})
        for name, member in flattened.items():
            yield name, member, TRAINABLE if member.requires_grad else FROZEN
        for name, tensor, role in super().members(module):
            if name not in flattened and name != "_flat_param":
                yield name, tensor, role

    def hold(self, tensor: Any) -> Holding:
        if not isinstance(tensor, _FlattenedWeight):
            return super().hold(tensor)
        flat, index = tensor.flat, tensor.index
        shape, place = tuple(flat._shapes[index]), flat._shard_param_infos[index]
        shard = getattr(flat, "_local_shard", flat).detach()  # set by the first forward
        start, offset = place.intra_param_start_idx or 0, place.offset_in_shard or 0
        length = place.numel_in_shard or 0
        if flat._params is None:
            return Holding(shape, flat, cut_span(start, length, offset), shard.dtype, shard)
        values = shard[offset : offset + length]
        return Holding(shape, flat._params[index], cut_span(start, length, 0), shard.dtype, values)

    def after_load(self) -> None:
        # After a forward with no backward, FSDP keeps gathered weights and would use them again.
        for handle in self._handles:
            if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_full_param_padded"):
                handle.reshard(free_unsharded_flat_param=True)
