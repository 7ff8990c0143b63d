"""What a launcher gives each rank."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from orchestrator.control.link import Link
from orchestrator.control.session import Session
from orchestrator.control.world import Groups, RankInfo, World
from orchestrator.formats.ours.manifest import Metric
from orchestrator.formats.ours.pointer import Pointer
from orchestrator.storage.pooled import Disks, MountNodes, Writers, mount_this_machine
from orchestrator.tiers.agent import AgentService
from orchestrator.util.threads import Runtime

_of_thread: ContextVar["RankContext | None"] = ContextVar("rank", default=None)
_of_process: list["RankContext"] = []


def _forget_ranks() -> None:
    """A forked child is no rank, and must not speak for its parent."""
    _of_thread.set(None)
    _of_process.clear()


os.register_at_fork(after_in_child=_forget_ranks)


class Reporter(Protocol):
    """Ray Train or Tune, to which a job reports its commits."""

    def report(self, commit: Pointer | None, step: int, metrics: Mapping[str, Metric]) -> None: ...

    def given(self) -> Pointer | None:
        """Return the commit that the job is told to start from."""

    def close(self, has_ended_well: bool) -> None: ...


@dataclass(eq=False)
class RankContext:
    rank: int
    nodes: tuple[str, ...]  # of each rank
    link: Link
    mount_nodes: MountNodes = mount_this_machine
    writers: Writers = field(default_factory=Writers, kw_only=True)
    workers: Groups = field(default_factory=dict, kw_only=True)  # as in `World`
    runtime: Runtime = field(default_factory=Runtime)
    agents: AgentService | None = None  # if the launcher has any that outlive the ranks
    is_preempted: Callable[[], bool] = lambda: False  # by the launcher's own notice
    release: Callable[[str], None] = lambda reason: None  # for a Checkpointer that is done
    is_supervised: bool = False  # by a driver of ours, which ends and restarts the ranks
    has_stopped: bool = False  # early, because it was asked to
    # A rank numbers its sessions as it opens them, which all ranks do in the same order.
    session_numbers: Iterator[int] = field(default_factory=count)
    on_exit: list[Callable[[], None]] = field(default_factory=list)  # closes what was left open

    def open_session(
        self, world: World, run: str, timeout: float, step_timeout: float | None = None
    ) -> Session:
        disks = Disks(self.mount_nodes, self.writers) if world.mains else Disks()
        rank = RankInfo(self.rank, world, disks)
        number, limits = next(self.session_numbers), (timeout, step_timeout, self.is_supervised)
        return Session(self.link, self.runtime, rank, number, run, *limits)

    @staticmethod
    def active() -> "RankContext | None":
        """The context of this thread. A thread with none of its own uses the process's latest."""
        return _of_thread.get() or next(reversed(_of_process), None)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this thread the rank."""
        token = _of_thread.set(self)
        _of_process.append(self)
        try:
            yield
        finally:
            _of_process[:] = [other for other in _of_process if other is not self]
            _of_thread.reset(token)
            for close in self.on_exit[::-1]:
                close()
