"""What an export's destination holds: models that it must not lose, and files that would be stale.

All checks only read the destination, and come before anything in it is changed.
"""

import posixpath
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.export.layout import MAY_BE_A_BASE, METADATA, Export, WeightFile
from orchestrator.formats import limits
from orchestrator.formats.containers.safetensors import read_header
from orchestrator.formats.foreign import huggingface, torch_save
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    WEIGHTS,
    set_of,
    would_override,
)
from orchestrator.storage import Location, locate
from orchestrator.tensors import dtypes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import Readable, chunk_boxes, read_raw
from orchestrator.tensors.regions import Box, Shape

_NEXT_STEP = "Name another folder, or delete the old files first."
_FULL_MODEL = re.compile(r"(diffusion_pytorch_)?model(\.[\w-]+)?\.safetensors")
_CLASS_KEYS = ("model_type", "architectures", "_class_name")

_PICKLED = re.compile(
    r"(.*/)?((?:diffusion_pytorch|pytorch|adapter)_model)([^/]*)\.bin(\.index.*)?"
)
_FOR_PEOPLE = re.compile(r"(?i).*\.(md|rst)|(.*/)?(readme|license|notice|notes)[^/]*")


class Destination:
    def __init__(self, folder: Location, export: Export) -> None:
        self._folder, self._export = folder, export
        self._old = cache(self._read_old)

    def check_replaces_the_like(self) -> None:
        """Refuse unless a model replaces a model of its class, or an adapter an adapter."""
        new: dict[str, set[str]] = {}
        for file in self._export.weights:
            new.setdefault(loads_as(file.name), set()).update(file.tensors)
        full = [whole for whole in self._present if _FULL_MODEL.fullmatch(whole)]
        self._check_adapters(is_full=any(map(_FULL_MODEL.fullmatch, new)), old_full=full)
        # Another class's config would also leave weights of other names without their own.
        for whole in [*new, *(full if self._has_same_class(CONFIG) is False else ())]:
            folder, name = posixpath.split(whole)
            if name == ADAPTER_WEIGHTS or self._has_same_class(posixpath.join(folder, CONFIG)):
                continue
            check_nothing_is_lost(self._folder, self._old(whole), new.get(whole, ()))

    def guarded(self) -> Export:
        """Return the export with weights that raise when read if they are no longer finite."""
        weights = [
            FiniteCheck(self._folder, partial(self._old, loads_as(file.name))).guard(file)
            for file in self._export.weights
        ]
        return replace(self._export, weights=weights) if self._present else self._export

    def _check_adapters(self, is_full: bool, old_full: Collection[str]) -> None:
        """Refuse a wrong pair: loaders apply a folder's adapter to the model beside it."""
        folder, small_files = self._folder, self._export.small_files
        if ADAPTER_CONFIG in small_files:
            base = _config(small_files[ADAPTER_CONFIG]).get("base_model_name_or_path")
            if not is_full and self._is_merged() and not self._is_at(base):
                raise CheckpointError(
                    f"{folder} holds a merged model, to which this adapter would be applied a "
                    f"second time. {_NEXT_STEP}"
                )
        elif is_full and ADAPTER_WEIGHTS in self._present and (folder / ADAPTER_CONFIG).is_file():
            raise CheckpointError(
                f"{folder} holds an adapter, which would be applied to this model on loading. "
                + _NEXT_STEP
            )
        for base in self._export.merged_bases if old_full else ():
            # A relative path may have been meant from another working folder.
            is_namesake = posixpath.basename(base.rstrip("/")) == folder.name
            if self._is_at(base) or (is_namesake and not self._is_merged()):
                raise CheckpointError(
                    f"{folder} holds the adapter's base model, which the merged one would replace. "
                    "Name another folder."
                )

    def _is_at(self, address: object) -> bool:
        with suppress(CheckpointError, ValueError):
            return isinstance(address, str) and str(locate(address)) == str(self._folder)
        return False

    def _is_merged(self) -> bool:
        for file in self._present.get(WEIGHTS, ()):
            with suppress(CheckpointError):
                marks = read_header(file).metadata.items()
                return METADATA.items() <= marks and not MAY_BE_A_BASE.items() <= marks
        return False

    def _has_same_class(self, path: str) -> bool | None:
        """Return whether the old and new config name one class, or None if that is unknown."""
        if path not in self._export.small_files or not (self._folder / path).is_still_file():
            return None
        old = _config(partial(limits.read_small, self._folder / path))
        new = _config(self._export.small_files[path])
        if not any(old.get(key) for key in _CLASS_KEYS):
            return None
        shared = [key for key in _CLASS_KEYS if old.get(key) and new.get(key)]
        return bool(shared) and all(old[key] == new[key] for key in shared)

    @cached_property
    def _present(self) -> dict[str, list[Location]]:
        """The old files that may hold weights, by the name under which they load."""
        found: dict[str, list[Location]] = {}
        for folder in {"", *map(posixpath.dirname, self._export.names)}:
            for name in (self._folder / folder if folder else self._folder).names():
                if may_hold_weights(path := posixpath.join(folder, name)):
                    found.setdefault(loads_as(path), []).append(self._folder / path)
        return found

    def _read_old(self, whole: str) -> dict[str, Readable]:
        files = self._present.get(whole, [])
        safe = [file for file in files if file.name.endswith(".safetensors")]
        return {name: t for file in safe or files for name, t in weights_in(file).items()}


