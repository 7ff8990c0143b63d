"""Counts parameters."""

from collections.abc import Sequence

from torch import nn

from orchestrator.engines import as_module, engine_for
from orchestrator.tensors.info import ParameterCount, count


def count_parameters(model: nn.Module | Sequence[nn.Module]) -> ParameterCount:
    """`.total` and `.trainable` of the whole model, however it is sharded.

    Tied weights count once. Uses no collective, so a single rank may call it, and layers that only
    other ranks have are left out.
    """
    weights = {w.info.key: w for w in engine_for(as_module(model)).weights("model")}.values()
    return count((weight.info.role, weight.info.shape) for weight in weights)
