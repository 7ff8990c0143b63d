"""When the driver has the agents commit their newest snapshots."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from orchestrator.actors.agents import AgentPool
from orchestrator.actors.cluster import say
from orchestrator.actors.nodes import Node, live_nodes
from orchestrator.errors import CheckpointError, describe, format_list, printable
from orchestrator.run.sigterm import Sigterm
from orchestrator.tiers.emergency import commit_newest
from orchestrator.tiers.inventory import Inventory, MemorySnapshot


def commit_all(pool: AgentPool) -> None:
    """Commit every run's newest snapshot, for a job that ends before its time."""
    for fault in _commit(pool, lambda newest: True):
        say(fault)


def commit_restored(pool: AgentPool, attempt: int) -> None:
    """Commit a snapshot of an earlier attempt, for a job that has run to its end.

    If it resumed there, the failure came after its last step, and may have cost its last save.
    """
    if faults := _commit(pool, lambda newest: newest is not None and newest.id.attempt < attempt):
        raise CheckpointError("\n".join(faults))


def commit_endangered(pool: AgentPool, leaving: Collection[Node]) -> None:
    """Commit the snapshots that would not be whole without those nodes."""
    names = {node.name for node in leaving}

    def is_endangered(newest: MemorySnapshot | None) -> bool:
        return newest is not None and any({*nodes} <= names for _, nodes in newest.holders)

    for fault in _commit(pool, is_endangered):
        say(fault)


def _commit(pool: AgentPool, is_due: Callable[[MemorySnapshot | None], bool]) -> list[str]:
    """Returns what has failed."""
    faults: list[str] = []
    if not pool.nodes:
        return faults
    with _holding_sigterm():
        agents = pool.on(live_nodes(suspects=pool.nodes))
        inventory = Inventory(agents)
        if silent := sorted(agents.handles.keys() - inventory.agents.handles.keys()):
            say(f"the driver cannot reach the node agents on {format_list(silent)}")
        for run in sorted(inventory.runs):
            try:
                if is_due(next(inventory.whole(run), None)) and (
                    done := commit_newest(inventory, run)
                ):
                    step, folder = done
                    say(printable(f"committed the snapshot of step {step} to {folder}"))
            except (CheckpointError, OSError) as error:
                fault = f"could not commit the last snapshot of {run}: {describe(error)}"
                faults.append(printable(fault))
    return faults


@contextmanager
def _holding_sigterm() -> Iterator[None]:
    sigterm = Sigterm.listen()
    was_polled, sigterm.is_polled = sigterm.is_polled, True
    try:
        yield
    finally:
        sigterm.is_polled = was_polled
        sigterm.release()
