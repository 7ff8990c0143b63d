"""A rank's process group, made ready the way torchrun's scripts expect it."""

import dis
import functools
import inspect
import os
import sys
import warnings
from datetime import timedelta
from types import CodeType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from orchestrator.errors import CheckpointError

_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL


def host_store() -> dist.TCPStore:
    """Binding port 0 and keeping the store leaves no moment in which the port could be taken."""
    return dist.TCPStore(os.environ["MASTER_ADDR"], 0, is_master=True, wait_for_workers=False)


def form(on_gpu: bool) -> None:
    backend = "gloo"  # on TPUs too: XLA has collectives of its own
    if on_gpu and torch.cuda.is_available():
        backend = "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    elif on_gpu:
        _refuse_unusable_gpu()
    make_ready(backend, dist.PrefixStore("orchestrator", connect()))  # plain keys are the script's


def _refuse_unusable_gpu() -> None:
    if any(map(os.path.exists, _GPU_DEVICES)):
        built = torch.version.cuda or torch.version.hip
        raise CheckpointError(
            f"a rank was given a GPU that torch {torch.__version__} cannot use. It is built for "
            f"{f'version {built} of CUDA or ROCm' if built else 'the CPU alone'}. Install a torch "
            "that fits the node's driver, or pass accelerator='cpu' (--accelerator cpu)."
        )
    # As one does to try placement.
    warnings.warn("this node declares GPUs but has none, so the rank uses the CPU", stacklevel=1)


def connect() -> dist.TCPStore:
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def make_ready(backend: str, store: dist.Store) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    # NCCL waits in the store for its first collective. torch times only a store of its own making.
    store.set_timeout(dist.default_pg_timeout)
    _ready.offer(dist.group.WORLD)


class _ReadyGroup:
    """Lets a script or a library call `init_process_group`, although there is a group already.

    A plain call replaces ours. Code that first asks `is_initialized()` would skip its call, and
    lose its time-out. So such code is told no. Its call then adjusts our group, which something
    may be using by now.
    """

    def __init__(self) -> None:
        self._group: Any = None
        self._was_denied = self._is_adjusted = False

    def offer(self, group: Any) -> None:
        self._group, self._is_adjusted = group, False

    def install(self) -> None:
        initialize, is_initialized = dist.init_process_group, dist.is_initialized

        @functools.wraps(is_initialized)
        def ask() -> bool:
            is_unclaimed = self._is_current() and not self._is_adjusted
            caller = sys._getframe(1)
            if is_unclaimed and caller.f_lineno <= _last_mention_of_init(caller.f_code):
                self._was_denied = True
                return False
            return is_initialized()

        @functools.wraps(initialize)
        def init_process_group(*arguments: Any, **keywords: Any) -> Any:
            if self._is_current():
                given = inspect.signature(initialize).bind(*arguments, **keywords).arguments
                was_denied, self._was_denied = self._was_denied, False
                if was_denied and self._adjust(given.get("backend"), given.get("timeout")):
                    return None
                dist.barrier()  # no rank may drop the group while another is still connecting
                dist.destroy_process_group()
                self._group = None
            return initialize(*arguments, **keywords)

        dist.is_initialized = ask
        dist.init_process_group = c10d.init_process_group = init_process_group

    def _is_current(self) -> bool:
        return self._group is not None and self._group is dist.group.WORLD

    def _adjust(self, backend: str | None, timeout: timedelta | None) -> bool:
        """False if our group lacks that backend. torch has no public way to do either."""
        if backend and not _libraries_in(backend) <= _libraries_in(dist.get_backend_config()):
            return False
        if backend:  # `get_backend() == "nccl"` is how code tells that it runs on GPUs
            c10d._world.pg_map[self._group] = (dist.Backend(backend), c10d._get_default_store())
        if timeout:
            c10d._set_pg_timeout(timeout, self._group)
            c10d._get_default_store().set_timeout(timeout)
        self._is_adjusted = True
        return True


@functools.cache
def _last_mention_of_init(code: CodeType) -> int:
    """Its line. A question that comes after it cannot be the call's guard."""
    loads = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    places = (each.positions for each in loads if each.argval == "init_process_group")
    return max((place.lineno for place in places if place and place.lineno), default=-1)


def _libraries_in(backend: str) -> set[str]:
    return {part.rpartition(":")[2] for part in backend.lower().split(",")}


_ready = _ReadyGroup()
_ready.install()  # now, for a standby's imports may take the functions by their names
