"""A rank's dealings with torch: its device, its store, and the ready process group of `launch`."""

import os
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module

import psutil
import torch
import torch.distributed as dist

from orchestrator.control.liveness import is_loopback
from orchestrator.control.rpc import allow_connections_of
from orchestrator.errors import CheckpointError, UnusableAccelerator

_OR_CPU = "To train on the CPU, pass accelerator='cpu' (--accelerator cpu)."


def host_store(port: int) -> dist.TCPStore:
    """With port 0, it takes a free one."""
    host, listener = os.environ["MASTER_ADDR"], None
    allow_connections_of(int(os.environ["WORLD_SIZE"]))
    if is_loopback(host):  # torch itself would listen on every interface
        server = socket.create_server((host, port))
        port, listener = server.getsockname()[1], server.detach()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
    )


def reserve_port() -> socket.socket:
    """Holds a port for the next attempt's store, so that the standbys can know it."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # a forked child may linger
    reserved.bind(("", 0))
    return reserved


def select_interface(address: str) -> None:
    """Have the group use the interface with Ray's address for this node, where its own would fail.

    gloo goes by the host's name, which Debian resolves to 127.0.1.1. And a job that runs on
    loopback should open no port to the network.
    """
    interfaces = {a.address: name for name, own in psutil.net_if_addrs().items() for a in own}
    with suppress(OSError):
        by_name = socket.gethostbyname(socket.gethostname())
        if by_name in interfaces and not (is_loopback(by_name) or is_loopback(address)):
            return
    if address in interfaces:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interfaces[address])
        if is_loopback(address):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interfaces[address])


def select_device(resources: Collection[str]) -> str:
    """Make the rank's GPU the current one, and return the back end for a process group."""
    if "TPU" in resources and (chosen := os.environ["PJRT_DEVICE"]) != "TPU":
        raise UnusableAccelerator(
            f"{socket.gethostname()} has PJRT_DEVICE={chosen}, so torch_xla would not use its "
            f"TPUs. Unset that where Ray starts, and check that libtpu is installed. {_OR_CPU}"
        )
    if "GPU" not in resources:
        return "gloo"  # on TPUs too: XLA has collectives of its own
    device = _usable_gpu()
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    backend = dist.get_default_backend_for_device(device)
    has_its_own = backend != "gloo" and dist.is_backend_available(backend)
    return f"cpu:gloo,{device.type}:{backend}" if has_its_own else "gloo"


def _usable_gpu() -> torch.device:
    """Return the kind of GPU that torch has, if it has one for each rank of this node."""
    device, wanted = torch.accelerator.current_accelerator(), int(os.environ["LOCAL_WORLD_SIZE"])
    found = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    if device and found >= wanted:
        return device
    fault = (
        f"It finds {found} where Ray has given out {wanted}. Check the node's driver, that its "
        "container has the GPUs, and Ray's --num-gpus."
        if device
        else "It is built for the CPU alone. Install a torch that fits the node's driver."
    )
    raise UnusableAccelerator(
        f"a rank on {socket.gethostname()} was given a GPU that torch {torch.__version__} cannot "
        f"use. {fault} {_OR_CPU}"
    )


def form(backend: str) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    connected = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore("orchestrator", connected)  # plain keys are for the function's own
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    # NCCL waits in the store for its first collective. torch times only a store of its own making.
    store.set_timeout(dist.default_pg_timeout)


def add_next_step(error: BaseException, is_formed: bool) -> None:
    """Say what to do if this is torch's error for a missing or a second process group."""
    if is_formed and "initialize the default process group twice" in str(error):
        error.add_note(
            "launch() has made the process group already. Leave this call out or, for a group "
            "with other arguments, call torch.distributed.destroy_process_group() before it."
        )
    if not is_formed and "Default process group has not been initialized" in str(error):
        error.add_note(
            "Like torchrun, `orchestrator run` leaves the process group to the script. Add this "
            "line before the model is built: torch.distributed.init_process_group()"
        )


class StandbyGuard:
    """Keeps a standby's imports from the GPU and the process group, which are the running rank's.

    torch has a hook for each: the calls that it queues until a GPU starts, and its rendezvous.
    """

    def __init__(self) -> None:
        self.refusal: str | None = None
        self._is_refusing = False
        for kind in (torch.cuda, torch.xpu):  # ROCm goes by the name of CUDA
            kind._lazy_call(partial(self._refuse, "it uses the GPU"))

    @contextmanager
    def refusing(self) -> Iterator[None]:
        handlers = import_module("torch.distributed.rendezvous")._rendezvous_handlers
        usual = dict(handlers)
        handlers.update(dict.fromkeys(usual, partial(self._refuse, "it makes a process group")))
        self._is_refusing = True
        try:
            yield
        finally:
            self._is_refusing = False
            handlers.update(usual)

    def _refuse(self, reason: str, *_: object, **__: object) -> None:
        if self._is_refusing:
            self.refusal = reason
            raise CheckpointError(reason)
