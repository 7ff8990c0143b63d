"""What a checkpoint offers, whichever tool wrote it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from orchestrator.errors import parsing
from orchestrator.formats import limits
from orchestrator.storage import Location
from orchestrator.tensors.pieces import Readable, chunk_boxes, read_raw
from orchestrator.util.threads import default_workers, prefetch_map


@dataclass(frozen=True)
class Model:
    tensors: Mapping[str, Readable]  # tied names hold the same object
    buffers: frozenset[str] = frozenset()  # where the format tells them from parameters
    # Those that the model's `state_dict()` made, where the format tells them from its weights.
    derived: frozenset[str] | None = None
    live_dtypes: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)  # config, tokenizer

    @property
    def parameters(self) -> int:
        return count_elements(t for name, t in self.tensors.items() if name not in self.buffers)

    def read_json(self, name: str) -> dict[str, Any]:
        with parsing(name):
            return dict(limits.parse_json(self.files[name]()))


def count_elements(tensors: Iterable[Readable]) -> int:
    """A tie counts once."""
    return sum(prod(tensor.shape) for tensor in {id(t): t for t in tensors}.values())


@dataclass(frozen=True)
class Source:
    format: str
    folder: Location
    tensors: Mapping[str, Readable]  # all of them, under dotted names
    models: Mapping[str, Model]
    step: int | None = None
    ranks: int | None = None
    unchecked: tuple[str, ...] = ()  # faults of which this format would hold no evidence
    verify_reads: Callable[[], None] = lambda: None  # what was read is verified only after this
    verify_rest: Callable[[], None] = lambda: None  # checks what reading `tensors` does not

    def verify(self) -> int:
        """Read everything, and check all that the format allows. Returns the tensors' bytes."""
        chunks = ((tensor, box) for tensor in self.tensors.values() for box in chunk_boxes(tensor))
        size = sum(prefetch_map(lambda chunk: read_raw(*chunk).nbytes, chunks, default_workers()))
        self.verify_rest()
        return size
