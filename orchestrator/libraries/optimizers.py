"""What some optimizers keep outside `state`: inner optimizers, and copies of the weights.

Their next step writes such a copy over the weight, so each copy has to follow a restore.
"""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import is_a, is_dtensor

MASTER_SLOT = "master_param"  # Transformer Engine's name for a weight in full precision


def is_offloading(optimizer: object) -> bool:
    return is_a(optimizer, "torchao.optim", "CPUOffloadOptimizer")


def inner_optimizers(optimizer: Any) -> list[Any]:
    """List the optimizers that do this one's steps on this rank, in the order of its groups."""
    if is_offloading(optimizer):  # one for the small parameters, and one for each of the others
        return [*filter(None, [optimizer.d_opt]), *optimizer.optim_dict.values()]
    if not is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return [optimizer]
    if optimizer._overlap_with_ddp:
        raise CheckpointError(
            "a ZeroRedundancyOptimizer with overlap_with_ddp=True has no state dict. Turn that off."
        )
    return [optimizer.optim]


def offloaded_parameters(optimizer: Any) -> dict[int, Tensor]:
    """Map the id of each host copy that the optimizer steps to the parameter that it stands for."""
    copies = optimizer.param_d2h_map if is_offloading(optimizer) else {}
    return {id(copy): parameter for parameter, copy in copies.items()}


def has_queued_gradients(optimizer: Any) -> bool:
    """Whether an offloading optimizer may have gradients for its next step.

    Its `zero_grad` leaves the queue alone. Where `offload_gradients` has taken the large
    parameters' gradients away, those of the small ones tell, if it has any.
    """
    return any(each.grad is not None or not optimizer.d_opt for each in optimizer.queue)


def queue_gradients(optimizer: Any) -> None:
    """Hand an offloading optimizer the parameters' gradients, as its hooks do in a backward."""
    for parameter, copy in optimizer.param_d2h_map.items():
        if parameter.grad is not None:
            copy.grad.copy_(parameter.grad)
            optimizer.queue[parameter] = optimizer.stream.record_event()


def hidden_masters(optimizer: Any) -> dict[int, Tensor]:
    """Find the masters that apex's FusedAdam leaves out of its state dict, by parameter's id."""
    masters = _apex_masters(optimizer)  # which it uses for fp16, and not for bf16
    return {id(each): master for each, master in masters if each.dtype is torch.float16}


def has_master_slots(optimizer: Any) -> bool:
    """Whether each parameter's state holds a master, as in Transformer Engine's FusedAdam."""
    is_fused = any(kind.__name__ == "FusedAdam" for kind in type(optimizer).__mro__)
    has_masters = bool(is_fused and getattr(optimizer, "master_weights", False))
    return has_masters and not hasattr(optimizer, "param_groups_master")


def master_dtypes(optimizer: Any, parameters: Iterable[Tensor]) -> list[torch.dtype | None]:
    """Give the dtype in which the optimizer takes each parameter's master, or None for none."""
    if has_master_slots(optimizer):
        return [_master_dtype(optimizer, parameter) for parameter in parameters]
    hidden = hidden_masters(optimizer)
    return [torch.float32 if id(parameter) in hidden else None for parameter in parameters]


def new_master(optimizer: Any, parameter: Tensor) -> Tensor:
    """Make the master that Transformer Engine's FusedAdam would begin with."""
    if (dtype := _master_dtype(optimizer, parameter)) is torch.int16:
        return torch.zeros_like(parameter, dtype=dtype)
    return parameter.detach().to(dtype, copy=True)


@torch.no_grad()
def refresh_copies(optimizer: Any, loaded: Container[int]) -> None:
    """Make the optimizer's copies of the parameters whose ids are in `loaded` equal to those."""
    copies = [*optimizer.param_d2h_map.items()] if is_offloading(optimizer) else []
    for inner in inner_optimizers(optimizer):
        copies += _apex_masters(inner)
        for parameter, slots in inner.state.items() if has_master_slots(inner) else ():
            if id(parameter) in loaded and MASTER_SLOT in slots:
                master: Any = new_master(inner, parameter)
                if master.dtype is slots[MASTER_SLOT].dtype:
                    slots[MASTER_SLOT].copy_(master)
                else:  # it is kept in fp16, with a scale
                    local = master.to_local() if is_dtensor(master) else master
                    inner.set_scaled_state(parameter, MASTER_SLOT, local)
    for parameter, copy in copies:
        if id(parameter) in loaded:
            copy.copy_(parameter)


def _master_dtype(optimizer: Any, parameter: Tensor) -> torch.dtype:
    """Give int16 where a master holds only the bits that bf16 lacks."""
    has_remainders = getattr(optimizer, "store_param_remainders", False)
    return torch.int16 if has_remainders and parameter.dtype is torch.bfloat16 else torch.float32


def _apex_masters(optimizer: Any) -> Iterator[tuple[Tensor, Tensor]]:
    masters = vars(optimizer).get("param_groups_master", ())
    for group, own in zip(optimizer.param_groups, masters, strict=False):
        pairs = zip(group["params"], own["params"], strict=False)
        yield from (pair for pair in pairs if pair[1] is not None)
