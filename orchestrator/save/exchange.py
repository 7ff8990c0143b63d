"""Moves bytes between ranks over the default process group, whichever back ends that has."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.streams import accelerators_of, is_accelerator

_TAG = 0x0C4E  # keeps our messages apart from those of a pipeline


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first() -> bool:
    return dist.get_rank() == 0


def send_to(receivers: Collection[int], message: Array, model: Sequence[Tensor]) -> list[Array]:
    """Give each receiver the messages of all ranks, in order. Other ranks get an empty list.

    torch's `gather` would pad all messages to the longest, and one rank may hold nearly all.
    """
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    with _channel(model) as (group, device):
        sizes = torch.empty(len(ranks), dtype=torch.int64, device=device)
        dist.all_gather([*sizes.split(1)], torch.tensor([len(message)], device=device), group)
        own, others = torch.from_numpy(message).to(device), [r for r in receivers if r != rank]
        moves = [dist.P2POp(dist.isend, own, other, group, _TAG) for other in others]
        lengths = sizes.tolist() if rank in receivers else []
        received = torch.empty(sum(lengths), dtype=torch.uint8, device=device)
        for sender, part in enumerate(received.split(lengths)):
            if sender == rank:
                part.copy_(own)
            else:
                moves.append(dist.P2POp(dist.irecv, part, sender, group, _TAG))
        for move in dist.batch_isend_irecv(moves):
            move.wait()
        return [part.numpy() for part in received.cpu().split(lengths)]


def broadcast(message: bytes, model: Sequence[Tensor]) -> bytes:
    """Give every rank the message of rank 0."""
    with _channel(model) as (group, device):
        dist.broadcast(size := torch.tensor([len(message)], device=device), 0, group)
        padded = np.frombuffer(bytearray(message.ljust(int(size))), np.uint8)
        dist.broadcast(buffer := torch.from_numpy(padded).to(device), 0, group)
        return buffer.cpu().numpy().tobytes()


@contextmanager
def _channel(model: Sequence[Tensor]) -> Iterator[tuple[Any, torch.device]]:
    """Choose a group, and the device of its buffers: the host if possible, or the model's GPU."""
    world: Any = dist.group.WORLD
    kinds = [each.partition(":")[0] for each in dist.get_backend_config().split(",")]
    if "cpu" in kinds or not is_accelerator(torch.device(kinds[0])):
        yield world if "cpu" in kinds else _gloo_beside(world), torch.device("cpu")
        return
    module = torch.get_device_module(kinds[0])
    # Only a model that is offloaded as a whole does not tell which GPU is this rank's.
    gpu = world.bound_device_id or next(iter(accelerators_of(model)), None)
    gpu = gpu or torch.device(kinds[0], module.current_device())
    with module.device(gpu):  # NCCL's sends go by the current device
        yield world, gpu


@cache
def _gloo_beside(world: Any) -> Any:
    """Make a group for the host, since XLA's back end would compile a graph for each size."""
    return dist.new_group(backend="gloo")
