"""A weight of a tensor subclass, such as a quantized one, as the plain tensors that are stored."""

from dataclasses import replace

from orchestrator.engines.plain import Holding, Weight, cut_whole
from orchestrator.state.holder import layout_name, local_of
from orchestrator.state.subclasses import is_composite, leaves, numbers_in
from orchestrator.tensors.devices import dtype_name
from orchestrator.tensors.info import PART
from orchestrator.tensors.regions import Box


def stored_parts(weight: Weight) -> list[Weight]:
    if not (weight.pieces and is_composite(weight.pieces[0][1])):
        return [weight]
    info, local = weight.info, local_of(weight.member)
    inner = leaves(local)
    if [(each.shape, each.dtype) for each in inner.values()] == [(local.shape, local.dtype)]:
        # A mere wrapper, as for training in float8. It is stored as the plain weight would be.
        pieces = [(at, leaf) for at, view in weight.pieces for leaf in leaves(view).values()]
        return [replace(weight, pieces=pieces)]
    # Nothing says how the parts of a shard lie in those of the whole, and a load cannot set a scale
    # that is a Python number. Either goes into the name, so that only the same finds it.
    regions, numbers = [region for region, _ in weight.pieces], numbers_in(local)
    is_portable = regions == [Box.whole(info.shape)] and not numbers
    layout = "" if is_portable else layout_name(regions, numbers) + PART
    parts = []
    for path, tensor in inner.items():
        suffix, dtype, shape = PART + layout + path, dtype_name(tensor.dtype), tuple(tensor.shape)
        aliases = tuple(alias + suffix for alias in info.aliases)
        own = info._replace(
            key=info.key + suffix, dtype=dtype, shape=shape, live_dtype=dtype, aliases=aliases
        )
        holding = Holding(shape, tensor, cut_whole, tensor.dtype)
        parts.append(Weight(own, cut_whole(tensor), holding, tensor, weight.is_placed))
    return parts
