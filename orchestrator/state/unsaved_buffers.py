"""Buffers that are not persistent, such as rotary tables.

They are no part of a state dict, so `to_empty` leaves them as garbage that no load repairs. A save
records a few values of each, and a restore warns of those that differ.
"""

import cmath
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.libraries.wrappers import is_a

_SAMPLE_SIZE = 16
_TOLERANCE = 0.02  # another engine may hold them in bfloat16

Sample = tuple[tuple[int, ...], list[complex]]  # a shape, and values from all over
Modules = Iterable[tuple[str, nn.Module]]


class UnsavedBuffers:
    """Of one model. Those that are seen to change are caches, and are left out from then on."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[weakref.ref[Tensor], int, Sample]] = {}
        self._caches: set[str] = set()

    def samples(self, modules: Modules) -> dict[str, Sample]:
        samples = {}
        for name, buffer in _unsaved(modules):
            if name in self._caches:
                continue
            version = 0 if buffer.is_inference() else buffer._version
            seen = self._seen.get(name)
            if not seen or seen[0]() is not buffer or seen[1] != version:
                self._seen[name] = (weakref.ref(buffer), version, _sample(buffer))
                if seen and not _are_close(seen[2], self._seen[name][2]):
                    self._caches.add(name)
                    continue
            samples[name] = self._seen[name][2]
        return samples


def differing(modules: list[tuple[str, nn.Module]], saved: Mapping[str, Any] | None) -> set[str]:
    """With nothing `saved`, transformers can still tell what its own buffers should hold."""
    if saved is None:
        saved = {name: _sample(buffer) for name, buffer in _as_initialised(modules)}
    return {
        name
        for name, buffer in _unsaved(modules)
        if name in saved
        and saved[name][0] == buffer.shape
        and not _are_close(saved[name], _sample(buffer))
    }


def _as_initialised(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, Tensor]]:
    owners = [m for m in modules if is_a(m[1], "transformers.modeling_utils", "PreTrainedModel")]
    for prefix, module in modules if owners else ():
        above = [owner for at, owner in owners if prefix.startswith(at)]
        if above and any(_unsaved([(prefix, module)])):
            from orchestrator.libraries.transformers import with_initial_buffers

            yield from _unsaved([(prefix, with_initial_buffers(above[-1], module))])


def _unsaved(modules: Modules) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in modules:
        for name in sorted(module._non_persistent_buffers_set):
            buffer = module._buffers.get(name)
            # Reading one on XLA would run the graph.
            is_dense = type(buffer) is Tensor and buffer.layout is torch.strided
            if buffer is not None and is_dense and buffer.device.type not in ("meta", "xla"):
                yield prefix + name, buffer


def _sample(buffer: Tensor) -> Sample:
    places = np.linspace(0, buffer.numel() - 1, min(_SAMPLE_SIZE, buffer.numel()), dtype=np.int64)
    values = torch.atleast_1d(buffer)
    return (*buffer.shape,), values[np.unravel_index(places, values.shape)].tolist()


def _are_close(first: Sample, second: Sample) -> bool:
    return first[0] == second[0] and all(
        cmath.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=1e-6) or (a != a and b != b)
        for a, b in zip(first[1], second[1], strict=True)
    )
