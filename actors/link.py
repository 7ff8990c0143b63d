"""A rank's link to the coordinator actor."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from orchestrator.actors import remote_disk
from orchestrator.actors.coordinator import COORDINATOR, CoordinatorActor
from orchestrator.control.messages import POLL_SECONDS, Message
from orchestrator.errors import CheckpointError, format_ranks
from orchestrator.storage import Location


@dataclass
class RayLink:
    coordinator: Any
    rank: int
    nodes: tuple[str, ...]
    _sessions: Iterator[int] = field(default_factory=count)

    def next_session(self) -> int:
        return next(self._sessions)

    def send(self, message: Message) -> None:
        self.coordinator.handle.remote(message)

    def request(self, message: Message, timeout: float) -> Any:
        return _get(self.coordinator.handle.remote(message), timeout)

    def reach(self, folders: Mapping[str, str], elsewhere: str | None) -> list[Location]:
        return remote_disk.reach(folders, elsewhere)


def _get(answer: Any, timeout: float) -> Any:
    try:
        return ray.get(answer, timeout=timeout)
    except GetTimeoutError:
        raise CheckpointError(
            f"the coordinator has not answered for {timeout:g} s. To wait longer, raise "
            "Checkpointer(timeout=...)."
        ) from None
    except RayError as error:
        raise CheckpointError(f"the coordinator is gone ({type(error).__name__})") from None


def log_to_stdout() -> None:
    """Each save's line then reaches the job's log, unless the user has set up the logger."""
    log = logging.getLogger("orchestrator")
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO)
        log.propagate = False


_joined: dict[str, RayLink] = {}


def _join_ray_workers(timeout: float) -> RayLink | None:
    """Link Ray workers that something else has started, such as Ray Train."""
    import torch.distributed as dist

    if not (ray.is_initialized() and dist.is_initialized()):
        return None
    context = ray.get_runtime_context()
    if context.get_actor_id() is None:
        return None
    # A group's rendezvous is the one thing that its workers share and that others do not.
    group = f"{context.get_job_id()}-{os.getenv('MASTER_ADDR')}:{os.getenv('MASTER_PORT')}"
    if group not in _joined:
        rank, size = dist.get_rank(), dist.get_world_size()
        log_to_stdout()
        named = CoordinatorActor.options(name=f"train-{group}/{COORDINATOR}", get_if_exists=True)
        coordinator = named.remote("Ray Train", size, 0)
        here = {rank: remote_disk.node_name(context.get_node_id(), ray.util.get_node_ip_address())}
        deadline = time.monotonic() + timeout
        while (
            len(nodes := _get(coordinator.register.remote(here), timeout + 15 * POLL_SECONDS))
            < size
        ):
            if time.monotonic() > deadline:
                absent = format_ranks(set(range(size)) - nodes.keys())
                raise CheckpointError(
                    f"{absent} did not open a Checkpointer within {timeout:g} s. Every rank must; "
                    "to wait longer, raise Checkpointer(timeout=...)."
                )
        _joined[group] = RayLink(coordinator, rank, tuple(nodes[each] for each in range(size)))
    return _joined[group]
