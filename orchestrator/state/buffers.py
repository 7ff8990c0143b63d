"""Records the buffers that a checkpoint's tensors do not cover.

A non-persistent buffer, such as a rotary table, is no part of a state dict, so `to_empty` leaves it
as garbage that no load repairs. Of a persistent buffer that training changes, such as a running
mean, the tensors hold the first rank's. Unless DDP broadcasts it, each rank needs its own.
"""

import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.engines.plain import Weight
from orchestrator.state import codec
from orchestrator.tensors.fingerprints import fingerprints, sample_view
from orchestrator.tensors.host_memory import to_host_together
from orchestrator.tensors.info import BUFFER

_BUDGET = 32 << 20  # bytes, for a model's values. Every rank stores them, in every save.
_SAMPLE_SIZE = 16
_TOLERANCE = 0.02  # another engine may hold them in bfloat16
_MOST_SETTINGS = 256  # a larger dict is data

Sample = tuple[tuple[int, ...], list[complex]]  # a shape, and values from all over
Modules = Iterable[tuple[str, nn.Module]]


@dataclass(frozen=True)
class SavedBuffer:
    sample: Sample
    is_cache: bool = False  # whether it was seen to change
    settings: dict[str, Any] | None = None  # of its module
    dtype: str = ""
    data: Tensor | None = None  # as bytes, unless it was too large

    @property
    def values(self) -> Tensor | None:
        if self.data is None:
            return None
        return self.data.view(getattr(torch, self.dtype)).view(self.sample[0])

    def is_like(self, buffer: Tensor) -> bool:
        if (values := self.values) is not None:
            return are_close(values, buffer)
        places, dtype = sample_of(buffer)[1], _readable(buffer).dtype
        return are_close(*(torch.tensor(v).to(dtype) for v in (self.sample[1], places)))


@dataclass
class _Seen:
    buffer: weakref.ref[Tensor]
    version: int
    sample: Sample
    is_cache: bool
    encoded: codec.Encoded | None = None


class UnsavedBuffers:
    """Tracks one model's non-persistent buffers from one save to the next."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}

    def reset(self, modules: Modules) -> None:
        """Take the buffers' present values as the model's initial ones."""
        self._seen = {}
        buffers = {name: buffer for name, _, buffer in unsaved(modules)}
        copies = small_host_copies(buffers)
        for name, buffer in buffers.items():
            self._see(name, buffer, copies.get(name, buffer))

    def encode(self, modules: Modules) -> Iterator[tuple[str, codec.Encoded]]:
        """Encode each buffer as a `SavedBuffer`'s fields. The smallest get the budget first."""
        found = sorted(unsaved(modules), key=lambda each: each[2].nbytes)
        totals = accumulate(buffer.nbytes for *_, buffer in found)
        wanted = {
            name: buffer
            for (name, _, buffer), total in zip(found, totals, strict=True)
            if total <= _BUDGET and not ((seen := self._current(name, buffer)) and seen.encoded)
        }
        copies = dict(zip(wanted, to_host_together([*wanted.values()]), strict=True))
        for name, module, buffer in found:
            seen = self._current(name, buffer) or self._see(name, buffer, copies.get(name, buffer))
            if not (encoded := seen.encoded):
                data = copies[name].reshape(-1).view(torch.uint8) if name in copies else None
                dtype = str(buffer.dtype).removeprefix("torch.")
                fields = [seen.sample, seen.is_cache, settings_of(module), dtype, data]
                encoded = codec.encode(fields, name)
                seen.encoded = None if buffer.is_cpu else encoded
            yield name, encoded

    def _current(self, name: str, buffer: Tensor) -> _Seen | None:
        """Reading from a GPU waits for it, so there we trust the version."""
        seen = None if buffer.is_cpu else self._seen.get(name)
        return (
            seen if seen and seen.buffer() is buffer and seen.version == _version(buffer) else None
        )

    def _see(self, name: str, buffer: Tensor, values: Tensor) -> _Seen:
        seen, sample = self._seen.get(name), sample_of(values)
        is_cache = seen is not None and (seen.is_cache or repr(seen.sample) != repr(sample))
        self._seen[name] = _Seen(weakref.ref(buffer), _version(buffer), sample, is_cache)
        return self._seen[name]


def _version(buffer: Tensor) -> int:
    return 0 if buffer.is_inference() else buffer._version


