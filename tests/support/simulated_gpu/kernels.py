"""Runs each operator on the device by queueing its CPU kernel, on views of the device's memory."""

from functools import cache, lru_cache, partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from . import native
from .activity import is_watched, note
from .streams import as_the_device, current_queue

aten = torch.ops.aten
_TAKE_HOST_INDICES = ("aten::index", "aten::_index_put_impl_")
_ONLY_WRITE = ("aten::fill_", "aten::zero_", "aten::normal_", "aten::uniform_", "aten::bernoulli_")
_SEQUENCES = (list, tuple)
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Layout(NamedTuple):
    shape: tuple
    strides: tuple
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor):
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def empty(self, device):
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def zeros(self):
        tensor = self.empty("cpu")
        tensor.untyped_storage().fill_(0)
        return tensor


def host_view(tensor):
    return torch.ops.simulated_gpu.host_view.default(tensor)


def bytes_in(tensor):
    """Count each element of a broadcast tensor once."""
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return min(prod(sizes), tensor.numel()) * tensor.element_size()


def launch(op, *args, **kwargs):
    with as_the_device():
        given = dict(zip(_schema(op).names, args, strict=False)) | kwargs
        # The dispatcher turns the 2 of `x % 2` into a tensor, and back into a number for Python.
        for name in _schema(op).refuse_numbers:
            if isinstance(value := given.get(name), int | float | complex):
                given[name] = torch.tensor(
                    value, dtype=torch.result_type(_tensors(given)[0], value)
                )
        return _launch(op, given)


def _launch(op, given):
    schema, device = _schema(op), _device_of(op, given)
    queue = current_queue(device.index)
    # A kernel gets its host arguments by value, at the launch.
    on_host = _map(lambda each: host_view(each) if each.is_cuda else each.clone(), given)
    if "device" in given:
        on_host["device"] = torch.device("cpu")
    if "generator" in schema.names:
        on_host["generator"] = _draw(given.get("generator"), device)

    if None not in schema.returned and not schema.outs:
        queue.add(partial(op, **on_host))
        results = [given[name] for name in schema.returned]
    else:
        needs_values = _needs_values(op, given)
        if not needs_values and (layouts := _predict(op, on_host)) is not None:
            compute = partial(_compute, op, on_host)
        else:
            if needs_values:
                note("wait", "value", device.index)
            queue.drain()
            values = _compute(op, on_host)
            layouts, compute = _map(Layout.of, values), lambda: values
        results = [
            _place(layout, given[name] if name else None, device)
            for name, layout in zip(schema.returned, layouts, strict=True)
        ]
        queue.add(partial(_store, compute, _map(host_view, results)))
    if is_watched():
        _count(op, given, results, device)
    return tuple(results) if len(results) > 1 else next(iter(results), None)


class _Schema:
    """The names of an operator's arguments, by what it does with them."""

    def __init__(self, op):
        arguments, results = op._schema.arguments, op._schema.returns
        written = {frozenset(a.alias_info.before_set): a for a in arguments if a.is_write}
        self.operator = op._schema.name
        self.names = [each.name for each in arguments]
        self.written = [each.name for each in arguments if each.is_write]
        # A result that is none of the arguments has the name None.
        self.returned = [
            each.alias_info and written[frozenset(each.alias_info.before_set)].name
            for each in results
        ]
        self.outs = [each.name for each in arguments if each.is_out and each.name in self.returned]
        self.refuse_numbers = [each.name for each in arguments if "Tensor" in str(each.type)]
        if torch._C._should_allow_numbers_as_tensors(self.operator.removeprefix("aten::")):
            self.refuse_numbers = []


_schema = cache(_Schema)


def _map(function, value, kind=Tensor):
    """Apply a function to each tensor, as torch's slower `tree_map_only` does."""
    if value is None or type(value) in (int, float, bool):  # most are, and `isinstance` is slow
        return value
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: _map(function, each, kind) for name, each in value.items()}
    if isinstance(value, _SEQUENCES):
        return tuple(_map(function, each, kind) for each in value)
    return value


def _tensors(value):
    _map((found := []).append, value)
    return found


def _device_of(op, given):
    tensors = _tensors(given)
    devices = {each.device for each in tensors if each.is_cuda or each.ndim}
    if _schema(op).operator in _TAKE_HOST_INDICES and given["self"].is_cuda:
        for index in _tensors(given["indices"]):
            index.to(given["self"].device)  # as torch does, and that waits
        devices = {each.device for each in tensors if each.is_cuda}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {names}")
    device = devices.pop() if devices else given["device"]
    return torch.device("cuda", native.library().get_device()) if device.index is None else device


def _draw(generator, device):
    """Advance a device's generator now, and return a CPU generator for the kernel to use later."""
    generator = generator or torch.cuda.default_generators[device.index]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator().manual_seed(hash((generator.initial_seed(), offset)))


def _needs_values(op, given):
    """Say whether the host must see values to go on, as for `item()`, or for a result's size."""
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(given["indices"]))
    return not _NEED_VALUES.isdisjoint(op.tags)


def _compute(op, arguments):
    outs = {name: arguments[name].new_empty(0) for name in _schema(op).outs}
    results = op(**arguments | outs)
    return results if len(_schema(op).returned) > 1 else (results,)


def _predict(op, arguments):
    """Find the layouts of the results by a trial on zeros, or None if the kernel refuses those."""
    described = _map(Layout.of, arguments)
    described.pop("generator", None)
    return _trial(op, "generator" in arguments, **described)


@lru_cache(maxsize=10_000, typed=True)
def _trial(op, is_random, /, **described):
    arguments = _map(Layout.zeros, described, Layout)
    if is_random:
        arguments["generator"] = torch.Generator()
    try:
        return _map(Layout.of, _compute(op, arguments))
    except (RuntimeError, IndexError):
        return None


def _place(layout, out, device):
    """Return where a result goes: into `out`, if the caller gave one, or into new memory."""
    if out is None:
        return _map(lambda each: each.empty(device), layout, Layout)
    return resize(out, layout.shape)


def _store(compute, targets):
    for target, value in zip(targets, compute(), strict=True):
        for own_target, own_value in zip(_tensors(target), _tensors(value), strict=False):
            assert own_target.shape == own_value.shape, "a result's size depended on values"
            own_target.copy_(own_value)


def _count(op, given, results, device):
    def size(value):
        return sum(bytes_in(each) for each in _tensors(value) if each.is_cuda)

    schema = _schema(op)
    unread = schema.written if schema.operator in _ONLY_WRITE else schema.outs
    read = size([value for name, value in given.items() if name not in unread])
    fresh = [each for name, each in zip(schema.returned, results, strict=True) if not name]
    written = size([given.get(name) for name in schema.written]) + size(fresh)
    note("kernel", schema.operator, device.index, read=read, written=written)


def resize(tensor, shape, memory_format=None):
    if tuple(shape) != tensor.shape:
        storage, offset = tensor.untyped_storage(), tensor.storage_offset()
        if (size := (offset + prod(shape)) * tensor.element_size()) > storage.nbytes():
            old = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            new = old.new_empty(size)
            new[: len(old)].copy_(old)
            storage = new.untyped_storage()
        tensor.set_(storage, offset, shape)
    return tensor


def dropout(tensor, chance, is_training):
    """The CPU's kernel takes no generator, and would draw from the host's."""
    keep = 1 if is_training is False else 1 - chance
    mask = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(keep)
    return tensor * mask * (1 / keep if keep else 0), mask
