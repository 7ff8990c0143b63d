"""Tells what has started this process, and so where its coordinator is.

This is the one place that chooses among the launchers. The code below it is given a `RankContext`.
"""

import logging
import os
import sys
import threading
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import astuple
from functools import partial
from typing import Any

from orchestrator.context import RankContext, Reporter
from orchestrator.control.coordinator import CoordinatorServer, Schedulers
from orchestrator.control.link import Link
from orchestrator.control.liveness import node_timeout
from orchestrator.control.messages import POLL_SECONDS
from orchestrator.control.rendezvous import Member, Rendezvous, this_node
from orchestrator.control.rpc import Endpoint
from orchestrator.control.watchdog import AwakeClock, Watchdog
from orchestrator.control.world import World
from orchestrator.errors import CheckpointError
from orchestrator.storage.pooled import MountNodes, mount_this_machine
from orchestrator.tiers.agent import Agent, AgentHandle, KnownAgent
from orchestrator.tiers.remote import mount_agents

log = logging.getLogger("orchestrator")

_open_mounts: list[MountNodes] = []  # of the Checkpointers whose ranks serve their disks


def find_context(timeout: float, serves_disk: bool) -> RankContext:
    """The context for one Checkpointer, which is to `release` it."""
    distributed, ray_node = _distributed(), node_of_ray_actor()
    context = RankContext.active()
    _check_is_no_xla_thread()
    if not distributed and (ray_node or not context):
        _check_is_alone(context)
    if context:
        if distributed and ray_node:
            _check_is_whole_job(context, distributed.get_rank(), distributed.get_world_size())
        return context
    context = _join_group(distributed, ray_node, timeout, serves_disk)
    if ray_node and distributed:
        from orchestrator.actors.workers import heed_preemption

        heed_preemption(context)
    return context


def find_reporter(callers: int) -> Reporter | None:
    """Ray Train or Tune, if one of them has started these ranks."""
    if not node_of_ray_actor():
        return None
    from orchestrator.actors import reporting

    return reporting.find_reporter(callers)


def find_mounts() -> MountNodes:
    """The way to other nodes' disks, without meeting the other ranks."""
    if context := RankContext.active():
        return context.mount_nodes
    if _open_mounts:
        return _open_mounts[-1]
    if node_of_ray_actor():
        from orchestrator.actors.disks import mount_nodes

        return mount_nodes
    return mount_this_machine


def alone() -> RankContext:
    """The context of a job of one process, which opens no port."""
    nodes = (this_node()[0],)
    server = CoordinatorServer(Schedulers(nodes, clock=AwakeClock()))
    return RankContext(0, nodes, Link(server.rpc.socket_pair()), release=server.say_goodbye)


def without_ray(rendezvous: Rendezvous, timeout: float, serves_disk: bool) -> RankContext:
    """Rank 0 serves the coordinator. With `serves_disk`, each node's first rank serves an agent."""
    node_timeout()  # to refuse a mistyped one here, and not on the server's thread
    rank, world = rendezvous.rank, World(rendezvous.nodes).with_a_disk_per_node()
    schedulers = Schedulers(world.nodes, clock=AwakeClock())

    def log_loss(rank: int, reason: str) -> None:  # torchrun may end us before any call raises
        log.error("%s %s", world.name([rank]), reason)

    server = CoordinatorServer(schedulers, on_loss=log_loss) if rank == 0 else None
    agent = Agent() if serves_disk and rank in world.disks and len(world.disks) > 1 else None
    with ExitStack() as on_failure:
        for rpc in (each.rpc for each in (server, agent) if each):
            on_failure.callback(lambda rpc: wait([rpc.close()], POLL_SECONDS), rpc)
        endpoint, agents = _exchange_endpoints(rendezvous, world, server, agent)
        who = f"{world.name([0])}, which runs the coordinator,"
        link = Link(server.rpc.socket_pair(), who) if server else Link.to(endpoint, rank, who)
        closing = on_failure.pop_all()
    watchdog = Watchdog(link, server, timeout)
    mount: MountNodes = mount_this_machine
    if agents:
        _open_mounts.append(mount := partial(mount_agents, agents, timeout))
        closing.callback(_open_mounts.remove, mount)

    def release(reason: str) -> None:
        with closing:
            watchdog.stop()
            server.say_goodbye(reason) if server else link.client.close()

    return RankContext(rank, world.nodes, link, mount, release=release)


