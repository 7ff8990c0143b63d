"""What some libraries' optimizers do not say of themselves."""

import math
from typing import Any

from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import is_a


def inner_optimizer(optimizer: Any) -> Any:
    """Itself, unless it deals the parameters out among the ranks, each with an optimizer."""
    if not is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return optimizer
    if optimizer._overlap_with_ddp:
        raise CheckpointError(
            "a ZeroRedundancyOptimizer with overlap_with_ddp=True has no state dict. Turn that off."
        )
    return optimizer.optim


def quantizes_state(optimizer: Any) -> bool:
    if is_a(optimizer, "bitsandbytes.optim.optimizer", "Optimizer8bit"):
        return bool(optimizer.args.optim_bits == 8)
    return is_a(optimizer, "torchao.optim.adam", "_AdamBase") and optimizer.block_size < math.inf
