"""Each rank watches the next on its host, so that a death is known at once and not by time-out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil

from orchestrator.launchers.rendezvous import Member


class Neighbours:
    def __init__(self, members: Sequence[Member], rank: int) -> None:
        self._processes: dict[int, psutil.Process] = {}
        for other in (*range(rank + 1, len(members)), *range(rank)):
            if (member := members[other]).host == members[rank].host:
                with suppress(psutil.Error):  # in another container
                    if (process := psutil.Process(member.pid)).create_time() == member.started_at:
                        self._processes[other] = process

    def newly_dead(self) -> Iterator[int]:
        for rank, process in list(self._processes.items()):
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    return
            del self._processes[rank]
            yield rank