def check_nothing_is_lost(folder: Location, old: Collection[str], new: Collection[str]) -> None:
    if lost := set(old) - set(new):
        raise CheckpointError(
            f"{folder} holds a model with tensors that this export lacks: "
            f"{format_names(lost)}. {_NEXT_STEP}"
        )


class FiniteCheck:
    """Refuses new NaNs and infinities. A tensor may keep the kinds that it held, as masks do."""

    def __init__(self, folder: Location, old: Callable[[], Mapping[str, Readable] | None]) -> None:
        """`old` gives the tensors that are to be replaced, or None if they cannot be read."""
        self._folder, self._old = folder, old
        self._allowed = cache(self._held_before)

    def guard(self, file: WeightFile) -> WeightFile:
        checked = {n: _Checked(n, t, t.dtype, t.shape, self) for n, t in file.tensors.items()}
        return replace(file, tensors=checked)

    def check(self, name: str, raw: Array, dtype: str) -> None:
        kinds = dtypes.non_finite(raw, dtype)
        if kinds and self._old() != {} and (new := sorted(kinds - self._allowed(name))):
            raise CheckpointError(
                f"{name!r} is not finite (it holds {' and '.join(new)}), so the weights in "
                f"{self._folder} stay as they are. Go back to a finite checkpoint, or name another "
                "folder."
            )

    def _held_before(self, name: str) -> set[str]:
        if not (tensor := (self._old() or {}).get(name)):
            return {"-inf"}  # a new mask
        chunks = (read_raw(tensor, box) for box in chunk_boxes(tensor))
        return {kind for raw in chunks for kind in dtypes.non_finite(raw, tensor.dtype)}


@dataclass(frozen=True, eq=False)
class _Checked:
    name: str
    source: Readable
    dtype: str
    shape: Shape
    finite: FiniteCheck

    def fill(self, box: Box, out: Array) -> None:
        self.source.fill(box, out)
        self.finite.check(self.name, out, self.dtype)


def old_shards(folder: Location) -> tuple[str, ...]:
    """Return the name of the first shard of each set of weights in `folder`."""
    return tuple(name for name in folder.names() if "-00001-of-" in name)


def may_hold_weights(path: str) -> bool:
    return path.endswith(".safetensors") or bool(torch_save.NAME.fullmatch(path))


def weights_in(file: Location) -> Mapping[str, Readable]:
    """Return the tensors in `file`, or none if it is damaged or holds something else."""
    with suppress(CheckpointError, FileNotFoundError, IsADirectoryError):
        if not file.name.endswith(".safetensors"):
            return torch_save.read_file(file).tensors
        return huggingface.read_safetensors(file).tensors
    return {}


def _config(read: Callable[[], bytes]) -> dict[str, Any]:
    with suppress(CheckpointError), parsing("a config"):
        return dict(limits.parse_json(read()))
    return {}


def loads_as(path: str) -> str:
    """Return one name for all files of a set of weights, however split and in either format."""
    if match := _PICKLED.fullmatch(path):
        stem = match[2].removeprefix("pytorch_")
        path = f"{match[1] or ''}{stem}{match[3]}.safetensors{match[4] or ''}"
    return set_of(path) or path


def old_weights(present: Collection[str], new: Collection[str]) -> list[str]:
    """Return the old weights and adapter configs that `new` replaces, however they are split."""
    # Loaders prefer safetensors, so those must also make way for the older format.
    sets, configs = set(map(loads_as, new)), {n for n in new if n.endswith(ADAPTER_CONFIG)}
    return [name for name in present if name in configs or set_of(name) in sets]


def overriding(present: Collection[str], new: Collection[str]) -> list[str]:
    """Return the old small files that would override `new`. They may have been edited by hand."""
    left = [name for name in present if name not in new]
    # Beside a processor that stays, templates are that processor's, unless the export has its own.
    keeps_templates = any(name.endswith("processor_config.json") for name in left) and not any(
        "chat_template" in name or name.endswith("processor_config.json") for name in new
    )
    # An adapter with weights has refused the export by now, but a config alone would fail a load.
    lone = ADAPTER_CONFIG if WEIGHTS in map(loads_as, new) else None
    found = (name for name in left if would_override(name, new) or name == lone)
    return [name for name in found if not (keeps_templates and "chat_template" in name)]


def is_for_people(name: str) -> bool:
    """Return whether a file is documentation, of which the destination keeps its own."""
    return bool(_FOR_PEOPLE.fullmatch(name))
