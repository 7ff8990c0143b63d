"""A Ray cluster with its default settings, each node on a host of its own."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import ray
from helpers import ROOT, eventually
from hosts import HEAD, Host

ADDRESS = f"{HEAD}:6379"
_START = ("ray", "start", "--object-store-memory=100000000", "--disable-usage-stats")
START_HEAD = (*_START, "--head", "--include-dashboard=false")


def start_ray(command, environment=()):
    """Try thrice: on a busy machine, a raylet may give up waiting for Ray's own agents."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start = partial(subprocess.call, command, env=os.environ | dict(environment), **quiet)
    assert any(start() == 0 for _ in range(3)), command


def join(hosts, address, environment=(), num_cpus=1, num_gpus=0, resources=()):
    """The ranks of a node with GPUs get simulated ones, unless `environment` says otherwise."""
    environment = {"SIMULATE_GPUS_IN_RANKS": "1" if num_gpus else ""} | dict(environment)
    sizes = f"--num-cpus={num_cpus}", f"--num-gpus={num_gpus}"
    options = (f"--address={address}", *sizes, f"--resources={json.dumps(dict(resources))}")
    with ThreadPoolExecutor(2) as pool:
        [*pool.map(lambda host: start_ray(host.command(*_START, *options), environment), hosts)]


class Nodes:
    def __init__(self, home):
        self.local = home / "local"  # on each node, its own disk is mounted here
        self.workers = []
        self._home = home

    def add(self, environment=(), **options):
        return self.add_several(1, environment, **options)[0]

    def add_several(self, count, environment=(), **options):
        hosts = [Host(self._home) for _ in range(count)]
        self.workers += hosts
        join(hosts, ADDRESS, environment, **options)
        for host in hosts:
            host.node_id = eventually(lambda host=host: _described(host))["NodeID"]
        return hosts

    def add_tpu_host(self, name, worker, **options):
        """One of the two hosts of the v4:2x2x2 slice of that name."""
        described = {"TPU_ACCELERATOR_TYPE": "v4-16", "TPU_NAME": name, "TPU_TOPOLOGY": "2x2x2"}
        return self.add(described | {"TPU_WORKER_ID": str(worker)}, resources={"TPU": 4}, **options)

    def with_id(self, node_id):
        return next(host for host in self.workers if host.node_id == node_id)

    def process_of(self, rank):
        """`rank` has the id of its "node", and its "pid" there."""
        return self.with_id(rank["node"]).process(rank["pid"])

    def shut_down(self, *hosts):
        """Unlike a power cut, this tells Ray at once."""
        told = []
        for host in hosts:
            for process in host.processes():
                with suppress(psutil.Error):
                    if process.name() == "raylet":
                        process.terminate()
                        told.append(host)
        eventually(lambda: not any(map(_described, told)), what="the nodes' end")
        for host in hosts:
            host.power_off()
            self.workers.remove(host)


def is_alive_to_ray(host):
    return _described(host) is not None


def _described(host):
    alive = (node for node in ray.nodes() if node["Alive"])
    return next((node for node in alive if node["NodeManagerAddress"] == host.address), None)


@contextmanager
def cluster_in(home):
    """Start with a head that takes no ranks, on the test's own host."""
    before, nodes = set(psutil.pids()), Nodes(home)
    try:
        start_ray([*START_HEAD, "--num-cpus=0"])
        ray.init(ADDRESS)
        yield nodes
    finally:
        ray.shutdown()
        for host in nodes.workers:
            host.power_off()
        for pid in set(psutil.pids()) - before:  # in this namespace, each of them is ours
            with suppress(psutil.Error):
                psutil.Process(pid).kill()


def drain(host):
    hook = ["python", ROOT / "clusters/images/drain.py", "100", host.node_id]
    subprocess.run(hook, check=True)
