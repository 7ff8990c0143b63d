"""A rank's link to the coordinator actor."""

import logging
import sys
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from orchestrator.actors.remote_disk import mount_nodes
from orchestrator.control.context import RankContext
from orchestrator.control.messages import Message
from orchestrator.errors import CheckpointError
from orchestrator.util.waiting import wait_with_notices


@dataclass(frozen=True)
class RayLink:
    coordinator: Any

    def send(self, message: Message) -> None:
        self.coordinator.handle.remote(message)

    def request(self, message: Message, timeout: float) -> Any:
        return get_answer(self.coordinator.handle.remote(message), timeout)


def context_on_ray(coordinator: Any, rank: int, nodes: tuple[str, ...]) -> RankContext:
    return RankContext(rank, nodes, RayLink(coordinator), mount_nodes)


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

    if not wait_with_notices(is_answered, "the coordinator to answer", timeout):
        raise CheckpointError(
            f"the coordinator has not answered for {timeout:g} s. To wait longer, raise "
            "Checkpointer(timeout=...)."
        )
    return answers[0]


def log_to_stdout() -> None:
    """Each save's line then reaches the job's log, unless the user has set up the logger."""
    log = logging.getLogger("orchestrator")
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stdout))
        log.setLevel(logging.INFO)
        log.propagate = False