def unsaved(modules: Modules) -> Iterator[tuple[str, nn.Module, Tensor]]:
    for prefix, module in modules:
        for name in sorted(module._non_persistent_buffers_set):
            buffer = module._buffers.get(name)
            if buffer is None or type(buffer) is not Tensor or buffer.layout is not torch.strided:
                continue
            # Reading one on XLA would run the graph.
            if buffer.numel() and buffer.device.type not in ("meta", "xla"):
                yield prefix + name, module, buffer


def small_host_copies(buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy the smallest buffers off their GPUs, within the budget, without a wait for each."""
    names = sorted((n for n in buffers if not buffers[n].is_cpu), key=lambda n: buffers[n].nbytes)
    names = names[: sum(total <= _BUDGET for total in accumulate(buffers[n].nbytes for n in names))]
    return dict(zip(names, to_host_together([buffers[name] for name in names]), strict=True))


def settings_of(owner: object, depth: int = 3) -> dict[str, Any]:
    """Collect the numbers and text among a module's attributes and in its config, by path."""
    fields, found = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {}), {}
    for key, value in fields.items() if len(fields) <= _MOST_SETTINGS else ():
        if type(key) is not str or key[:1] == "_" or key in ("training", "transformers_version"):
            continue
        if type(value) in (bool, int, float, str):
            found[key] = value
        elif depth > 1 and not callable(value):
            found |= {f"{key}.{path}": v for path, v in settings_of(value, depth - 1).items()}
    return found


def sample_of(buffer: Tensor) -> Sample:
    places = np.linspace(0, buffer.numel() - 1, min(_SAMPLE_SIZE, buffer.numel()), dtype=np.int64)
    values = torch.atleast_1d(_readable(buffer))
    return (*buffer.shape,), values[np.unravel_index(places, values.shape)].tolist()


def are_close(values: Tensor, live: Tensor) -> bool:
    """Whether two tensors are equal but for rounding, or an infinity for the largest number."""
    values, live = _readable(values.to("cpu", live.dtype)), _readable(live.detach().cpu())
    if live.element_size() == 1 or not (live.is_floating_point() or live.is_complex()):
        return values.tolist() == live.tolist() if live.is_floating_point() else values.equal(live)
    values, live = values.nan_to_num(torch.nan), live.nan_to_num(torch.nan)
    return torch.allclose(values, live, rtol=_TOLERANCE, atol=1e-6, equal_nan=True)


def _readable(tensor: Tensor) -> Tensor:
    """View a dtype that packs two values into a byte as bytes, since torch cannot compute on it."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.float4_e2m1fn_x2 else tensor


class OwnBuffers:
    """Tracks which of one model's persistent buffers training has changed on this rank."""

    def __init__(self) -> None:
        self._unchanged: dict[str, tuple[weakref.ref[Tensor], object]] = {}

    def reset(self, weights: Iterable[Weight], changed: Collection[str] = ()) -> None:
        """Take the buffers' present values as the initial ones, except for those in `changed`."""
        buffers = {name: each for name, each in whole_buffers(weights) if name not in changed}
        self._unchanged = {n: (weakref.ref(buffers[n]), s) for n, s in _signs(buffers).items()}

    def changed(self, weights: Iterable[Weight]) -> dict[str, Tensor]:
        """Return the buffers that have changed. The smallest get the budget first."""
        found, space = {}, _BUDGET
        buffers = sorted(whole_buffers(weights), key=lambda each: each[1].nbytes)
        signs = _signs({name: buffer for name, buffer in buffers if name in self._unchanged})
        for name, buffer in buffers:
            first = self._unchanged.get(name)
            if not first or first[0]() is not buffer or first[1] != signs[name]:
                self._unchanged.pop(name, None)
                if (space := space - buffer.nbytes) >= 0:
                    found[name] = buffer
        return found


def whole_buffers(weights: Iterable[Weight]) -> Iterator[tuple[str, Tensor]]:
    for weight in weights:
        if weight.info.role == BUFFER and type(buffer := weight.member) is Tensor:
            is_dense = buffer.layout is torch.strided and buffer.numel()
            if is_dense and weight.is_live and buffer.device.type not in ("meta", "xla"):
                yield weight.info.name, buffer


def _signs(buffers: Mapping[str, Tensor]) -> dict[str, object]:
    """Give each buffer's version, and the fingerprint of a sample of its values.

    Neither is enough alone: batch norm's kernel moves no version, and a sample may miss a write to
    a queue.
    """
    samples = fingerprints([*map(sample_view, buffers.values())])
    pairs = zip(buffers.items(), samples, strict=True)
    return {name: (_version(buffer), buffer.shape, sample) for (name, buffer), sample in pairs}
