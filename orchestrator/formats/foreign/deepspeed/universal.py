"""What `ds_to_universal` writes: under `zero/`, a folder of whole tensors for each weight."""

from collections.abc import Sequence
from math import prod
from typing import Any

from orchestrator.errors import DamageError, parsing
from orchestrator.formats.containers.torch_zip import Archives
from orchestrator.formats.foreign import torch_save, trees
from orchestrator.formats.foreign.deepspeed.partitions import Shapes, inner_state, place_of
from orchestrator.formats.foreign.naming import visible_names
from orchestrator.storage import Location
from orchestrator.tensors.derived import Reshape
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Shape

FOLDER = "zero"
_MASTER = "fp32.pt"


class Universal:
    def __init__(
        self, folder: Location, stages: Sequence[Sequence[Shapes]], archives: Archives
    ) -> None:
        """`stages` has the shapes in each buffer, for each pipeline stage."""
        self._folder, self._stages, self._archives = folder / FOLDER, stages, archives
        self._shapes = {n: shape for stage in stages for each in stage for n, shape in each.items()}
        if any("/" in name or name.startswith(".") for name in self._shapes):
            raise DamageError(f"the name of a weight leads out of {self._folder}")

    def masters(self) -> dict[str, Readable]:
        return {name: self._read(name, _MASTER, shape) for name, shape in self._shapes.items()}

    def common(self) -> dict[str, Any]:
        with parsing(file := self._folder / "optimizer_state.pt"):
            return dict(torch_save.load(file, self._archives))

    def optimizer(self) -> dict[str, Any]:
        """As `partitions.optimizer_of`."""
        common = self.common()
        inner = inner_state(common) or {"state": {}, "param_groups": common["param_groups"]}
        files = {f for name in self._shapes for f in visible_names(self._folder / name)} - {_MASTER}
        state, groups = {}, [group | {"params": []} for group in inner["param_groups"]]
        for index, shapes in (each for stage in self._stages for each in enumerate(stage)):
            key, number = place_of(inner["param_groups"], index)
            groups[number]["params"] += shapes
            # At stage 3, the step is only in the first rank's flat state.
            step = {k: v for k, v in inner["state"].get(key, {}).items() if k == "step"}
            for name, shape in shapes.items():
                own = {file.removesuffix(".pt"): self._read(name, file, shape) for file in files}
                state[name] = step | own
        return {"state": state, "param_groups": groups}

    def _read(self, name: str, file_name: str, shape: Shape) -> Any:
        with parsing(file := self._folder / name / file_name):
            value = torch_save.load(file, self._archives)
            if isinstance(value, dict):
                return value["param"]  # whole, whereas `shape` may be one tensor parallel rank's
            is_flat = trees.is_tensor(value) and value.shape == (prod(shape),)
            if file_name == _MASTER and not is_flat:
                raise DamageError(f"{file} does not hold the weight that the model lists")
            return Reshape(value, shape) if is_flat and file_name != "step.pt" else value
