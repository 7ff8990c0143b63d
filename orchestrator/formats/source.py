"""What a checkpoint offers, whichever tool wrote it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from orchestrator.errors import parsing
from orchestrator.formats import limits
from orchestrator.storage import Location
from orchestrator.tensors.pieces import Readable, chunk_boxes, read_raw
from orchestrator.util.threads import default_workers, prefetch_map

OTHER_STEPS = "whether all ranks' files are from the same step"
NO_CHECKSUMS = "flipped bytes, or shards from another step"
MASTER = "fp32_param"  # among a parameter's optimizer state: the weight itself, before rounding


class WeightSet(NamedTuple):
    """A safetensors file, or an index and its shards."""

    tensors: Mapping[str, Readable]
    metadata: Mapping[str, str] = {}


@dataclass(frozen=True)
class Model:
    tensors: Mapping[str, Readable]  # tied names hold the same object
    buffers: frozenset[str] = frozenset()  # where the format tells them from parameters
    # Those that the model's `state_dict()` made, where the format tells them from its weights.
    derived: frozenset[str] | None = None
    live_dtypes: Mapping[str, str] = field(default_factory=dict)
    omitted: Mapping[str, str] = field(default_factory=dict)  # digests of frozen weights, by name
    # Entries of its state dict that our format keeps apart. None for one that is no tensor.
    extra_state: Callable[[], Mapping[str, Readable | None]] = dict
    files: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)  # config, tokenizer
    # Further weights, by their paths: a second adapter, or the head of a sentence model.
    parts: Mapping[str, Callable[[], WeightSet]] = field(default_factory=dict)
    # Of a Hugging Face folder: the name of the weights' file, and that file's metadata.
    file_name: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    is_ordered: bool = True  # as its state dict was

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
    file: Location | None = None  # if it is that alone
    own_files: Collection[str] = ()  # in `folder`, those that the tensors come from
    absent: Mapping[str, str] = field(
        default_factory=dict
    )  # listed tensors, and where they are not
    missing_index: Location | None = None  # if it is one shard of several
    left_out: Mapping[str, Location] = field(default_factory=dict)  # files that no model takes
    notes: tuple[str, ...] = ()
    # Another tool's optimizers, schedulers and so on, as plain values with tensors still unread.
    state: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    random_states: Sequence[Callable[[], Any]] = ()  # likewise, by rank
    # Faults of which it would hold no evidence. Reading may bring more to light.
    unchecked: Callable[[], list[str]] = list
    verify_reads: Callable[[], None] = lambda: None  # what was read is verified only after this
    verify_rest: Callable[[], None] = lambda: None  # checks what reading `tensors` does not

    @property
    def place(self) -> Location:
        return self.file or self.folder

    def verify(self) -> int:
        """Read everything, and check all that the format allows. Returns the tensors' bytes."""
        chunks = ((tensor, box) for tensor in self.tensors.values() for box in chunk_boxes(tensor))
        size = sum(prefetch_map(lambda chunk: read_raw(*chunk).nbytes, chunks, default_workers()))
        self.verify_rest()
        return size
