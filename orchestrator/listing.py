"""`list_checkpoints`."""

from dataclasses import dataclass, field

from orchestrator.formats.ours.run import Attempt, Run
from orchestrator.launchers import find_mounts
from orchestrator.storage import Address, locate, path_on_other_nodes
from orchestrator.storage.nodes import Disks


@dataclass(frozen=True)
class Listed:
    step: int
    path: str
    _attempt: Attempt = field(compare=False, repr=False)

    @property
    def is_finite(self) -> bool:
        return not self._attempt.has_diverged()


def list_checkpoints(path: Address, *, shared_storage: bool = True) -> list[Listed]:
    """The committed checkpoints of the run at `path`, oldest first; none if there is no run.

    One checkpoint counts as a run of one. With `shared_storage=False`, a rank also finds those
    on the other nodes' disks.
    """
    disks = Disks(None if shared_storage else find_mounts())
    folder = disks.pool(locate(path), {}, path_on_other_nodes(path))
    itself = Attempt.named(folder.name, folder.parent)
    attempts = [itself] if itself else Run(folder).attempts()
    return [Listed(each.step, str(each.folder), each) for each in attempts if each.is_committed()]
