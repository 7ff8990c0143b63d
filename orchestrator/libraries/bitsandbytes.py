"""Quantized layers and optimizers, which are mostly those of bitsandbytes.

The layers' `load_state_dict` does not take all that their `state_dict` gives.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrator.libraries.wrappers import is_a

_CODE = "bitsandbytes.nn"


def is_quantized(module: object) -> bool:
    return is_a(module, _CODE, "Linear4bit") or is_a(module, _CODE, "Linear8bitLt")


def unpack(module: Any) -> None:
    """Undo the rearranging of a 4-bit weight by inference on a CPU, as its `state_dict` does."""
    if getattr(vars(module).get("quant_state"), "packing_format_for_cpu", False):
        module.state_dict()


def scales(modules: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield the scales of 4-bit weights, which the state dict lacks once a weight is sharded."""
    for prefix, layer in modules:
        if state := _quant_state(layer):
            yield from ((f"{prefix}weight.{n}", t) for n, t in state.as_dict(packed=True).items())


def take_scales(modules: Iterable[tuple[str, Any]], entries: Mapping[str, Any]) -> set[str]:
    """Load the scales, before `load_state_dict`. Return the names of the entries that were used."""
    taken: set[str] = set()
    for prefix, layer in modules:
        if is_a(layer, _CODE, "Linear8bitLt") and layer.state.SCB is not None:
            # The first forward has moved them to where the load does not look.
            layer.weight.CB, layer.weight.SCB = layer.weight.data, layer.state.SCB
        elif state := _quant_state(layer):
            names = (f"{prefix}weight.{name}" for name in state.valid_qs_keys + _packed(state))
            if own := {name: entries[name] for name in names if name in entries}:
                taken.update(own)
                if f"{prefix}weight.quant_map" not in own:  # `save_frozen=False` kept what changed
                    own = dict(scales([(prefix, layer)])) | own
                # In place, since the layer, its weight and FSDP's views of that all hold it.
                vars(state).update(vars(type(state).from_dict(own, state.absmax.device)))
    return taken


def quantizes_state(optimizer: Any) -> bool:
    if is_a(optimizer, "bitsandbytes.optim.optimizer", "Optimizer8bit"):
        return bool(optimizer.args.optim_bits == 8)
    return is_a(optimizer, "torchao.optim.adam", "_AdamBase") and optimizer.block_size < math.inf


def _quant_state(layer: Any) -> Any:
    if not is_a(layer, _CODE, "Linear4bit"):
        return None
    return getattr(getattr(layer, "weight", None), "quant_state", None) or layer.quant_state


def _packed(state: Any) -> list[str]:
    return [f"quant_state.{kind}" for kind in state.valid_qs_type_keys]
