"""What a transformers model needs beside its weights, and the names that those have on disk."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from orchestrator.libraries.hf_names import CONFIG
from orchestrator.tensors.regions import strides_of


def freeze_configs(model: Any) -> dict[str, Any]:
    configs = {
        CONFIG: model.config,
        "generation_config.json": getattr(model, "generation_config", None),
    }
    return {name: copy.deepcopy(config) for name, config in configs.items() if config is not None}


def config_files(twin: Any, configs: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    configs[CONFIG].architectures = [type(twin).__name__]
    configs[CONFIG].dtype = twin.dtype
    for name, config in configs.items():
        yield name, config.to_json_string().encode()


def with_initial_buffers(model: Any, module: Any) -> Any:
    """A copy of one of its modules with buffers alone, filled as `from_pretrained` fills them."""
    alone = object.__new__(type(module))
    vars(alone).update({k: v for k, v in vars(module).items() if not isinstance(v, Tensor)})
    buffers = {name: b.detach().clone() for name, b in module._buffers.items() if b is not None}
    vars(alone).update(_parameters={}, _modules={}, _buffers=buffers)
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        model._init_weights(alone)  # it may well want the parameters too
    return alone


def naming_recipe(twin: Any, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The ties that loading restores, and each tensor whose name or cut differs on disk.

    `tensors` are placeholders under the base model's names.
    """
    tied = {
        alias: owner
        for alias, owner in getattr(twin, "all_tied_weights_keys", {}).items()
        if alias in tensors and owner in tensors
    }
    fresh = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    names = {id(tensor): name for name, tensor in fresh.items()}
    with _CopiesAsViews():
        on_disk = revert_weight_conversion(twin, dict(fresh))
    parts: dict[str, list[Any]] = {}
    for disk_name, view in on_disk.items():
        name = names.get(id(view if view._base is None else view._base))
        if name and (place := _place_in(fresh[name], view)):
            parts.setdefault(name, []).append([disk_name, *place])
    # A tensor that is computed, not cut, keeps its name in memory, which transformers also loads.
    disk_names = {
        name: cuts
        for name, cuts in parts.items()
        if sum(on_disk[cut[0]].numel() for cut in cuts) == fresh[name].numel()
        and on_disk.get(name) is not fresh[name]
    }
    return {"tied": tied, "disk_names": disk_names}


class _CopiesAsViews(TorchFunctionMode):
    """Makes `contiguous` and `clone` keep the strides that tell where a part came from."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs or {})


def _place_in(whole: Tensor, view: Tensor) -> tuple[list[int], list[int], list[int]] | None:
    """`view` as a box of `whole` and the dimensions that it keeps, if it is one."""
    if not whole.numel():
        return None
    strides = strides_of(tuple(whole.shape))
    offset = int(view.storage_offset())
    start = [offset // stride % n for stride, n in zip(strides, whole.shape, strict=True)]
    size = [1] * whole.ndim
    dims: list[int] = []
    for length, stride in zip(view.shape, view.stride(), strict=True):
        fitting = (
            dim
            for dim in range(whole.ndim)
            if dim not in dims
            and strides[dim] == stride
            and start[dim] + length <= whole.shape[dim]
        )
        if (dim := next(fitting, None)) is None:
            return None
        dims.append(dim)
        size[dim] = length
    return start, size, dims
