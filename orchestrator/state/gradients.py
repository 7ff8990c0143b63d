"""The gradients that a save in the middle of gradient accumulation must keep."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from orchestrator.engines.plain import Engine
from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import is_dtensor, walk
from orchestrator.state.accumulation import Accumulation

GRADIENTS = "gradients"


class PendingGradients:
    """Its state is empty between steps, and None if the engine has them out of our reach."""

    def __init__(self, accumulation: Accumulation, engines: Mapping[str, Engine]) -> None:
        self._accumulation, self._engines = accumulation, engines

    def state_dict(self) -> dict[str, Any] | None:
        if not self._accumulation.is_pending():
            return {}
        pending = {name: each for name, each in self._parameters() if each.grad is not None}
        if (
            self._accumulation.is_pending_in_engine()
            or not all(engine.takes_gradients for engine in self._engines.values())
            or not all(map(_has_plain_gradient, pending.values()))
        ):
            return None
        return {name: _local(each.grad).detach() for name, each in pending.items()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._accumulation.discard()
        parameters = dict(self._parameters()) if state else {}
        for name, saved in state.items():
            if name not in parameters or _local(parameters[name]).shape != saved.shape:
                raise CheckpointError(f"{name!r} had a gradient, and is not sharded as it was then")
            parameters[name].grad = gradient = torch.empty_like(parameters[name])
            _local(gradient).copy_(saved)

    def _parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        for model, engine in self._engines.items():
            for prefix, module in walk(engine.module):
                for name, parameter in module.named_parameters(recurse=False):
                    yield f"{model}/{prefix}{name}", parameter


def _has_plain_gradient(parameter: Any) -> bool:
    gradient = parameter.grad
    is_placed_alike = not is_dtensor(gradient) or gradient.placements == parameter.placements
    return is_placed_alike and not gradient.is_sparse and gradient.dtype == parameter.dtype


def _local(tensor: Any) -> Any:
    return tensor.to_local() if is_dtensor(tensor) else tensor
