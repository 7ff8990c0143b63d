"""The way to a job's keepers, none of which is ever waited for without end."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from orchestrator.control.progress import track_progress
from orchestrator.errors import CheckpointError, describe
from orchestrator.storage.keeper import Keeper

P = ParamSpec("P")
R = TypeVar("R")
Question = Callable[Concatenate[Keeper, P], R]

_ANSWER_SECONDS = 20.0
_START_SECONDS = 120.0
_TICK_SECONDS = 0.25


class KeeperError(CheckpointError):
    """A keeper is gone, is silent, or has refused."""


class KeeperLink(Protocol):
    def submit(self, question: Question[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call `question(keeper, *args)` in the keeper's process."""

    def restart(self) -> None:
        """Replace a keeper that is stuck with an empty one."""


@dataclass(frozen=True)
class Keepers:
    links: Mapping[str, KeeperLink]  # by node
    timeout: float = _ANSWER_SECONDS
    restarts_silent: bool = True

    def allowing(self, size: int, bytes_a_second: float) -> "Keepers":
        """For questions that take as long as there are bytes."""
        return replace(self, timeout=self.timeout + size / bytes_a_second)

    def only(self, nodes: Iterable[str]) -> "Keepers":
        return replace(self, links={node: self.links[node] for node in nodes if node in self.links})

    def ask(self, node: str, question: Question[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        if node not in self.links:
            raise KeeperError(f"{node} has no keeper")
        return self.collect({node: self.links[node].submit(question, *args, **kwargs)})[node]

    def ask_all(
        self, question: Question[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> dict[str, R]:
        """The answers of those that give one, by node."""
        asked = {node: link.submit(question, *args, **kwargs) for node, link in self.links.items()}
        self._wait(asked)
        return {node: f.result() for node, f in asked.items() if f.done() and not f.exception()}

    def collect(self, asked: Mapping[str, Future[R]]) -> dict[str, R]:
        """All the answers, by node."""
        self._wait(asked)
        for node, future in asked.items():
            if not future.done():
                raise KeeperError(f"the keeper on {node} has not answered for {self.timeout:.0f} s")
            if error := future.exception():
                raise KeeperError(f"the keeper on {node} failed: {describe(error)}") from error
        return {node: future.result() for node, future in asked.items()}

    def _wait(self, asked: Mapping[str, Future[Any]]) -> None:
        _wait(asked.values(), self.timeout)
        for node in (node for node, future in asked.items() if not future.done()):
            if self.restarts_silent:
                self.links[node].restart()


@dataclass
class KeeperService:
    """What a launcher that has keepers gives each rank. They start with the first snapshot."""

    attempt: int
    home: str  # the node whose loss ends the job anyway
    running: Keepers | None  # None if the job has never taken a snapshot
    request: Callable[[], Future[Keepers]]  # one on each node of this attempt, and on their peers
    free_memory: Callable[[], int]  # of this node
    closed_runs: set[str] = field(default_factory=set)
    _started: Keepers | None = None

    def started(self) -> Keepers:
        if not self._started:
            starting = self.request()
            _wait([starting], _START_SECONDS)
            if not starting.done():
                raise KeeperError(f"the keepers have not started within {_START_SECONDS:g} s")
            if starting.exception() or not starting.result():
                raise KeeperError("the keepers could not be started")
            self._started = self.running = starting.result()
        return self._started


def peers(nodes: Sequence[str], home: str) -> dict[str, str]:
    """For each node, the one that keeps its copies: the next in a ring, or else the job's home."""
    ring = list(dict.fromkeys(nodes))
    if len(ring) == 1:
        return {} if ring == [home] else {ring[0]: home}
    return dict(zip(ring, [*ring[1:], ring[0]], strict=True))


def _wait(futures: Collection[Future[Any]], timeout: float) -> None:
    """It counts as progress: a lost keeper must not fail a call that can do without it."""
    for _ in track_progress(range(math.ceil(timeout / _TICK_SECONDS))):
        if not wait(futures, _TICK_SECONDS).not_done:
            return
