"""What a model's library has said about its folder, so that an export needs no model code."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple

from orchestrator.errors import CheckpointError
from orchestrator.libraries.hf_names import CONFIG, GENERATION_CONFIG

RECIPE = "export_recipe.json"
NARROW = ("BF16", "F16")


class Fold(NamedTuple):
    """One adapter's change to one layer."""

    adapter: str
    scale: float = 1
    is_transposed: bool = False
    parameter: str = "weight"
    rows: Sequence[int] = ()  # of trained tokens, which replace those of the base


@dataclass(frozen=True)
class Recipe:
    """How to make a model's folder from its base's state dict. docs/format.md has the fields."""

    weights_file: str | None = None
    tied: dict[str, str] = field(default_factory=dict)  # the owner of each alias
    ignored: list[str] = field(default_factory=list)
    converted: dict[str, Any] = field(default_factory=dict)  # an expression, by its name on disk
    files: dict[str, dict[str, str]] = field(default_factory=dict)  # in place of the above
    uncast: dict[str, list[str]] | None = None  # by dtype: those that are not narrowed to it
    notes: list[str] = field(default_factory=list)
    # Of a model with adapters.
    adapters: dict[str, dict[str, str]] = field(default_factory=dict)  # like `files`
    base_files: list[str] = field(default_factory=lambda: [CONFIG, GENERATION_CONFIG])
    active_adapters: list[str] = field(default_factory=list)
    folds: dict[str, list[Fold]] | None = None
    unmergeable: str = "this model has no LoRA adapter"

    def encode(self) -> bytes:
        usual = asdict(Recipe())
        return json.dumps({k: v for k, v in vars(self).items() if v != usual[k]}).encode()

    @classmethod
    def decode(cls, saved: dict[str, Any]) -> "Recipe":
        known = {each.name: saved[each.name] for each in fields(cls) if each.name in saved}
        for name, cuts in saved.get("disk_names", {}).items():  # format 1
            for disk_name, *place in cuts:
                known.setdefault("converted", {})[disk_name] = ["part", name, *place]
        if "folds" in known:
            known["folds"] = {n: [Fold(*f) for f in each] for n, each in known["folds"].items()}
        return cls(**known)

    def with_merge(self, stages: Sequence["Recipe"]) -> "Recipe":
        """Add what each stage of a pipeline knows about merging its own layers' adapters."""
        if refusing := [stage for stage in stages if stage.folds is None]:
            return replace(self, unmergeable=refusing[0].unmergeable)
        folds = {layer: each for stage in stages for layer, each in (stage.folds or {}).items()}
        return replace(self, active_adapters=stages[0].active_adapters, folds=folds)

    def check_mergeable(self) -> None:
        if self.folds is None:
            raise CheckpointError(f"cannot merge: {self.unmergeable}. Export it without merging.")
