"""One file for each way of training. `engine_for` tells from a model's objects which it is."""

from torch import nn

from orchestrator.engines import deepspeed
from orchestrator.engines.plain import Engine
from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import is_a


def engine_for(model: nn.Module) -> Engine:
    if not isinstance(model, nn.Module):
        raise CheckpointError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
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
        is_a(tensor, "torch.distributed.tensor", "DTensor") for tensor in tensors
    ):
        from orchestrator.engines.dtensor import DTensorEngine

        return DTensorEngine(model)
    if any(map(deepspeed.is_managed_by_deepspeed, tensors)):
        return deepspeed.PartitionedEngine(model)
    return Engine(model)
