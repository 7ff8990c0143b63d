"""Where the tensors of DeepSpeed's expert and tensor parallel layers belong."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from orchestrator.libraries.wrappers import is_a
from orchestrator.tensors.info import PART
from orchestrator.tensors.live import Block, Place
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box, index_at, strides_of


def places_in(modules: Iterable[tuple[str, Any]]) -> Iterator[tuple[Any, Place]]:
    for prefix, module in modules:
        if is_a(module, "deepspeed.moe.sharded_moe", "MOELayer") and module.ep_group is not None:
            yield from _experts(prefix, module)
        elif is_a(module, "deepspeed.module_inject.layers", "TensorParallel_Layer"):
            for name, parameter in module.named_parameters(recurse=False):
                if module.tp_world_size > 1 and (place := _slice(prefix + name, module, parameter)):
                    yield parameter, place


def name_ties(module: Any, saved: Mapping[str, Readable]) -> dict[str, Readable]:
    """Name a pipeline's tied layers, which a checkpoint without ZeRO has only by number."""
    specs = (
        module._layer_specs
        if is_a(module, "deepspeed.runtime.pipe.module", "PipelineModule")
        else ()
    )
    tied = {
        str(n): f"tied_modules.{spec.key}" for n, spec in enumerate(specs) if hasattr(spec, "key")
    }
    parts = ((*name.partition("."), tensor) for name, tensor in saved.items())
    return {tied.get(first, first) + dot + rest: tensor for first, dot, rest, tensor in parts}


def _experts(prefix: str, layer: Any) -> Iterator[tuple[Any, Place]]:
    experts = layer.experts.deepspeed_experts
    for index, expert in enumerate(experts, dist.get_rank(layer.ep_group) * len(experts)):
        for name, tensor in (*expert.named_parameters(), *expert.named_buffers()):
            yield tensor, Place(f"{prefix}experts.deepspeed_experts.{index}.{name}")


def _slice(name: str, layer: Any, parameter: Any) -> Place | None:
    """Place a tensor parallel slice by the map that AutoTP leaves for universal checkpoints."""
    described = getattr(parameter, "ds_autotp_universal_checkpoint_meta", None) or {}
    if described.get("replicated"):
        return None
    # With no map in boxes, each rank's slice is a tensor of its own, for this size alone.
    own = Place(f"{name}{PART}tp-{layer.tp_index}-of-{layer.tp_world_size}")
    if not (mapping := described.get("conversion", {}).get("affine_map")):
        return own
    shape, share = tuple(mapping["logical_shape"]), mapping["ranks"][layer.tp_index]
    local, blocks = tuple(share["shard_shape"]), []
    for piece in share["pieces"]:
        (source, source_strides), (start, strides) = piece["source"], piece["dest"]
        is_box = (*source_strides,) == strides_of(shape) and (*strides,) == strides_of(local)
        if not is_box or piece.get("scale", 1) != 1:
            return own
        box = Box(index_at(start, local), tuple(piece["shape"]))
        blocks.append(Block(box, index_at(source, shape)))
    return Place(None, shape, tuple(blocks))
