"""A rank's shard in the dtypes that are published, made a range at a time from its snapshot."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import islice, takewhile

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.catalog import slot_name
from orchestrator.formats.ours.shard import TABLE, shard_header
from orchestrator.save.buffer import LivePiece
from orchestrator.tensors import dtypes
from orchestrator.tensors.devices import dtype_name, raw_array, torch_dtype
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.info import BUFFER, FROZEN, TensorInfo

# On more elements than this, torch would start a team of threads that spin beside training.
_SERIAL = 1 << 15
# Masks hold these, and so do the bounds that a quantizer has yet to observe.
_MAY_HOLD = {FROZEN: {"-inf"}, BUFFER: {"-inf", "inf"}}


class CastShard:
    def __init__(self, pieces: Sequence[LivePiece]) -> None:
        """Each piece's info has the dtype that it is to be cast to."""
        named = {slot_name(p.info.key, p.region, p.info.shape): p for p in pieces}
        self.header = shard_header((n, p.info.dtype, p.region.size) for n, p in named.items())
        slots = self.header.slots.items()
        self._places = [(s, named[name]) for name, s in slots if name != TABLE and s.start < s.stop]

    def fill(self, offset: int, out: Array) -> None:
        """Put the tensors' bytes from `offset` on into `out`."""
        first = bisect_right(self._places, offset, key=lambda place: place[0].stop)
        for slot, (info, _, tensor) in takewhile(
            lambda place: place[0].start < offset + len(out), islice(self._places, first, None)
        ):
            start, stop = max(slot.start, offset), min(slot.stop, offset + len(out))
            size = dtypes.size_of(info.dtype)
            values = tensor.view(-1)[(start - slot.start) // size : (stop - slot.start) // size]
            _cast(info, values, out[start - offset : stop - offset].view(f"u{size}"))


def _cast(info: TensorInfo, values: Tensor, raw: Array) -> None:
    if (source := dtype_name(values.dtype)) == info.dtype:
        raw[:] = raw_array(values)
    else:  # torch is many times faster than NumPy, and rounds alike
        target = torch.from_numpy(raw.view(np.uint8)).view(torch_dtype(info.dtype))
        torch._foreach_copy_(target.split(_SERIAL), values.float().split(_SERIAL))
    if dtypes.non_finite(raw, info.dtype):
        if source != info.dtype:  # a mask may have overflowed, which an export keeps finite
            numbers = dtypes.to_numbers(raw_array(values), source)
            raw[:] = dtypes.round_to(numbers, info.dtype, info.name, [source])
        check_finite(info.name, raw, info.dtype, info.role)


def check_finite(name: str, raw: Array, dtype: str, role: str) -> None:
    if kinds := dtypes.non_finite(raw, dtype) - _MAY_HOLD.get(role, set()):
        raise CheckpointError(
            f"{name!r} is not finite (it holds {' and '.join(sorted(kinds))}), so followers keep "
            "the last version. Go back to a finite checkpoint."
        )
