"""Models with a `save_pretrained` of their own, such as a SentenceTransformer.

An export calls that method on a copy of the model that holds the gathered weights. A save cannot
afford to gather them. If the method is known to do nothing but write, a save makes a dry run with
tiny stand-in weights, and records which file each of them went to.
"""

import copy
import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.errors import CheckpointError, describe
from orchestrator.libraries import files_written_by
from orchestrator.libraries.hf_names import MODEL_CARD
from orchestrator.libraries.meta_copy import copy_structure, put
from orchestrator.libraries.owners import library_of, writes_own_folder
from orchestrator.libraries.recipe import NARROW, Recipe
from orchestrator.libraries.wrappers import is_a, walk
from orchestrator.tensors import dtypes
from orchestrator.tensors.devices import torch_dtype
from orchestrator.tensors.info import TensorInfo
from orchestrator.tensors.streams import is_accelerator

_CONFIG = ("transformers.configuration_utils", "PreTrainedConfig")
_ONLY_WRITE = ("sentence_transformers.", "huggingface_hub.")
_SIZES = ([32, 4, 3, 2, 1], [40, 5, 4, 3, 2])
_PLAIN = (bool, int, float, str, type(None))


def save_pretrained(
    module: nn.Module,
    members: Sequence[TensorInfo],
    values: Callable[[TensorInfo], Tensor],
    folder: str,
    **options: Any,
) -> None:
    """Call `save_pretrained` on a copy of `module`, with those of `options` that it takes."""
    clone: Any = _independent_copy(module)
    for info in members:
        put(clone, info, values(info))
    parameters = inspect.signature(clone.save_pretrained).parameters
    passes_on = library_of(clone) and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    accepted = options if passes_on else parameters
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), _NoCollectives():
            clone.save_pretrained(folder, **{k: v for k, v in options.items() if k in accepted})
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def can_dry_run(module: nn.Module) -> bool:
    """Whether the method only writes. A user's might upload the stand-ins, or overwrite a model."""
    names = ("save_pretrained", "_save_pretrained", "save")
    methods = [method for name in names if (method := getattr(type(module), name, None))]
    return writes_own_folder(module) and all(m.__module__.startswith(_ONLY_WRITE) for m in methods)


def dry_run(
    module: nn.Module, members: Sequence[TensorInfo], stored_as: Mapping[str, str]
) -> tuple[Recipe, dict[str, bytes]]:
    """Return the recipe and the small files. `stored_as` has each member's name in a checkpoint."""
    try:
        if not can_dry_run(module):
            raise CheckpointError("a save does not call a method that you wrote")
        first, second = (_dry_run(module, members, stored_as, sizes) for sizes in _SIZES)
        if first != second:
            raise CheckpointError("what it writes depends on the weights")
    except Exception as error:  # no reason to fail a save
        note = (
            f"{type(module).__name__} has a save_pretrained of its own, which cannot be run "
            f"without the live model ({describe(error)[:200]}). For that folder, restore the model "
            "and call export()."
        )
        return Recipe(notes=[note]), {}
    names = [info.name for info in members if info.name in stored_as]
    kept = {dtype: sorted(stored_as[n] for n in uncast(module, names, dtype)) for dtype in NARROW}
    return Recipe(files=first[0], uncast=kept), first[1]


def uncast(module: nn.Module, names: list[str], dtype: str) -> set[str]:
    """Return the names that the models inside `module` do not narrow to `dtype`."""
    return {
        prefix + name
        for prefix, inner in walk(module)
        if (library := library_of(inner))
        for name in library.uncast(inner, _under(names, prefix), dtype)
    }


def _under(names: list[str], prefix: str) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def settings_of(module: nn.Module) -> list[Any]:
    """Return the settings that the result of a dry run depends on."""
    return [_plain(vars(each), 0) for each in module.modules()]


