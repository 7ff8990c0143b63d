"""What a checkpoint offers, whichever tool wrote it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from orchestrator.pieces import Readable
from orchestrator.storage import Location

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
RECIPE = "export_recipe.json"


@dataclass(frozen=True)
class Model:
    tensors: Mapping[str, Readable]  # tied names hold the same object
    buffers: frozenset[str] = frozenset()  # where the format tells them from parameters
    declares_ties: bool = False
    live_dtypes: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)  # config, tokenizer

    @property
    def has_ready_adapter(self) -> bool:
        return any(name.rpartition("/")[2] == ADAPTER_WEIGHTS for name in self.files)


@dataclass(frozen=True)
class Source:
    format: str
    folder: Location
    tensors: Mapping[str, Readable]  # all of them, under dotted names
    models: Mapping[str, Model]
    step: int | None = None
    ranks: int | None = None
    unchecked: tuple[str, ...] = ()  # faults of which this format would hold no evidence
    verify_rest: Callable[[], None] = lambda: None  # checks what reading `tensors` does not
