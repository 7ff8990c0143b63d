"""Tells what has started this process, and so where its coordinator is.

This is the one place that chooses among the launchers. The code below it is given a `RankContext`.
"""

import os
import sys
from typing import Any

from orchestrator.control.context import RankContext
from orchestrator.errors import CheckpointError
from orchestrator.launchers.rendezvous import Member, meet
from orchestrator.launchers.store_link import StoreLink, link_over_store
from orchestrator.storage.nodes import MountNodes, mount_this_machine

DEFAULT_TIMEOUT = 600


def find_context(timeout: float) -> RankContext:
    """For one Checkpointer, which is to `release` it."""
    distributed, ray_node = _distributed(), _node_of_ray_actor()
    if context := RankContext.active():
        if distributed and ray_node:
            _check_is_whole_job(context, distributed.get_rank(), distributed.get_world_size())
        return context
    if not distributed:
        if (size := int(os.environ.get("WORLD_SIZE") or 1)) > 1:
            raise CheckpointError(
                f"this process is one of {size} ranks, but has no process group. Call "
                "torch.distributed.init_process_group() before you open a Checkpointer."
            )
        return RankContext.alone()
    context = _join_group(distributed, ray_node, timeout)
    if ray_node:
        from orchestrator.actors.ray_train import heed_preemption

        heed_preemption(context)
    return context


def find_mounts() -> MountNodes:
    """The way to other nodes' disks, without meeting the other ranks."""
    if context := RankContext.active():
        return context.mount_nodes
    if StoreLink.open:
        return StoreLink.open[-1].mount_nodes
    if _node_of_ray_actor():
        from orchestrator.actors.remote_disk import mount_nodes

        return mount_nodes
    return mount_this_machine


def _join_group(distributed: Any, ray_node: str, timeout: float) -> RankContext:
    """The group's store is the one thing that its ranks share, and that no other ranks do."""
    rank, size = distributed.get_rank(), distributed.get_world_size()
    if size == 1:
        return RankContext.alone()
    store = distributed.distributed_c10d._get_default_store()
    meeting = meet(store, rank, size, Member.here()._replace(ray_node=ray_node), timeout)
    if all(member.ray_node for member in meeting.members):
        from orchestrator.actors.workers import Worker, join_workers

        workers = tuple(Worker(m.ray_node, m.pid, m.started_at) for m in meeting.members)
        if context := join_workers(workers, rank, meeting.name, timeout):
            return context
    return link_over_store(store, meeting, rank, timeout)


def _check_is_whole_job(context: RankContext, rank: int, size: int) -> None:
    if (rank, size) != (context.rank, len(context.nodes)):
        raise CheckpointError(
            f"this process is rank {context.rank} of {len(context.nodes)} in its job, but rank "
            f"{rank} of {size} in its process group. Start one job for each group, and give "
            "init_process_group the job's RANK and WORLD_SIZE."
        )


def _distributed() -> Any:
    """torch.distributed, if this process has a group."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _node_of_ray_actor() -> str:
    """Empty in any other process."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        return str(ray.get_runtime_context().get_node_id())
    return ""
