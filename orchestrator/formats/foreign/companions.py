"""The files beside another tool's weights. Each is carried into an export, or left out by name.

Which files a tokenizer or a model loads is their own affair, so everything is carried except what
is known to belong to training, or to be another copy of the weights.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from orchestrator.errors import DamageError, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.lfs import check_not_lfs_pointer
from orchestrator.formats.containers.torch_zip import check_zip, is_zip
from orchestrator.formats.foreign.huggingface import read_set
from orchestrator.formats.foreign.naming import visible_names
from orchestrator.formats.source import NO_CHECKSUMS, WeightSet
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    WEIGHTS,
    set_of,
    would_override,
)
from orchestrator.storage import Location

_MOST_FILES = 1000  # in one folder and those below it
_CONFIGS = re.compile(
    r"((adapter|generation|tokenizer|\w*processor)_)?config\.json|tokenizer\.json"
)
_OF_A_MODEL = re.compile(
    rf"{_CONFIGS.pattern}|(modules|special_tokens_map|added_tokens|vocab|normalizer)\.json"
    r"|(vocab|merges)\.txt|.+\.(model|tiktoken)|chat_template\..+|additional_chat_templates"
)
_OF_TRAINING = re.compile(
    r"\..*|__.*|runs|wandb|logs?|mlruns|lightning_logs|latest|zero_to_fp32\.py|trainer_state\.json"
    r"|.*\.(log|out|err|bak|part|partial|incomplete|tmp)|events\.out\..*|\w+_results\.json|export_recipe\.json"
    r"|(tmp-)?(checkpoint|global_step|step|iter|epoch)[-_]?[0-9].*"
)
_FROM_TORCH_SAVE = re.compile(r".*\.(bin|pt|pth|ckpt|pkl)")
_WEIGHTS = re.compile(
    r".*\.(bin|pt|pth|ckpt|pkl|distcp|h5|msgpack|onnx|onnx_data|ot|gguf|tflite|mlmodel|nemo)"
    r"(\.index(\.\w+)?\.json)?"
)


@dataclass
class Companions:
    files: dict[str, Callable[[], bytes]] = field(default_factory=dict)
    parts: dict[str, Callable[[], WeightSet]] = field(default_factory=dict)
    left_out: dict[str, Location] = field(default_factory=dict)

    def add(self, folder: Location, used: Collection[str], is_run: bool = False) -> None:
        """What is there already prevails. `used` are the names that have been read otherwise.

        A run's folder holds all sorts, and an adapter there is of some other step.
        """
        names = [name for name in visible_names(folder) if name not in used]
        is_models = bool(self.files) or any(
            _OF_A_MODEL.fullmatch(name) or (folder / name / ADAPTER_CONFIG).is_file()
            for name in names
        )
        has_code = any(_names_code(folder / name) for name in names)
        earlier = {*self.files, *self.parts}
        for name in names:
            found = dict(_carried(folder / name, names)) if is_models else {}
            is_unwanted = is_run and (name == ADAPTER_CONFIG or not _OF_A_MODEL.fullmatch(name))
            is_unwanted |= name.endswith(".py") and not has_code
            is_outdone = any(path in earlier or would_override(path, earlier) for path in found)
            if not found or is_outdone or is_unwanted:
                self.left_out.setdefault(name, folder / name)
                continue
            for path, file in found.items():
                if whole := set_of(path):
                    self.parts[whole] = partial(read_set, file.parent, whole.rpartition("/")[2])
                else:
                    self.files[path] = partial(_read, file)
            if (folder / name).is_folder():
                self.left_out |= {p: f for p, f in _walk(folder / name, name) if p not in found}


def _carried(place: Location, beside: Collection[str]) -> Iterator[tuple[str, Location]]:
    """Those files of an entry of the model's folder that belong to the model."""
    name = place.name
    if _OF_TRAINING.fullmatch(name):
        return
    if not place.is_folder():
        if _OF_A_MODEL.fullmatch(name) and place.is_link() and not place.is_file():
            raise DamageError(f"{place} is a link to nothing; copy the folder with `cp -L`")
        is_weights = (set_of(name) or _WEIGHTS.fullmatch(name)) and name != ADAPTER_WEIGHTS
        if not is_weights and _is_small(place):
            yield name, place
        return
    inside = dict(islice(_walk(place, name), _MOST_FILES + 1))
    is_adapter = f"{name}/{ADAPTER_CONFIG}" in inside
    weights = {path for path in inside if set_of(path) or _WEIGHTS.fullmatch(path)}
    # sentence-transformers keeps its later layers in folders. Other weights are other models'.
    layers = {path for path in weights if "modules.json" in beside and _is_layer(path, inside)}
    kept = layers | (weights & {f"{name}/{ADAPTER_WEIGHTS}"} if is_adapter else set())
    if len(inside) <= _MOST_FILES and (kept or not weights):
        for path, file in inside.items():
            is_wanted = path in kept or not (path in weights or _OF_TRAINING.fullmatch(file.name))
            if is_wanted and (set_of(path) or _is_small(file)):
                yield path, file


def _names_code(file: Location) -> bool:
    """Without that, a `.py` file is someone's script."""
    is_config = file.name.endswith("config.json") and _is_small(file)
    return file.name == "modules.json" or (is_config and b'"auto_map"' in file.read())


def _is_layer(path: str, inside: Collection[str]) -> bool:
    folder, _, name = path.rpartition("/")
    is_only_copy = name == "pytorch_model.bin" and f"{folder}/{WEIGHTS}" not in inside
    return f"{folder}/{CONFIG}" in inside and (set_of(name) == WEIGHTS or is_only_copy)


def _is_small(file: Location) -> bool:
    return file.is_file() and file.size() <= limits.METADATA_BYTES


def _walk(folder: Location, prefix: str) -> Iterator[tuple[str, Location]]:
    for name in visible_names(folder):
        if (folder / name).is_folder() and not (folder / name).is_link():
            yield from _walk(folder / name, f"{prefix}/{name}")
        else:
            yield f"{prefix}/{name}", folder / name


def _read(file: Location) -> bytes:
    check_not_lfs_pointer(file)
    data = limits.read_small(file)
    if _CONFIGS.fullmatch(file.name):
        with parsing(file):
            json.loads(data)
    return data


def verify_left_out(file: Location) -> list[str]:
    """Optimizers and other copies of the weights. Returns what it could not check."""
    if not file.is_file():
        return []
    check_not_lfs_pointer(file)
    if whole := set_of(file.name):
        read_set(file.parent, whole)
        return [NO_CHECKSUMS]
    if _FROM_TORCH_SAVE.fullmatch(file.name) and is_zip(file):
        return check_zip(file)
    return [repr(file.name)] if _WEIGHTS.fullmatch(file.name) else []
