"""One pool of rank actors for all tests. Starting a rank and its imports take many seconds."""

import gc
import os
import re
import sys
from contextlib import suppress
from importlib import import_module

import psutil
import ray
import torch
import torch.distributed as dist
from ray import cloudpickle

from orchestrator.actors import cluster
from orchestrator.actors.coordinator import CoordinatorActor
from orchestrator.actors.disks import mount_nodes
from orchestrator.actors.driver import Driver
from orchestrator.actors.nodes import Node
from orchestrator.actors.placement import ResourceRequest
from orchestrator.actors.program import pack
from orchestrator.context import RankContext
from orchestrator.control.link import Link

SIZE = 4
MOST_THREADS = 600  # of all ranks. So many take a third of a core.


class RankPool:
    """A smaller job runs on the first ranks, with a process group and a coordinator of its size."""

    def __init__(self):
        self._job = None

    def __call__(self, size, function, *arguments, **keywords):
        assert size <= SIZE
        cluster.connect()
        if not self._job:
            self._job = Driver("tests", ResourceRequest(SIZE))
            self._coordinators, self._size, self._resizes = {SIZE: None}, SIZE, 0
        if size not in self._coordinators:
            self._coordinators[size] = CoordinatorActor.remote("tests", cluster.driver_context())
        self._resizes += size != self._size
        self._size = size
        call = pack(function, *arguments, **keywords)
        try:
            packed = pack(_run_as_one_of, size, self._resizes, self._coordinators[size], call)
            return self._job.attempt(packed).results()[:size]
        except BaseException:
            job, self._job = self._job, None
            job.close()  # some rank may be stuck in a collective
            raise

    def end_if_worn(self):
        """Process groups that a library has kept leave threads behind, which poll for ever."""
        ranks = self._job and self._job._ranks
        processes = (psutil.Process(each.process.id) for each in ranks.prepared) if ranks else ()
        if sum(each.num_threads() for each in processes) > MOST_THREADS:
            job, self._job = self._job, None
            job.close()


# The rest runs on the ranks.

_contexts = {}  # by size
_resizes_seen = {0}
_frozen_modules = set()


def _run_as_one_of(size, resizes, coordinator, call):
    own = RankContext.active()
    if own.rank >= size:
        return None
    if resizes not in _resizes_seen:
        _resizes_seen.add(resizes)
        _regroup(own.rank, size, f"pool-{resizes}")
    if coordinator and size not in _contexts:
        link = Link.to(ray.get(coordinator.register.remote((Node.here(),) * size)), own.rank)
        _contexts[size] = RankContext(own.rank, own.nodes[:size], link, mount_nodes)
    function, arguments, keywords = cloudpickle.loads(call)
    _undo_zero_init()
    _freeze_libraries()
    with _contexts.get(size, own).activate():
        return function(*arguments, **keywords)


def _undo_zero_init():
    """`zero.Init` replaces `linear` for good, with one that knows no tensor subclass."""
    torch.nn.functional.linear = torch._C._nn.linear
    with suppress(ImportError):  # it registers its handlers for the `linear` that it finds
        import_module("torchao.quantization")


def _freeze_libraries():
    """DeepSpeed collects garbage several times for each engine, and would walk them each time."""
    if len(sys.modules.keys() - _frozen_modules) > 200:
        _frozen_modules.update(sys.modules)
        gc.collect()
        gc.freeze()


def _regroup(rank, size, name):
    dist.destroy_process_group()
    forget_groups()
    names = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE")
    os.environ.update(dict.fromkeys(names, str(size)))
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group("gloo", store=dist.PrefixStore(name, store), rank=rank, world_size=size)


def forget_groups():
    """These libraries remember groups, and meshes of them, for the life of a process."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import DTensor, _redistribute, debug

        of_torch_2_9 = DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache
        getattr(debug, "_clear_sharding_prop_cache", of_torch_2_9.cache_clear)()
        _redistribute._gen_transform_infos.cache_clear()
    if deepspeed := sys.modules.get("deepspeed"):
        deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None
        # It numbers parameters and modules, and ranks that sat a test out have fallen behind.
        deepspeed.zero.Init.param_id = 0
        offload = deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload
        offload._register_deepspeed_module.__defaults__ = ([0],)


def forget_deepspeeds_groups():
    """It keeps those of experts and of tensor parallelism in globals, for any later engine."""
    if deepspeed := sys.modules.get("deepspeed"):
        groups = vars(deepspeed.utils.groups)
        for name, value in groups.items():
            if name in ("mpu", "mesh_device") or re.fullmatch(r"_[A-Z_]+", name):
                groups[name] = {} if isinstance(value, dict) else None
        deepspeed.module_inject.layers.set_autotp_mode(training=False)
