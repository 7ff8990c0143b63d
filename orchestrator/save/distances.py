"""Measures how far apart the ranks' replicas are, by their sketches, against what rounding does."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.tensors import dtypes
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.info import TensorInfo

# What rounding may do to a weight, as a share of its values' size.
_TIGHT = 2**-13
_LOOSE = 2**-5  # a few units in the last place of bfloat16
_FOR_STATE = 4  # times as much, since an optimizer's state follows the latest gradients
_OF_SKETCHES = 2**-20  # two kernels' sketches of the same values may be this far apart


class Sketches(NamedTuple):
    """One rank's sketches of some pieces."""

    lengths: list[int]
    widths: bytes  # for each piece: the bytes of a float, or 0 if it must be equal
    values: bytes  # float32

    @classmethod
    def of(cls, pieces: Iterable[tuple[TensorInfo, Array]], most_values: int) -> "Sketches":
        short, widths = [], []
        for info, values in pieces:
            with np.errstate(all="ignore"):
                short.append(_shorten(values, most_values).astype(np.float32))
            widths.append(dtypes.size_of(info.dtype) if info.may_drift else 0)
        return cls([*map(len, short)], bytes(widths), np.concatenate(short).tobytes())


class Distances:
    """Each rank's distances from the first. Arrays have a row a rank, and a column a piece."""

    def __init__(self, by_rank: Sequence[Sketches], splits_model: bool) -> None:
        lengths, widths = by_rank[0].lengths, np.frombuffer(by_rank[0].widths, np.uint8)
        starts = np.cumsum([0, *lengths[:-1]])
        table = np.stack([np.frombuffer(own.values, np.float32) for own in by_rank]).astype(float)
        with np.errstate(all="ignore"):
            is_same = (table == table[0]) | (np.isnan(table) & np.isnan(table[0]))
            gaps = np.where(is_same, 0, np.nan_to_num(np.abs(table - table[0]), nan=np.inf))
            sizes = np.where(np.isfinite(table[0]), np.abs(table[0]), 0)
            usual = np.sqrt(np.add.reduceat(sizes**2, starts) / lengths) + np.finfo(float).tiny
            shares = gaps / np.maximum(sizes, np.repeat(usual, lengths))
            self._worst = np.maximum.reduceat(shares, starts, axis=1)
            self._overall = np.sqrt(np.add.reduceat(gaps**2, starts, axis=1) / lengths) / usual
        # Ranks that split a model each compute a replica's gradient, and often in half precision.
        self._tolerance = np.where(splits_model | (widths == 2), _LOOSE, _TIGHT) * (widths > 0)

    def differ_at_all(self) -> Array:
        return self._worst > _OF_SKETCHES

    def differ_as_weights(self) -> Array:
        """Go by the worst block, so that one row counts in a large tensor."""
        return np.asarray(self._worst > self._tolerance)

    def differ_as_state(self, share: float = 1) -> Array:
        """Go by the whole piece, since the gradients of rare rows are mostly noise."""
        return np.asarray(self._overall > share * _FOR_STATE * self._tolerance)


def _shorten(values: Array, most: int) -> Array:
    """Add values up with random signs, which keeps distances in proportion to their size."""
    if len(values) <= most:
        return values
    rows = np.pad(values, (0, -len(values) % most)).reshape(-1, most)
    return np.asarray((rows * np.random.default_rng(0).choice([-1, 1], rows.shape)).sum(0))
