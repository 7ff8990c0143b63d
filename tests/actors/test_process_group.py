"""What scripts and libraries get when they start a process group beside the ready one."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from orchestrator import launch

pytestmark = pytest.mark.slow

TIMEOUT = timedelta(seconds=4321)


def plainly():
    dist.init_process_group("gloo", timeout=TIMEOUT)


def if_there_is_none():
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=TIMEOUT)
    assert dist.is_initialized()


def by_accelerate():
    from accelerate import PartialState  # as the Trainer does

    assert PartialState(cpu=True, timeout=TIMEOUT).num_processes == 2


def by_lightning():
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.fabric.utilities.distributed import _init_dist_connection

    _init_dist_connection(TorchElasticEnvironment(), "gloo", timeout=TIMEOUT)


def by_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", timeout=TIMEOUT)


def is_ready():
    try:
        dist.get_rank()
    except ValueError:  # Python 3.12 moves this to the end of the bytecode
        dist.init_process_group("gloo")
    return dist.is_initialized()


def start_in_each_way():
    from orchestrator.actors import process_group

    seen = {}
    for start in (if_there_is_none, by_accelerate, by_lightning, by_deepspeed, plainly):
        # As on a GPU, the ready group has a longer name than the one that is asked for.
        dist.barrier()
        dist.destroy_process_group()
        store = dist.PrefixStore(start.__name__, process_group.connect())
        process_group.make_ready("cpu:gloo", store)
        assert is_ready() and store.timeout == dist.default_pg_timeout
        in_use = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        start()
        if start is not plainly:
            in_use(torch.ones(1)).backward()
        dist.all_reduce(ranks := torch.ones(()))
        timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
        assert dist.distributed_c10d._get_default_store().timeout == timeout
        seen[start.__name__] = (dist.get_backend(), timeout, ranks.item())
    return seen


@pytest.mark.usefixtures("on_ranks")  # to run among the tests that leave an embedded Ray behind
def test_the_backend_and_the_timeout_are_those_that_were_asked_for():
    for seen in launch(start_in_each_way, ranks=2):
        assert seen == dict.fromkeys(seen, ("gloo", TIMEOUT, 2)) and len(seen) == 5
