"""The files beside another tool's weights. Each is carried into an export, or left out by name.

Which files a tokenizer or a model loads is their own affair, so everything is carried except what
is known to belong to training, or to be another copy of the weights.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice, pairwise
from typing import Any

from orchestrator.errors import DamageError, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.torch_zip import check_zip, is_zip
from orchestrator.formats.foreign import dcp, huggingface, series, torch_save, verl
from orchestrator.formats.limits import check_not_lfs_pointer, visible_names
from orchestrator.formats.source import NO_CHECKSUMS, Source, WeightSet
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
# What the Trainer, Accelerate and Lightning's Fabric keep beside the weights.
_STATE = re.compile(
    r"((?:optimizer|scheduler|scaler|sampler|dl_state_dict|custom_checkpoint)(?:_[0-9]+)?|meta)"
    r"\.(?:pt|bin|pkl)"
)
_SHARDED_OPTIMIZER = re.compile(r"optimizer_[0-9]+")
_RANDOM = re.compile(r"rng_state(?:_([0-9]{1,8}))?\.pth|random_states_([0-9]{1,8})\.pkl")


@dataclass
class Companions:
    files: dict[str, Callable[[], bytes]] = field(default_factory=dict)
    parts: dict[str, Callable[[], WeightSet]] = field(default_factory=dict)
    left_out: dict[str, Location] = field(default_factory=dict)

    def add(self, folder: Location, used: Collection[str], is_run: bool = False) -> None:
        """Add the files of `folder` that are not yet known. `used` names those read otherwise.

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
                    self.parts[whole] = partial(
                        huggingface.read_set, file.parent, whole.rpartition("/")[2]
                    )
                else:
                    self.files[path] = partial(_read, file)
            if (folder / name).is_folder():
                self.left_out |= {p: f for p, f in _walk(folder / name, name) if p not in found}


def with_companions(source: Source, path_chain: Sequence[Location]) -> Source:
    """Add the files beside the checkpoint, and in the folders that led to it, to `source`."""
    is_one_file = path_chain[-1].is_file()
    found = Companions()
    if source.format == verl.FORMAT:
        found.add(source.folder / verl.MODEL_FILES, ())
    if not is_one_file or source.format in huggingface.FORMATS:
        source = _with_training_files(source, source.folder)
    # One file of `torch.save` may lie anywhere, among things that are not for publishing.
    is_loose = bool(source.file) and not (source.folder / ADAPTER_CONFIG).is_file()
    found.add(source.folder, source.own_files, is_run=is_loose)
    folders = [source.folder, *reversed(path_chain[:-1])]
    # A Trainer's checkpoint has its shards in a folder of their own.
    if source.format.startswith("DeepSpeed") or source.folder.name == series.TRAINERS_FSDP:
        is_named, outer, left_out = len(folders) > 1, source.folder.parent, dict(found.left_out)
        found.add(outer, [source.folder.name, *series.POINTERS])
        if len(series.numbered_names(outer)) < 2:  # or else they could be another step's
            source = _with_training_files(source, outer)
        found.left_out = found.left_out if is_named else left_out
        folders = folders[1:]
    others = series.numbered_names(source.folder.parent) | series.numbered_names(source.folder)
    to_verify = [file for name, file in found.left_out.items() if name not in others]
    for inner, outer in pairwise(folders):
        found.add(outer, [inner.name, *series.POINTERS], is_run=True)
    undetectable = list(source.undetectable)

    def read_rest() -> None:
        source.read_rest()
        for read in (*found.files.values(), *found.parts.values()):
            read()
        for place in () if is_one_file else to_verify:
            undetectable.extend(_verify_left_out(place))

    notes = []
    is_final = source.format in huggingface.FORMATS and not is_one_file
    if is_final and (checkpoints := series.beside_final(source.folder)):
        notes.append(f"this is the final model, and not {checkpoints[max(checkpoints)]}")
    models = {n: replace(m, files=found.files, parts=found.parts) for n, m in source.models.items()}
    return replace(
        source,
        models=models,
        left_out={} if is_loose else found.left_out,
        notes=tuple(notes),
        undetectable=undetectable,
        read_rest=read_rest,
    )


def _carried(place: Location, beside: Collection[str]) -> Iterator[tuple[str, Location]]:
    """Yield the files at or under `place` that belong to the model, each with its path."""
    name = place.name
    if _OF_TRAINING.fullmatch(name):
        return
    if not place.is_folder():
        if _OF_A_MODEL.fullmatch(name) and place.is_link() and not place.is_file():
            raise DamageError(f"{place} is a broken link; copy the folder with `cp -L`")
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
    """Return whether `file` refers to custom code. If none does, `.py` files are mere scripts."""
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


def _verify_left_out(file: Location) -> list[str]:
    """Verify an optimizer or another copy of the weights. Return what could not be checked."""
    if dcp.recognises(visible_names(file)):  # a Trainer's optimizer
        (source := dcp.read(file)).verify()
        return source.unchecked()
    if not file.is_file():
        return []
    check_not_lfs_pointer(file)
    if whole := set_of(file.name):
        huggingface.read_set(file.parent, whole)
        return [NO_CHECKSUMS]
    if _FROM_TORCH_SAVE.fullmatch(file.name) and is_zip(file):
        return check_zip(file)
    return [repr(file.name)] if _WEIGHTS.fullmatch(file.name) else []


def _with_training_files(source: Source, folder: Location) -> Source:
    """Add what the Trainer, Accelerate or Fabric saved in `folder` to the source's lazy state."""
    state: dict[str, Callable[[], Any]] = {}
    random: dict[int, Location] = {}

    def read_sharded(place: Location) -> Any:
        return {name: read() for name, read in dcp.read(place, source.archives).state.items()}

    for name in visible_names(folder):
        if match := _STATE.fullmatch(name):
            state[match[1]] = cache(partial(torch_save.load, folder / name, source.archives))
        elif _SHARDED_OPTIMIZER.fullmatch(name):
            state[name] = cache(partial(read_sharded, folder / name))
        elif match := _RANDOM.fullmatch(name):
            random[int(match[1] or match[2] or 0)] = folder / name
        elif name == series.TRAINER_STATE:
            state["trainer_state"] = partial(limits.read_json, folder / name)

    def read_random(rank: int) -> Any:
        if rank not in random:
            raise DamageError(f"{folder} lacks the random state of rank {rank}")
        return torch_save.load(random[rank], source.archives)

    ranks = min(max(random, default=-1) + 1, limits.TENSORS)
    return replace(
        source,
        state={**state, **source.state},
        random_states=source.random_states or [partial(read_random, r) for r in range(ranks)],
    )