def _plain(value: Any, depth: int) -> Any:
    value = (
        getattr(value, "__dict__", None) if is_a(value, *_CONFIG) or is_dataclass(value) else value
    )
    if isinstance(value, dict) and depth < 4:
        public = (k for k in value if k != "training" and not str(k).startswith("_"))
        return {key: _plain(value[key], depth + 1) for key in public}
    if isinstance(value, list | tuple):
        return [item for item in value if isinstance(item, _PLAIN)]
    return value if isinstance(value, _PLAIN) else None


def _dry_run(
    module: nn.Module, members: Sequence[TensorInfo], stored_as: Mapping[str, str], sizes: list[int]
) -> tuple[dict[str, dict[str, str]], dict[str, bytes]]:

    generator = np.random.default_rng(sizes)
    stand_ins: dict[tuple[Any, ...], str | None] = {}

    def stand_in(info: TensorInfo) -> Tensor:
        # Each has bytes of its own, and a shape that shows a transposition.
        shape = (*sizes, *[1] * 16)[: max(len(info.shape), 1)]
        count = int(np.prod(shape)) * dtypes.size_of(info.live_dtype)
        data = generator.integers(2 if info.live_dtype == "BOOL" else 64, size=count, dtype="u1")
        stand_ins[info.live_dtype, shape, data.tobytes()] = stored_as.get(info.name)
        return torch.from_numpy(data).view(torch_dtype(info.live_dtype)).view(shape)

    write = partial(save_pretrained, module, members, stand_in, create_model_card=False)
    small = files_written_by(write)
    files: dict[str, dict[str, str]] = {}
    small.pop(MODEL_CARD, None)
    for path in [path for path in small if path.endswith(".safetensors")]:
        files[path] = {}
        for name, tensor in safetensors.deserialize(small.pop(path)):
            source = stand_ins.get((tensor["dtype"], (*tensor["shape"],), bytes(tensor["data"])))
            if not source:
                raise CheckpointError(f"it computes {name!r}")
            files[path][name] = source
    if not files:
        raise CheckpointError("it writes no safetensors")
    return {path: dict(sorted(names.items())) for path, names in files.items()}, small


def _independent_copy(module: nn.Module) -> nn.Module:
    """Copy the model, so that nothing `save_pretrained` is likely to touch is the live one's."""
    copies: dict[nn.Module, nn.Module] = {}
    clone = copy_structure(module, copies, keeps_state_hooks=True)
    by_id: dict[int, Any] = {id(live): each for live, each in copies.items()}
    configs: dict[int, Any] = {}
    for each in copies.values():
        for name, value in list(vars(each).items()):
            if is_a(value, *_CONFIG) or name in ("peft_config", "_peft_config"):
                vars(each)[name] = copy.deepcopy(value, configs)
            elif isinstance(value, MethodType) and id(value.__self__) in by_id:
                vars(each)[name] = MethodType(value.__func__, by_id[id(value.__self__)])
            elif back := _references(value, by_id):
                vars(each)[name] = copy.copy(value)
                vars(vars(each)[name]).update(back)
        each._buffers = {
            n: b.cpu() if b is not None and is_accelerator(b.device) else b
            for n, b in each._buffers.items()
        }
        if is_a(each, "transformers.modeling_utils", "PreTrainedModel"):
            vars(each)["should_save_on_this_rank"] = bool  # or only rank 0 of the job would write
            vars(each.config).pop("distributed_config", None)
    return clone


def _references(helper: object, clones: Mapping[int, Any]) -> dict[str, Any]:
    """Map those attributes of `helper` that are live modules to their copies."""
    held = {} if isinstance(helper, type | nn.Module) else getattr(helper, "__dict__", {})
    return {name: clones[id(value)] for name, value in held.items() if id(value) in clones}


class _NoCollectives(TorchDispatchMode):
    """Refuses collectives, which on one rank alone would hang, or pair with one of training's."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise CheckpointError(
                f"save_pretrained calls the collective {func.overloadpacket.__name__}, but runs on "
                "one rank, with the weights already gathered. Take that call out."
            )
        return func(*args, **kwargs or {})
