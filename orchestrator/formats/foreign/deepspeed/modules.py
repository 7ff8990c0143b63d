"""The module's own tensors: in its `*_model_states.pt`, or in a file for each layer or expert."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from orchestrator.errors import DamageError
from orchestrator.formats import limits
from orchestrator.formats.containers.torch_zip import Archive, Archives, Concatenation
from orchestrator.formats.containers.values import value_of
from orchestrator.formats.foreign import torch_save, trees
from orchestrator.storage import Location
from orchestrator.tensors.derived import cast
from orchestrator.tensors.pieces import Readable, read_raw
from orchestrator.tensors.regions import Box, chunks_of

LAYER = re.compile(r"layer_([0-9]+)(?:-model_00)?-model_states\.pt")
_TIED = re.compile(r"(tied_modules\.[^.]+\.)(.+)")
_SAMPLE = 1024  # elements

Tensors = dict[str, Readable]


def of_module(models: Sequence[Archive], is_stage_3: bool) -> Tensors:
    """At stage 3, that is buffers and frozen weights, with `models` from all ranks."""
    main, found = models[0], Tensors()
    buffers = set(main.root["buffer_names"])
    for name, tensor in (value_of(main, main.root["module"]) or {}).items():
        # What is left of a parameter at stage 3 is a placeholder.
        if trees.is_tensor(tensor) and not (
            is_stage_3 and tensor.shape == (0,) and name not in buffers
        ):
            found[name] = tensor
    for name, shape in (main.root.get("frozen_param_shapes") or {}).items():
        parts = [model.require(model.root["frozen_param_fragments"][name]) for model in models]
        if is_stage_3:
            found[name] = Concatenation(parts).stored(name, limits.shape(shape))
        else:
            found.setdefault(name, parts[0].stored(name))
    return found


def expert_files(main: Archive) -> list[str]:
    counts = main.root.get("num_experts") or []
    counts = limits.integers(counts if isinstance(counts, list) else [counts])
    limits.check_count(sum(counts))
    return [
        f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt"
        for layer, count in enumerate(counts)
        for expert in range(count)
    ]


def of_layers(
    folder: Location, names: Sequence[str], masters: Mapping[str, Readable], archives: Archives
) -> Tensors:
    """A pipeline's. A file has its layer's own names, and does not say if the layer is tied."""
    files = {int(match[1]): match[0] for match in map(LAYER.fullmatch, names) if match}
    trained = {int(first) for name in masters if (first := name.partition(".")[0]).isdigit()}
    if missing := trained - files.keys():
        raise DamageError(f"{folder}/layer_{min(missing):02}-model_states.pt is missing")
    tied = [match for match in map(_TIED.fullmatch, masters) if match]
    found = Tensors()
    for index, name in sorted(files.items()):
        own = torch_save.load_state_dict(folder / name, archives)
        twins = (m[1] for m in tied if m[2] in own and _is_copy(own[m[2]], masters[m[0]]))
        prefix = f"{index}." if index in trained else next(twins, f"{index}.")
        found |= {prefix + key: tensor for key, tensor in own.items()}
    return found


def check_layers_are_there(folder: Location, stages: Sequence[Archive], tensors: Tensors) -> None:
    """Without ZeRO nothing lists a pipeline's layers, but the optimizers have their shapes."""
    trained = set()
    for stage in stages:
        saved = value_of(stage, stage.root.get("optimizer")) or {}
        for slots in saved.get("optimizer_state_dict", saved).get("state", {}).values():
            for moment in filter(None, map(slots.get, ("exp_avg", "momentum_buffer"))):
                trained.add((moment.shape, _sample(moment).tobytes()))  # a tie's are equal
    lacking = Counter(shape for shape, _ in trained) - Counter(t.shape for t in tensors.values())
    if lacking or not tensors:
        raise DamageError(
            f"{folder} lacks a layer_*-model_states.pt: it has fewer weights than were trained"
        )


def _is_copy(tensor: Readable, master: Readable) -> bool:
    rounded = cast(master, tensor.dtype)
    return tensor.shape == master.shape and np.array_equal(_sample(tensor), _sample(rounded))


def _sample(tensor: Readable) -> np.ndarray:
    whole = Box.whole(tensor.shape)
    return read_raw(tensor, next(chunks_of(whole, _SAMPLE)) if prod(tensor.shape) else whole)
