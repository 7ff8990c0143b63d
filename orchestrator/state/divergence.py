"""Finds values that are not finite in a snapshot, and remembers those that never were finite."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.formats.ours.manifest import NonFinite
from orchestrator.libraries.wrappers import is_sharded
from orchestrator.tensors.devices import flat_parts
from orchestrator.tensors.info import BUFFER, FROZEN, NUMBER, SHARDED

# Masks hold infinities, and so does a Python number such as the best loss so far.
UNTRAINED_ROLES = (BUFFER, FROZEN, NUMBER, SHARDED)
# The entries of non-tensor state that hold the user's own numbers.
USERS_ENTRIES = ("state/", "module/", "own_buffers/")
_PART_BYTES = 16 << 20


class Baseline:
    """Remembers the untrained values that were not finite when first saved, and may stay so."""

    def __init__(self, seen: Iterable[str] = (), expected: NonFinite | None = None) -> None:
        self._seen = set(seen)
        self._expected = dict(expected or {})

    def expected(self, untrained: Iterable[str], found: NonFinite) -> NonFinite:
        """Return what is no sign of divergence, after noting any new keys in `untrained`."""
        new = set(untrained) - self._seen
        self._expected |= {key: found[key] for key in new & found.keys()}
        self._seen |= new
        return dict(self._expected)


def find_non_finite(values: Iterable[tuple[str, Any]]) -> NonFinite:
    """Find the keys whose values are not finite. A key may come once for each of its pieces."""
    found = NonFinite()
    for key, value in values:
        if found.get(key) != "nan" and (kind := _worst_in(value)):
            found[key] = kind
    return found


def numbers_in(value: Any, path: str, is_log: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield the tensors, arrays and floats of a state dict, except the single numbers of a log.

    A list counts as a log. A metric may well be NaN while training is sound.
    """
    match value:
        case Tensor() if is_sharded(value):  # it is scanned by its pieces
            pass
        case Tensor() if value.is_nested:
            yield path, value.values()
        case Tensor() | np.ndarray() if value.ndim or not is_log:
            yield path, value
        case float() | np.floating() if not is_log:
            yield path, 0.0 if math.isinf(value) else value  # as when the best loss is reset
        case Mapping():
            for key, item in value.items():
                yield from numbers_in(item, f"{path}/{key}", is_log)
        case list() | tuple() | deque():
            for index, item in enumerate(value):
                if not isinstance(item, float | int | str):
                    yield from numbers_in(item, f"{path}/{index}", True)
        case _ if hasattr(value, "__dict__") and not isinstance(value, Enum | Tensor):
            yield from numbers_in(vars(value), path, is_log)


@torch.no_grad()
def _worst_in(value: Any) -> str | None:
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "fc" or np.isfinite(array).all():
            return None
        return "nan" if np.isnan(array).any() else "inf"
    is_packed = value.dtype is torch.float4_e2m1fn_x2  # which has no NaN and no infinity
    if is_packed or not (value.is_floating_point() or value.is_complex()):
        return None
    worst = None
    for part in flat_parts(value, _PART_BYTES):
        values = torch.view_as_real(part) if part.is_complex() else part
        values = values.float() if values.element_size() == 1 else values
        # A sum is many times faster than `isfinite`, but may overflow by itself.
        if not math.isfinite(values.sum()):
            least, most = map(float, values.aminmax())
            if math.isnan(most):
                return "nan"
            worst = "inf" if math.isinf(least) or math.isinf(most) else worst
    return worst
