"""What the node agents do when they lose Ray's head or the driver's node: commit, and then end."""

import os
import time
from collections.abc import Collection, Mapping

from orchestrator.actors.cluster import say
from orchestrator.control.liveness import HostPort, node_timeout, unreachable, wait_for_loss
from orchestrator.control.rpc import Endpoint
from orchestrator.errors import CheckpointError, describe, printable
from orchestrator.tiers.agent import Agents, KnownAgent
from orchestrator.tiers.emergency import commit_newest
from orchestrator.tiers.inventory import Inventory
from orchestrator.tiers.memory import MemoryTier
from orchestrator.util.threads import spawn

_LEAD_SECONDS = 7  # that the ranks get to end, since until then they may overwrite their snapshots
_PAUSE_SECONDS = 5.0
_TRIES = 8  # if storage is out of reach too, the network may yet come back


class HeadWatch:
    """Runs in each agent. Of those that have lost the head and reach one another, the first acts.

    They cannot tell a lost head from a partition, beyond which the job may go on. So their commit
    gives way to any later attempt.
    """

    def __init__(self, node: str, head: Collection[HostPort]) -> None:
        self.agents: Mapping[str, Endpoint] = {}
        self._node, self._head = node, head
        spawn(self._watch, is_endless=True)

    def _watch(self) -> None:
        while True:
            wait_for_loss(self._head, node_timeout() + _LEAD_SECONDS)
            tries = 0
            while self._node in (agents := self._without_head()).handles:
                if self._node == min(agents.handles):
                    tries += 1
                    if _commit(agents) or tries == _TRIES:
                        agents.ask_all(_end_soon)
                time.sleep(_PAUSE_SECONDS)

    def _without_head(self) -> Agents:
        known = self.agents
        lost = unreachable([(each.host, each.port) for each in known.values()])
        agents = Agents(
            {n: KnownAgent(n, at) for n, at in known.items() if (at.host, at.port) not in lost}
        )
        answers = agents.ask_all(_has_lost, self._head)
        return agents.only(node for node, has_lost in answers.items() if has_lost)


def _commit(agents: Agents) -> bool:
    inventory, has_failed = Inventory(agents), False
    for run in sorted(inventory.runs):
        try:
            if done := commit_newest(inventory, run, may_have_successor=True):
                say(printable(f"out of reach of the head, committed step {done[0]} to {done[1]}"))
        except (CheckpointError, OSError) as error:
            say(printable(f"could not commit the last snapshot of {run}: {describe(error)}"))
            has_failed = True
    return not has_failed


def _has_lost(memory: MemoryTier, head: Collection[HostPort]) -> bool:
    return bool(unreachable(head))


def _end_soon(memory: MemoryTier) -> None:
    """End the agent, once it has answered."""

    def end() -> None:
        time.sleep(1)
        os._exit(0)

    spawn(end, is_endless=True)
