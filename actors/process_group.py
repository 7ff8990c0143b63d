"""A rank's process group, made ready the way torchrun's scripts expect it."""

import functools
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist

_ours: list[Any] = []  # the group that `form` has made, until a script's own replaces it


def host_store() -> dist.TCPStore:
    """Binding port 0 and keeping the store leaves no moment in which the port could be taken."""
    return dist.TCPStore(os.environ["MASTER_ADDR"], 0, is_master=True, wait_for_workers=False)


def form(on_gpu: bool) -> None:
    backend = "gloo"  # on TPUs too: XLA has collectives of its own
    if on_gpu and torch.cuda.is_available():
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    elif on_gpu:
        warnings.warn("this rank was given a GPU, but its torch cannot use CUDA", stacklevel=1)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("orchestrator", store),  # leaves the plain keys to the script
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    _ours.append(dist.group.WORLD)


def _allow_second_init() -> None:
    """torch refuses a second `init_process_group`. A script's own call replaces our group."""
    original = dist.init_process_group

    @functools.wraps(original)
    def init_process_group(*arguments: Any, **keywords: Any) -> Any:
        if _ours and _ours.pop() is dist.group.WORLD:
            dist.barrier()  # no rank may drop the group while another is still connecting to it
            dist.destroy_process_group()
        return original(*arguments, **keywords)

    dist.init_process_group = dist.distributed_c10d.init_process_group = init_process_group


_allow_second_init()  # now, for a standby's imports may take the function by its name
