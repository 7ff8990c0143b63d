"""The plan that opens a Checkpointer: do all ranks really see the same storage?"""

from contextlib import suppress
from typing import Any

from orchestrator.control.plan import ARRIVE, Decision, Plan, Reports, Step, World
from orchestrator.control.session import Job, Session
from orchestrator.engines.companions import tokenizer_files
from orchestrator.engines.training_state import TrainingState
from orchestrator.errors import CheckpointError
from orchestrator.export.staging import new_token
from orchestrator.formats.run import CONTROL, Run
from orchestrator.jobs.plans import ARRIVAL, BACKGROUND, EVERY, MAIN
from orchestrator.storage import Location


class Open(Job):
    """Its result is the latest epoch that any node knows of."""

    def __init__(self, session: Session, run: Run, given: tuple[Any, ...], tokenizer: Any) -> None:
        super().__init__(session)
        self._run = run
        self._given = given
        self._tokenizer = tokenizer
        self._probe: Location | None = None
        self.tokenizer_files: dict[str, bytes] = {}

    def plan(self) -> Plan:
        shared = "" if self.session.world.shared_storage else ", shared_storage=False"
        steps = (
            ARRIVAL,
            Step("place_probe", MAIN, BACKGROUND, (ARRIVE,), decide=_probes),
            Step("find_probe", EVERY, BACKGROUND, ("place_probe",)),
        )
        return Plan(f"Checkpointer({str(self._run.folder)!r}{shared})", steps, "find_probe")

    def arrive(self) -> None:
        self.state = TrainingState(*self._given)
        self.state.optimizers(self.state.weights())  # refuses what a save would refuse

    def place_probe(self) -> tuple[str, int]:
        if self._run.folder.is_file():
            raise CheckpointError(f"{self._run.folder} is a file; a run needs a folder")
        if self._tokenizer is not None:
            self.tokenizer_files = tokenizer_files(self._tokenizer)
        self._probe = self._run.folder / CONTROL / f"probe-{new_token()}"
        self._probe.write([])
        return self._probe.name, self._run.latest_epoch()

    def find_probe(self) -> int:
        name, epoch = self.told["place_probe"]
        if not (self._run.folder / CONTROL / name).appears(self.session.timeout / 2):
            raise CheckpointError(
                f"{self._run.folder} is not the folder that the main rank sees under that path. "
                "Use storage that every node mounts, or pass shared_storage=False."
            )
        return int(epoch)

    def wind_up(self, failed: bool) -> None:
        if self._probe:
            with suppress(OSError):
                self._probe.remove()


def _probes(reports: Reports, world: World, memory: dict[str, Any]) -> Decision:
    epoch = max(epoch for _, epoch in reports.values())
    return Decision(
        by_rank={rank: (reports[disk[0]][0], epoch) for disk in world.disks for rank in disk}
    )
