"""Estimates a rank's snapshot before the first save, so that its memory can be made ready.

The true size is known only once the optimizer has made its state and the coordinator has dealt out
the replicas. If the estimate is too small, the first save makes a larger buffer itself.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from orchestrator.state.module import ModuleState
from orchestrator.tensors import dtypes
from orchestrator.tensors.info import BUFFER, FROZEN, TRAINABLE

_TENSOR_BYTES = 2048  # for its entries in a header, its alignment, and its optimizer's counts
_SPARE = 1.01  # for checksums and uneven shards


@dataclass(frozen=True)
class SizeEstimate:
    trained: float  # bytes of this rank's share of the weights, like the next
    untrained: float
    largest_replica: int  # a rank may be dealt this much more than its share

    @classmethod
    def of(cls, models: Iterable[ModuleState], ranks: int, saves_frozen: bool) -> "SizeEstimate":
        shares = {TRAINABLE: 0.0, FROZEN: 0.0, BUFFER: 0.0}
        largest = 0
        for weight in (weight for model in models for weight in model.weights):
            info, size = weight.info, dtypes.size_of(weight.info.dtype)
            if info.role == FROZEN and not saves_frozen:
                continue
            held = size * sum(prod(region.size) for region, _ in weight.pieces)
            even = held if info.role == BUFFER else size * prod(info.shape) / ranks
            shares[info.role] += min(held, even) + _TENSOR_BYTES
            largest = max(largest, held if held > even * _SPARE else 0)
        return cls(shares[TRAINABLE], shares[FROZEN] + shares[BUFFER], largest)

    def size(self, optimizers: Iterable[Any]) -> int:
        trained = self.trained * (1 + _state_for_each_byte(optimizers))
        return int(_SPARE * (trained + self.untrained)) + self.largest_replica


def _state_for_each_byte(optimizers: Iterable[Any]) -> float:
    """Measure the optimizers' state against their parameters, or guess it before the first step."""
    parameters = state = 0
    for optimizer in optimizers:
        known = {p: s for p, s in getattr(optimizer, "state", {}).items() if isinstance(p, Tensor)}
        for parameter, slots in known.items():
            parameters += _bytes_of(parameter)
            state += sum(
                _bytes_of(t) for t in tree_leaves(slots) if isinstance(t, Tensor) and t.ndim
            )
        for group in () if known else optimizer.param_groups:
            size = sum(_bytes_of(each) for each in group["params"] if each.requires_grad)
            parameters, state = parameters + size, state + size * _moments_of(group)
    return state / parameters if parameters else 0


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()  # a sparse tensor has no `nbytes`


def _moments_of(group: Mapping[str, Any]) -> int:
    """Count the tensors that torch's optimizers keep for each parameter, by their options."""
    further = ("amsgrad", "momentum", "alpha", "centered")
    return 2 * ("betas" in group) + sum(bool(group.get(option)) for option in further)
