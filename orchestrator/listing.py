"""`list_checkpoints`."""

from dataclasses import dataclass

from orchestrator.formats.ours.run import Run
from orchestrator.launchers import DEFAULT_TIMEOUT, find_context
from orchestrator.storage import Address, locate, path_on_other_nodes
from orchestrator.storage.nodes import Disks


@dataclass(frozen=True)
class Commit:
    step: int
    path: str


def list_checkpoints(path: Address, *, shared_storage: bool = True) -> list[Commit]:
    """The committed checkpoints of the run at `path`, oldest first; none if there is no run.

    With `shared_storage=False`, a rank also finds those on the other nodes' disks.
    """
    disks = Disks(None if shared_storage else find_context(DEFAULT_TIMEOUT).mount_nodes)
    run = Run(disks.pool(locate(path), {}, path_on_other_nodes(path)))
    return [Commit(commit.step, str(commit.folder)) for commit in run.commits()]
