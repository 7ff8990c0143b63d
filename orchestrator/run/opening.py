"""The plan that opens a Checkpointer: which ranks really see the same storage?"""

from contextlib import suppress
from typing import Any

from orchestrator.control.plan import ARRIVE, Plan, Step, all_reports
from orchestrator.control.session import Job, Session
from orchestrator.errors import CheckpointError
from orchestrator.export.staging import new_token
from orchestrator.formats.ours.run import CONTROL, Run
from orchestrator.libraries.companions import tokenizer_files
from orchestrator.save.plan import ARRIVAL, BACKGROUND, EVERY, FIRST, MAIN
from orchestrator.save.reports import Opened
from orchestrator.state.training_state import TrainingState
from orchestrator.storage import Location


class Open(Job):
    def __init__(
        self, session: Session, run: Run, typed: str, given: tuple[Any, ...], tokenizer: Any
    ) -> None:
        super().__init__(session)
        self._run = run
        self._typed = typed
        self._given = given
        self._tokenizer = tokenizer
        self._probe: Location | None = None
        self.tokenizer_files: dict[str, bytes] = {}

    def plan(self) -> Plan:
        steps = (
            ARRIVAL,
            Step("place_probe", MAIN, BACKGROUND, (ARRIVE,), decide=all_reports),
            Step("find_probe", EVERY, BACKGROUND, ("place_probe",), decide=all_reports),
            Step("read_epoch", FIRST, BACKGROUND, ("find_probe",)),
        )
        return Plan(
            f"Checkpointer({self.session.format_path(self._run.folder)})", steps, "read_epoch"
        )

    def arrive(self) -> None:
        self.state = TrainingState(*self._given)
        self.state.optimizers(self.state.weights())  # refuses what a save would refuse

    def place_probe(self) -> tuple[str, str]:
        folder = self._run.folder
        # Listing comes first, because some object stores create a missing bucket on a write.
        if not folder.names() and folder.is_file():
            raise CheckpointError(f"{folder} is a file; a run needs a folder")
        if self._tokenizer is not None:
            self.tokenizer_files = tokenizer_files(self._tokenizer)
        token = new_token()
        self._probe = self._probe_of(token)
        self._probe.write([])
        return token, str(folder)

    def find_probe(self) -> int:
        """The first main rank whose probe this rank sees."""
        tokens = {main: token for main, (token, _) in sorted(self.results["place_probe"].items())}
        own = self.session.world.main_of(self.session.rank)
        if not self._probe_of(tokens[own]).wait_until_visible(self.session.timeout / 2):
            raise CheckpointError(
                f"{self._run.folder} is not the folder that the main rank sees under that path. "
                "Use storage that every node mounts, or pass shared_storage=False."
            )
        seen = set((self._run.folder / CONTROL).names())
        return int(min([own, *(m for m, t in tokens.items() if self._probe_of(t).name in seen)]))

    def read_epoch(self) -> Opened:
        world, probes = self.session.world, self.results["place_probe"]
        mains = tuple(self.results["find_probe"][main] for main in world.mains)
        folders = {world.nodes[main]: path for main, (_, path) in probes.items()}
        pooled = Run(self.session.pool(self._run.folder, folders, self._typed))
        return Opened(mains, folders, probes[0][0], pooled.latest_epoch())

    def clean_up(self, failed: bool) -> None:
        if self._probe:
            with suppress(OSError):
                self._probe.remove()

    def _probe_of(self, token: str) -> Location:
        return self._run.folder / CONTROL / f"probe-{token}"
