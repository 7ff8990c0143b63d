"""Defines the engine for torch_xla: plain, SPMD and FSDP. Its pieces are views of a `Mirror`.

Which rank holds what comes from the tensors alone, never from XLA's ordinals or its "master".
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch_xla import runtime

from orchestrator.engines.plain import Engine, Holding, cut_span, cut_whole
from orchestrator.libraries.wrappers import is_a, unwrap
from orchestrator.tensors.info import FROZEN, TRAINABLE
from orchestrator.tensors.live import Pieces
from orchestrator.tensors.regions import Shape
from orchestrator.tensors.xla_mirror import Mirror


@dataclass
class _ShardedWeight:
    """A weight under FSDP. The ranks' equal shards, end to end, hold it from `offset` on."""

    shard: nn.Parameter
    rank: int
    shape: Shape
    offset: int

    @property
    def requires_grad(self) -> bool:
        return self.shard.requires_grad


class XlaEngine(Engine):
    is_lazy = True
    takes_gradients = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        fsdp = ("torch_xla.distributed.fsdp", "XlaFullyShardedDataParallel")
        self._units: list[Any] = [module for module in model.modules() if is_a(module, *fsdp)]
        self._members: dict[nn.Module, dict[str, _ShardedWeight]] = defaultdict(dict)
        self._mirror: Mirror | None = None
        for unit in self._units:
            self._add_members(unit)
        self.is_sharded = dist.is_initialized() and bool(self._units or runtime.is_spmd())

    def members(self, module: nn.Module) -> Iterator[tuple[str, Any, str]]:
        sharded = self._members.get(module, {})
        for name, member in sharded.items():
            yield name, member, TRAINABLE if member.requires_grad else FROZEN
        yield from (found for found in super().members(module) if found[0] not in sharded)

    def hold(self, tensor: Any) -> Holding:
        holder = _holder(tensor)
        if holder.device.type != "xla":
            return super().hold(tensor)
        cut = partial(self._cut, holder)
        if not isinstance(tensor, _ShardedWeight):
            return Holding(tuple(tensor.shape), holder, cut, holder.dtype, cut_statistic=cut)
        first = tensor.rank * holder.numel() - tensor.offset  # of the shard, counted in the weight
        start, stop = max(first, 0), min(first + holder.numel(), prod(tensor.shape))
        span = cut_span(start, stop - start, start - first)

        def cut_member(shard: Tensor) -> Pieces:
            return [piece for _, host in cut(shard) for piece in span(host)]

        return Holding(tensor.shape, holder, cut_member, holder.dtype, cut_statistic=cut)

    def fetch(self, state_of: Callable[[Tensor], Iterable[object]]) -> None:
        found = (member for part in self.parts for member in self._members_in(part))
        holders = [_holder(tensor) for _, tensor, _ in found]
        state = [value for holder in holders for value in state_of(holder)]
        tensors = {id(t): t for t in (*holders, *state) if isinstance(t, Tensor)}
        self._mirror = Mirror([t for t in tensors.values() if t.device.type == "xla"])

    def drop_host_copies(self) -> None:
        self._mirror = None

    def after_load(self) -> None:
        assert self._mirror
        self._mirror.write_back()
        for unit in self._units:  # after a forward with no backward, it would reuse old weights
            for gathered in unit.full_params:
                gathered._has_full_param = False

    def _cut(self, weight: Tensor, tensor: Tensor) -> Pieces:
        if tensor.device.type != "xla":
            return cut_whole(tensor)
        return self._mirror.pieces(tensor, like=weight) if self._mirror else []

    def _add_members(self, unit: Any) -> None:
        """Read a unit's weights from its private tables, as wrappers garble the public names."""
        ties = list(unit.shared_full_param_infos)
        for (_, owner, name), shard in zip(unit.full_param_infos, unit.sharded_params, strict=True):
            places = [(owner, name, shard._orig_size)]
            if owner is unit.module:  # one flat parameter stands for many
                flat = owner.flat_params[owner.flat_param_names.index(name)]
                infos = zip(flat._param_infos, flat._param_shapes, strict=True)
                places = [(module, member, shape) for (_, module, member), shape in infos]
                ties += flat._shared_param_infos
            offset = 0
            for module, member, shape in places:
                self._members[unwrap(module)][member] = _ShardedWeight(
                    shard, unit.rank, (*shape,), offset
                )
                offset += prod(shape)
        for *_, module, name, owner, owner_name in ties:
            self._members[unwrap(module)][name] = self._members[unwrap(owner)][owner_name]


def _holder(member: Any) -> Tensor:
    holder: Tensor = member.shard if isinstance(member, _ShardedWeight) else member
    return holder
