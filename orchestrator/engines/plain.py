"""Plain modules and DDP, and the interface that the other engines refine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import is_a, unwrap, walk, without_unloaded_peft
from orchestrator.tensors.devices import dtype_name
from orchestrator.tensors.info import BUFFER, FROZEN, TRAINABLE, TensorInfo
from orchestrator.tensors.live import LiveTensor, Pieces
from orchestrator.tensors.regions import Box, Shape, Span


def cut_whole(tensor: Tensor) -> Pieces:
    return [(Box.whole(tuple(tensor.shape)), tensor)]


@dataclass
class Holding:
    """How this rank holds a weight.

    `holder` has the values and is what the optimizer steps: the parameter itself, or a flat
    buffer of many. `cut` finds the weight's pieces in it, or in any tensor laid out like it.
    """

    shape: Shape
    holder: Tensor
    cut: Callable[[Tensor], Pieces]
    live_dtype: torch.dtype
    values: Tensor | None = None  # where the values are, if not in `holder`
    cut_statistic: Callable[[Tensor], Pieces] = cut_whole  # for optimizer state of another shape


@dataclass
class Weight(LiveTensor):
    holding: Holding
    member: Any  # the parameter or buffer, or what stands for it where the engine has flattened it

    @property
    def is_live(self) -> bool:
        """Whether the module's own tensor has the values, so that loading into that is enough."""
        return self.holding.holder is self.member and self.holding.shape == self.member.shape


def cut_span(start: int, length: int, offset: int) -> Callable[[Tensor], Pieces]:
    """`length` elements of a weight from `start` on, lying at `offset` in a flat buffer."""
    if length <= 0:
        return lambda flat: []
    span = Span(start, start + length)
    return lambda flat: [(span, flat.view(-1)[offset : offset + length])]


class Engine:
    is_sharded = False  # whether a rank may lack part of a weight; the same on every rank
    is_lazy = False  # whether all ranks must `fetch` before any has pieces

    def __init__(self, model: nn.Module) -> None:
        self._module = unwrap(model)

    @property
    def module(self) -> nn.Module:
        return without_unloaded_peft(self._module)

    @torch.no_grad()
    def weights(self, component: str) -> list[Weight]:
        """Parameters and persistent buffers. Only one object under several names is a tie."""
        found: dict[int, tuple[Any, str, list[str]]] = {}
        for prefix, module in walk(self.module):
            for name, tensor, role in self.members(module):
                found.setdefault(id(tensor), (tensor, role, []))[2].append(prefix + name)
        weights = []
        for tensor, role, (name, *aliases) in found.values():
            try:
                if nn.parameter.is_lazy(tensor):
                    raise CheckpointError(
                        "its lazy module is not initialised. Run one forward pass first."
                    )
                holding = self.hold(tensor)
                values = holding.holder if holding.values is None else holding.values
                dtype, live_dtype = dtype_name(values.dtype), dtype_name(holding.live_dtype)
                key = f"{component}/{name}"
                info = TensorInfo(key, role, dtype, holding.shape, live_dtype, tuple(aliases))
                weights.append(Weight(info, holding.cut(values), holding, tensor))
            except CheckpointError as error:
                raise CheckpointError(f"cannot checkpoint {name!r}: {error}") from None
        return weights

    def members(self, module: nn.Module) -> Iterator[tuple[str, Any, str]]:
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield name, parameter, TRAINABLE if parameter.requires_grad else FROZEN
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield name, buffer, BUFFER

    def hold(self, tensor: Any) -> Holding:
        return Holding(tuple(tensor.shape), tensor, cut_whole, tensor.dtype)

    def check_supported(self) -> None:
        """Refuse, by name, a set-up that could not be saved rightly."""
        for prefix, module in walk(self.module):
            # Their `load_state_dict` does not take back all that their `state_dict` gives.
            if any(
                is_a(module, "bitsandbytes.nn", name) for name in ("Linear4bit", "Linear8bitLt")
            ):
                raise CheckpointError(
                    f"{type(module).__name__} at {prefix.rstrip('.')!r} is quantized, which is "
                    "not supported."
                )

    def own_optimizer(self) -> Optimizer | None:
        return None

    def own_scheduler(self) -> Any:
        return None

    def is_own_optimizer(self, optimizer: object) -> bool:
        return False

    def holders_by_group(self, optimizer: Optimizer) -> list[list[Tensor]]:
        return [group["params"] for group in optimizer.param_groups]

    def trained_by(self, optimizer: Optimizer) -> Iterable[Tensor]:
        """The parameters that the optimizer was given."""
        return (tensor for group in optimizer.param_groups for tensor in group["params"])

    def for_part(self, module: nn.Module) -> "Engine | None":
        """An engine for further parameters that this one manages, if they need one like it."""
        return None

    def fetch(self, state_of: Callable[[Tensor], Iterable[object]]) -> None:
        """Bring the weights, and the optimizers' state of each holder, within reach."""

    def drop_host_copies(self) -> None:
        """Forget what was fetched."""

    def after_optimizer_load(self) -> None:
        """Follows `after_load`."""

    def after_load(self) -> None:
        """Bring whatever derives from the loaded pieces up to date. May use collectives."""

    def state_dict(self) -> dict[str, Any]:
        """The engine's own, such as counters."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state` may come from another kind of engine."""
