"""Counts parameters."""

from torch import nn

from orchestrator.engines import engine_for
from orchestrator.tensors.info import ParameterCount, count


def count_parameters(model: nn.Module) -> ParameterCount:
    """`.total` and `.trainable` of the whole model, however it is sharded.

    Tied weights count once. Uses no collective, so a single rank may call it.
    """
    weights = engine_for(model).weights("model")
    return count((weight.info.role, weight.info.shape) for weight in weights)
