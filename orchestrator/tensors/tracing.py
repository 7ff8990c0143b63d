"""Runs a library's function on placeholders, to learn what it does with each tensor.

Conversions of weights mostly rename, cut, join and transpose. Traced, they can be read a box at a
time, where the function itself would need whole tensors.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from orchestrator.tensors.derived import Concat, Reshape, narrow, permute
from orchestrator.tensors.devices import dtype_name, load, placeholder, raw_array
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box, Shape

Conversion = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


def trace(function: Conversion, inputs: Mapping[str, Readable]) -> dict[str, Readable]:
    """Return `function(inputs)` lazily. A result that takes arithmetic is a `Computed`."""
    given = {name: placeholder(tensor.shape, tensor.dtype) for name, tensor in inputs.items()}
    tracer = _Tracer()
    for name, tensor in given.items():
        tracer.note(tensor, inputs[name], {name})
    with torch.no_grad(), tracer:
        results = function(given)
    outputs = {}
    for name, result in results.items():
        _, readable, needs = tracer.seen.get(id(result), (None, None, set(inputs)))
        outputs[name] = readable or Computed(
            function, inputs, name, frozenset(needs), dtype_name(result.dtype), tuple(result.shape)
        )
    return outputs


@dataclass(frozen=True, eq=False)
class Computed:
    """A result that tracing cannot follow. Reading it calls the function on whole tensors."""

    function: Conversion
    inputs: Mapping[str, Readable]
    name: str
    needs: frozenset[str]  # the inputs that it depends on
    dtype: str
    shape: Shape

    # Only the last call's results are kept, which bounds the memory.
    _last: ClassVar[dict[Conversion, Mapping[str, Tensor]]] = {}
    _lock: ClassVar = threading.Lock()

    def fill(self, box: Box, out: Array) -> None:
        with self._lock, torch.no_grad():
            if self.function not in self._last:
                self._last.clear()
                whole = {name: load(t, Box.whole(t.shape)) for name, t in self.inputs.items()}
                self._last[self.function] = self.function(whole)
            result = self._last[self.function][self.name]
        out[...] = raw_array(result[box.slices_in(Box.whole(self.shape))])


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        # By id: the tensor, which keeps that id taken; how to read it; the inputs behind it.
        self.seen: dict[int, tuple[Tensor, Readable | None, set[str]]] = {}

    def note(self, tensor: Tensor, readable: Readable | None, needs: set[str]) -> None:
        self.seen[id(tensor)] = (tensor, readable, needs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        operands = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        known = [self.seen.get(id(tensor), (tensor, None, set())) for tensor in operands]
        needs = set().union(*(needs for *_, needs in known))
        if func._schema.is_mutable and operands[0].is_meta:
            self._forget(operands[0], needs)
            return result
        results = [t for t in tree_leaves(result) if isinstance(t, Tensor)]
        sources = [readable for _, readable, _ in known if readable]
        is_clear = sources and len(sources) == len(known)
        is_clear = is_clear and all(t.dtype == operands[0].dtype for t in (*operands, *results))
        name = func.overloadpacket.__name__
        derived = _derive(name, sources, args[1:], results) if is_clear else iter(())
        for tensor in results:
            self.note(tensor, next(derived, None), needs)
        return result

    def _forget(self, changed: Tensor, needs: set[str]) -> None:
        memory = changed.untyped_storage()._cdata
        for tensor, _, before in list(self.seen.values()):
            if tensor.untyped_storage()._cdata == memory:
                self.note(tensor, None, before | needs)


def _derive(
    operation: str, sources: list[Readable], options: Any, results: list[Tensor]
) -> Iterator[Readable]:
    """Yield a way to read each result, or nothing for an operation that we cannot follow."""
    source, shape = sources[0], tuple(results[0].shape) if results else ()
    order = list(range(len(source.shape)))
    call: Any = (operation, *options)
    match call:
        case ("alias" | "detach" | "clone" | "_to_copy", *_):
            yield source
        case ("view" | "_unsafe_view" | "squeeze" | "unsqueeze", *_):
            yield Reshape(source, shape)
        case ("t",):
            yield permute(source, order[::-1])
        case ("transpose", first, second):
            order[first], order[second] = order[second], order[first]
            yield permute(source, order)
        case ("permute", dims):
            yield permute(source, [order[dim] for dim in dims])
        case ("slice", dim, start, stop) | ("slice", dim, start, stop, 1):
            kept = range(source.shape[dim])[start:stop]
            yield narrow(source, order[dim], kept.start, len(kept))
        case ("select", dim, index):
            yield Reshape(narrow(source, order[dim], index % source.shape[dim], 1), shape)
        case ("unbind", *rest):
            dim = order[rest[0] if rest else 0]
            yield from (Reshape(narrow(source, dim, i, 1), shape) for i in range(len(results)))
        case ("split" | "split_with_sizes", _, *rest):
            dim, start = order[rest[0] if rest else 0], 0
            for result in results:
                yield narrow(source, dim, start, result.shape[dim])
                start += result.shape[dim]
        case ("cat", *rest):
            yield Concat(sources, order[rest[0] if rest else 0])
        case ("stack", *rest):
            dim = (rest[0] if rest else 0) % len(shape)
            slab = (*shape[:dim], 1, *shape[dim + 1 :])
            yield Concat([Reshape(each, slab) for each in sources], dim)
