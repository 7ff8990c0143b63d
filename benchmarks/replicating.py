"""A snapshot's copy to the next node, beside plain TCP between the same two hosts.

Both hosts send and receive at once, as in a ring. Each holds 256 MiB for each of its ranks.
"""

import functools
import socket
import time

import several_hosts

if __name__ == "__main__":
    several_hosts.enter()

import torch
import torch.distributed as dist
from measuring import MIB, ROUNDS, Report, Stopwatch, scratch, sized
from nodes import cluster_in

import orchestrator
from orchestrator.save.local import LocalRequest
from orchestrator.save.memory import MemoryRequest
from orchestrator.util.threads import spawn

RANK_BYTES = sized(256, 1) * MIB
LINKS = {"unlimited": None, "at 2 Gbit/s": 250e6}  # this machine's cores limit the first


def exchange_plainly(connections, data, into):
    """One connection each way for each rank, from and into memory that is warm."""
    sending = spawn(lambda: connections[0].sendall(data))
    while into:
        into = into[connections[1].recv_into(into, 0, socket.MSG_WAITALL) :]
    sending.result()


def connect_to_the_other_host():
    rank, size = dist.get_rank(), dist.get_world_size()
    with socket.create_server((socket.gethostbyname(socket.gethostname()), 0)) as server:
        dist.all_gather_object(addresses := [None] * size, server.getsockname())
        return socket.create_connection(addresses[(rank + size // 2) % size]), server.accept()[0]


def timed(method, laps):
    @functools.wraps(method)
    def call(*arguments):
        began = time.perf_counter()
        assert method(*arguments) is None
        laps.append(time.perf_counter() - began)

    return call


def time_copies(folder):
    """Return the bytes a second that reach each host."""
    rank, size, watch, laps = dist.get_rank(), dist.get_world_size(), Stopwatch(), []
    LocalRequest.copy_from_neighbour = timed(LocalRequest.copy_from_neighbour, laps)
    MemoryRequest.copy_to_peer = timed(MemoryRequest.copy_to_peer, laps)
    model = torch.nn.ParameterDict({f"of_{rank}": torch.rand(RANK_BYTES // 4)})
    connections, into = connect_to_the_other_host(), memoryview(bytearray(RANK_BYTES))
    places = {"memory": None, "/dev/shm": "/dev/shm/snapshots", "disk": folder.parent / "local"}
    for name, path in places.items():
        with orchestrator.Checkpointer(folder / name.strip("/"), model, snapshot_path=path) as own:
            for step in range(ROUNDS + 2):
                model[f"of_{rank}"].data += 1
                watch.start()
                exchange_plainly(connections, model[f"of_{rank}"].detach().numpy(), into)
                watch.lap(f"plain, {name}")
                dist.barrier()
                own.snapshot(step).wait()
                watch.add(name, laps.pop() if laps else 0)
    return {name: size // 2 * RANK_BYTES / took for name, took in watch.medians().items()}


if __name__ == "__main__":
    report = Report()
    with scratch() as home, cluster_in(home) as nodes:
        for ranks in sized((1, 2), (1,)):
            hosts = nodes.add_several(2, num_cpus=ranks)
            for link, limit in [*LINKS.items()][sized(0, 1) :]:
                for host in hosts if limit else ():
                    host.throttle(limit)
                speeds = orchestrator.launch(
                    time_copies, home / f"run-{ranks}-{limit}", ranks=2 * ranks
                )[0]
                for name in ("memory", "/dev/shm", "disk"):
                    ours, plain = speeds[name], speeds[f"plain, {name}"]
                    text = f"{ours / MIB:9.0f} MiB/s {ours / plain:5.2f} x plain TCP, target 0.8"
                    report.figure(f"Copy to {name}, {ranks} a host, {link}", text)
            nodes.shut_down(*hosts)
