"""A rank's link to the coordinator actor."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import GetTimeoutError, RayError

from orchestrator.actors.keepers import free_memory
from orchestrator.actors.remote_disk import mount_nodes
from orchestrator.control.context import RankContext
from orchestrator.control.keepers import Keepers, KeeperService
from orchestrator.control.link import Link, wait_for_answer
from orchestrator.control.messages import Message
from orchestrator.control.sockets import SocketLink
from orchestrator.errors import CheckpointError, describe

_START_SECONDS = 600

log = logging.getLogger("orchestrator")


@dataclass(frozen=True)
class RayLink:
    """By Ray's own calls, each of which costs the coordinator many times what a socket's does."""

    coordinator: Any
    attempt: int

    def send(self, message: Message) -> None:
        self.coordinator.handle.remote(self.attempt, message)

    def request(self, message: Message, timeout: float) -> Any:
        return get_answer(self.coordinator.handle.remote(self.attempt, message), timeout)

    def fastest(self) -> Link:
        port = get_answer(self.coordinator.port.remote(), _START_SECONDS)
        try:
            return SocketLink(port, self.attempt)
        except OSError as error:  # a firewall may let only Ray's own ports through
            message = "cannot reach the coordinator at %s:%d (%s), so Ray carries the messages"
            log.warning(message, port.host, port.number, describe(error))
            return self

    def request_keepers(self) -> Future[Keepers]:
        return cast(Future[Keepers], self.coordinator.keepers.remote(self.attempt).future())


class Contacts(NamedTuple):
    """Whom the ranks of an attempt talk to."""

    coordinator: Any
    attempt: int
    nodes: tuple[str, ...]  # of each rank
    home: str | None = None  # the driver's node. Without a driver of ours, there are no keepers.
    keepers: Keepers | None = None  # those of earlier attempts

    def context_of(self, rank: int) -> RankContext:
        link = RayLink(self.coordinator, self.attempt)
        context = RankContext(rank, self.nodes, link.fastest(), mount_nodes)
        if self.home:
            context.keepers = KeeperService(
                self.attempt, self.home, self.keepers, link.request_keepers, free_memory
            )
        return context


def get_answer(pending: Any, timeout: float) -> Any:
    """Of the coordinator."""
    answers = []

    def is_answered(seconds: float) -> bool:
        try:
            answers.append(ray.get(pending, timeout=seconds))
        except GetTimeoutError:
            return False
        except RayError as error:
            raise CheckpointError(f"the coordinator is gone ({type(error).__name__})") from None
        return True

    wait_for_answer(is_answered, timeout)
    return answers[0]
