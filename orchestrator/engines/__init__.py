"""An engine knows how one way of training shards a model. `engine_for` picks a model's engine."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from orchestrator.engines import deepspeed
from orchestrator.engines.plain import Engine, ModelParts
from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import is_a, is_dtensor
from orchestrator.tensors.info import ParameterCount, count


def as_module(model: Any) -> nn.Module:
    """Turn a model, a pipeline stage, or a list of one model's parts into a module."""
    if isinstance(model, list | tuple):
        parts = [as_module(part) for part in model]
        if not parts:
            raise CheckpointError("the list of the model's parts is empty")
        if len(parts) > 1 and any(is_a(part, "deepspeed", "DeepSpeedEngine") for part in parts):
            raise CheckpointError(
                "a DeepSpeed engine cannot be one part of a model; pass several engines as a dict"
            )
        return ModelParts(parts) if len(parts) > 1 else parts[0]
    if is_a(model, "torch.distributed.pipelining.stage", "_PipelineStageBase"):
        model = model.submod
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    return model


def engine_for(model: nn.Module) -> Engine:
    if is_a(model, "deepspeed", "DeepSpeedEngine"):
        return deepspeed.DeepSpeedEngine(model)
    # torch's distributed packages take a second to import, so those engines load on demand.
    if any(is_a(m, "torch.distributed.fsdp", "FullyShardedDataParallel") for m in model.modules()):
        from orchestrator.engines.fsdp1 import Fsdp1Engine

        return Fsdp1Engine(model)
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.device.type == "xla" for tensor in tensors):
        from orchestrator.engines.xla import XlaEngine

        return XlaEngine(model)
    if any(is_a(m, "torch.distributed.fsdp", "FSDPModule") for m in model.modules()) or any(
        map(is_dtensor, tensors)
    ):
        from orchestrator.engines.dtensor import DTensorEngine

        return DTensorEngine(model)
    if any(map(deepspeed.is_managed_by_deepspeed, tensors)):
        return deepspeed.PartitionedEngine(model)
    return Engine(model)


def count_parameters(model: nn.Module | Sequence[nn.Module]) -> ParameterCount:
    """`.total` and `.trainable` of the whole model, however it is sharded.

    Tied weights count once. Uses no collective, so a single rank may call it, and layers that only
    other ranks have are left out.
    """
    weights = {w.info.key: w for w in engine_for(as_module(model)).weights("model")}.values()
    return count((weight.info.role, weight.info.shape) for weight in weights)
