"""Whether what was trained is still finite. It runs beside the writing, on the snapshot."""

import math
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor

from orchestrator.tensors.devices import flat_parts
from orchestrator.tensors.info import BUFFER, FROZEN, NUMBER

_MOST_NAMED = 8
_PART_BYTES = 16 << 20


def find_non_finite(tensors: Iterable[tuple[str, str, Tensor]]) -> list[str]:
    """The first few keys among (key, role, values)."""
    # Masks hold infinities, and so does a Python number such as the best loss so far.
    found = (
        key
        for key, role, tensor in tensors
        if role not in (BUFFER, FROZEN)
        and not _is_finite(tensor)
        and (role != NUMBER or tensor.isnan())
    )
    return list(islice(found, _MOST_NAMED))


@torch.no_grad()
def _is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    for part in flat_parts(tensor, _PART_BYTES):
        values = torch.view_as_real(part) if part.is_complex() else part
        values = values.float() if values.element_size() == 1 else values
        # A sum is many times faster than `isfinite`, but may overflow by itself.
        if not math.isfinite(values.sum()) and not all(map(math.isfinite, values.aminmax())):
            return False
    return True
