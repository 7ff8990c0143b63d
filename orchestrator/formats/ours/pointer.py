"""A small file that stands for a commit, in the folders where Ray Train and Tune keep theirs."""

import json
from dataclasses import asdict, dataclass

from orchestrator.errors import CheckpointError, parsing
from orchestrator.formats import limits
from orchestrator.formats.ours.run import Run
from orchestrator.storage import Location, locate

POINTER = "orchestrator-checkpoint.json"


@dataclass(frozen=True)
class Pointer:
    run: str
    name: str  # of the commit's folder, which the Trainer may move within the run
    step: int
    settings: dict[str, str]  # of the optimizers' groups, as the job that saved it had built them

    @classmethod
    def decode(cls, data: bytes, file: object) -> "Pointer":
        with parsing(file):
            document = limits.parse_json(data)
            settings = {str(key): str(value) for key, value in document["settings"].items()}
            return cls(str(document["run"]), str(document["name"]), int(document["step"]), settings)

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()


def pointed_at(folder: Location) -> Location:
    pointer = Pointer.decode(limits.read_small(folder / POINTER), folder / POINTER)
    for attempt in Run(locate(pointer.run)).attempts():
        if attempt.name == pointer.name and attempt.is_committed():
            return attempt.folder
    raise CheckpointError(
        f"{folder} stands for step {pointer.step} of {pointer.run}, which is not there. It may "
        "have been pruned; to keep the best checkpoints, give the Checkpointer keep_best."
    )
