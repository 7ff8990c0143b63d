"""Gives a coordinator to Ray actors that something else has started, such as Ray Train."""

import sys
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import ray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from orchestrator.actors.cluster import driver_context
from orchestrator.actors.coordinator import COORDINATOR, CoordinatorActor
from orchestrator.actors.disks import WritersOnHead, mount_nodes
from orchestrator.actors.nodes import Node, get_while_starting
from orchestrator.context import RankContext
from orchestrator.control.link import Link
from orchestrator.control.rendezvous import Rendezvous
from orchestrator.errors import CheckpointError

_START_SECONDS = 30  # for the coordinator's process

# By the ranks' processes. Each comes with the handle that keeps its coordinator alive.
_joined: dict[str, tuple[RankContext, Any]] = {}


def join_workers(rendezvous: Rendezvous, timeout: float) -> RankContext | None:
    """The context of the Checkpointer whose ranks have just met. None for several clusters.

    A coordinator takes seconds to start, so the same processes keep theirs. Sessions are numbered
    after the rendezvous, so that a rank that has missed a Checkpointer cannot speak in another.
    """
    members = rendezvous.members
    processes = xxh3_64_hexdigest(
        repr([(m.ray_node, m.pid, m.started_at) for m in members]).encode()
    )
    if processes not in _joined:
        known = {node.id: node for node in map(Node.of, ray.nodes())}
        if not all(member.ray_node in known for member in members):
            return None
        nodes = tuple(known[member.ray_node] for member in members)
        coordinator = CoordinatorActor.options(
            name=f"workers-{processes}/{COORDINATOR}",
            namespace="orchestrator",  # the workers may belong to several Ray jobs
            get_if_exists=True,
            scheduling_strategy=nodes[0].affinity(),  # no other node's loss may fail the job
        ).remote("Ray Train" if "ray.train" in sys.modules else "Ray actors", driver_context())
        (endpoint,) = get_while_starting(
            [coordinator.register.remote(nodes)],
            lambda _: "the coordinator",
            (),
            timeout + _START_SECONDS,
        )
        names = tuple(node.name for node in nodes)
        context = RankContext(
            rendezvous.rank,
            names,
            Link.to(endpoint, rendezvous.rank),
            mount_nodes,
            writers=WritersOnHead(),
        )
        _joined[processes] = context, coordinator
    numbers = count(xxh3_64_intdigest(rendezvous.name.encode()))
    return replace(_joined[processes][0], session_numbers=numbers)


def heed_preemption(context: RankContext) -> None:
    """Turn Ray Train's notice of preemption into a stop, after which it starts new workers."""
    leave = context.release

    def release(reason: str) -> None:
        leave(reason)
        if context.has_stopped and train_context():  # a return would mark the run as finished
            raise CheckpointError("training has stopped early, so Ray Train must start it again")

    context.is_preempted, context.release = _is_preempted, release


def _is_preempted() -> bool:
    """Read in place, since `ray.train.get_preemption_info` is a barrier with no time-out."""
    notices = getattr(train_context(), "preemption_context", None)  # older versions give none
    return getattr(notices, "preemption_info", None) is not None


def train_context() -> Any:
    with suppress(KeyError, RuntimeError, AttributeError):  # not under Ray Train
        return sys.modules["ray.train.v2._internal.execution.context"].get_train_context()
    return None
