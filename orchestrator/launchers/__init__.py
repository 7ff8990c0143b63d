"""Tells what has started this process, and so where its coordinator is.

This is the one place that chooses among the launchers. The code below it is given a `RankContext`.
"""

import os
import sys

from orchestrator.control.context import RankContext
from orchestrator.errors import CheckpointError
from orchestrator.storage.nodes import MountNodes, mount_this_machine

DEFAULT_TIMEOUT = 600


def find_context(timeout: float) -> RankContext:
    """For one Checkpointer, which is to `release` it."""
    if context := RankContext.active():
        return context
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        if (size := int(os.environ.get("WORLD_SIZE") or 1)) > 1:
            raise CheckpointError(
                f"this process is one of {size} ranks, but has no process group. Call "
                "torch.distributed.init_process_group() before you open a Checkpointer."
            )
        return RankContext.alone()
    rank, size = distributed.get_rank(), distributed.get_world_size()
    if _is_ray_worker():
        from orchestrator.actors.ray_train import is_preempted, join_workers

        context = join_workers(rank, size, timeout) if size > 1 else RankContext.alone()
        context.is_preempted = is_preempted
        return context
    if size == 1:
        return RankContext.alone()
    from orchestrator.launchers.store_link import join_over_store

    return join_over_store(distributed.distributed_c10d._get_default_store(), rank, size, timeout)


def find_mounts() -> MountNodes:
    """The way to other nodes' disks, without meeting the other ranks."""
    if context := RankContext.active():
        return context.mount_nodes
    if _is_ray_worker():
        from orchestrator.actors.remote_disk import mount_nodes

        return mount_nodes
    from orchestrator.launchers.store_link import StoreLink

    return StoreLink.open[-1].mount_nodes if StoreLink.open else mount_this_machine


def _is_ray_worker() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())
