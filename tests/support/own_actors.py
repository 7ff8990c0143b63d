"""Ray actors as a user would start them, which outlast a test since their imports take seconds."""

import os
import sys

import ray
import torch.distributed as dist
from helpers import free_port
from pool import forget_groups

from orchestrator.actors import cluster
from orchestrator.workers.attaching import attached


@ray.remote(num_cpus=0)
class Actor:
    def run(self, function, *arguments):
        return function(self, *arguments)


def start(kind):
    """Start an actor that can import the tests' modules."""
    return kind.options(
        runtime_env={"env_vars": {"PYTHONPATH": os.pathsep.join(sys.path)}}
    ).remote()


def each(actors, function, *arguments):
    return ray.get([actor.run.remote(function, *arguments) for actor in actors], timeout=120)


class ActorPool:
    def __init__(self):
        cluster.connect()
        self._actors = []

    def groups(self, *sizes):
        """Give lists of actors that hold nothing, each list with a process group of its own."""
        self._actors += [start(Actor) for _ in range(sum(sizes) - len(self._actors))]
        unused = iter(self._actors)
        groups = [[next(unused) for _ in range(size)] for size in sizes]
        ray.get([call for group in groups for call in regroup(group)], timeout=120)
        return groups

    def kill(self, actor):
        self._actors.remove(actor)
        ray.kill(actor)

    def close(self):
        for actor in self._actors:
            ray.kill(actor)


def regroup(actors):
    port = free_port()
    return [each.run.remote(_join, port, rank, len(actors)) for rank, each in enumerate(actors)]


def _join(actor, port, rank, size):
    vars(actor).clear()
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(size))  # for DeepSpeed
    attached.__init__()
    if dist.is_initialized():
        dist.destroy_process_group()
        forget_groups()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