def _exchange_endpoints(
    rendezvous: Rendezvous, world: World, server: CoordinatorServer | None, agent: Agent | None
) -> tuple[Endpoint, list[AgentHandle]]:
    """The store carries only these. A rank that cannot listen sends the reason in their place."""
    own: object
    try:
        servers = (server, agent.rpc if agent else None)
        own = [each and astuple(each.listen(rendezvous.address)) for each in servers]
    except CheckpointError as error:
        own = f"could not open the Checkpointer on {world.name([rendezvous.rank])}: {error}"
    told = dict(zip(world.disks, rendezvous.exchange([*world.disks], own), strict=True))
    for failure in (each for each in told.values() if isinstance(each, str)):
        raise CheckpointError(failure)
    members = rendezvous.members
    return Endpoint(*told[0][0]), [
        KnownAgent(world.nodes[r], Endpoint(*served), (members[r].host, members[r].group_rank))
        for r, (_, served) in told.items()
        if served
    ]


def _join_group(distributed: Any, ray_node: str, timeout: float, serves_disk: bool) -> RankContext:
    """The group's store is the one thing that its ranks share, and that no other ranks do."""
    if not distributed or (size := distributed.get_world_size()) == 1:
        return alone()
    store = distributed.distributed_c10d._get_default_store()
    own = Member.here(store)._replace(ray_node=ray_node)
    rendezvous = Rendezvous(store, distributed.get_rank(), size, own, timeout)
    if all(member.ray_node for member in rendezvous.members):
        from orchestrator.actors.workers import join_workers

        if context := join_workers(rendezvous, timeout):
            return context
    return without_ray(rendezvous, timeout, serves_disk)


def _check_is_alone(context: RankContext | None) -> None:
    """Refuse one of several processes with no group, since they would fence each other."""
    size = len(context.nodes) if context else int(os.environ.get("WORLD_SIZE") or 1)
    xla = _xla_runtime()
    if size > 1:
        advice = (
            "Call torch.distributed.init_process_group() before you build the model and open a "
            "Checkpointer."
        )
    elif xla and (size := max(xla.process_count(), xla.local_process_count())) > 1:
        where = "after use_spmd()" if xla.is_spmd() else "first in the function that you launch"
        line = 'torch.distributed.init_process_group("gloo", init_method="xla://")'
        advice = f"Add this line {where}: {line}"
    else:
        return
    raise CheckpointError(
        f"this process is one of {size} ranks, but has no process group. {advice}"
    )


def _check_is_no_xla_thread() -> None:
    """Refuse the replicas that torch_xla's launcher runs as threads of one process."""
    xla, is_launched = _xla_runtime(), "PJRT_LOCAL_PROCESS_RANK" in os.environ
    is_thread = is_launched and threading.current_thread() is not threading.main_thread()
    if xla and is_thread and (threads := xla.addressable_device_count()) > 1:
        raise CheckpointError(
            f"torch_xla runs {threads} replicas as threads of this process, as it does on TPU v2 "
            "and v3. They share their random number generators, and init_process_group cannot "
            "give each a rank. Call your function without the launcher, and add this line before "
            "it: torch_xla.runtime.use_spmd()"
        )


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


def _xla_runtime() -> Any:
    """Return torch_xla's runtime if it has started. Any other question would start it."""
    xla = sys.modules.get("torch_xla")
    return xla.runtime if xla and xla._XLAC._xla_runtime_is_initialized() else None


def node_of_ray_actor() -> str:
    """The node's id, or nothing in a process that is no Ray actor."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id():
        return str(ray.get_runtime_context().get_node_id())
    return ""
