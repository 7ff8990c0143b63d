"""`ElasticSampler`."""

import operator
import os
from collections.abc import Iterator, Sized
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np
import torch.distributed as dist

from orchestrator.errors import CheckpointError


class ElasticSampler:
    """A `batch_sampler` whose global batch at a step is the same at every world size.

    The epochs, each shuffled anew, follow one another without a gap, so every batch is full. The
    sampler has no state, and so it does not matter how far a loader has read ahead.

    Args:
        dataset: Anything with a length.
        batch_size: That of all ranks together. Each rank gets a slice of it.
        seed: The same on all ranks.
        shuffle: False keeps the dataset's order.
        start: How many steps are done, as `restore()` returns it.
        stop: The last step. By default the batches never end.
        rank: With `world_size`, the place in the data parallel group, if that is not all ranks.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        seed: int = 0,
        shuffle: bool = True,
        start: int = 0,
        *,
        stop: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(dataset, Sized) or not len(dataset):
            raise CheckpointError("ElasticSampler needs a dataset with a length, and not empty")
        if (rank is None) != (world_size is None):
            raise CheckpointError("give both rank and world_size, or neither")
        if rank is None:
            rank, world_size = _place_in_job()
        size = _whole_number("world_size", world_size, 1)
        if (own := _whole_number("rank", rank, 0)) >= size:
            raise CheckpointError(f"rank must be below world_size, which is {size}, not {rank}")
        self._batch_size = _whole_number("batch_size", batch_size, 1)
        if self._batch_size < size:
            raise CheckpointError(
                f"batch_size is that of all ranks together, and {batch_size} is too few for {size}"
            )
        self._share = range(own * self._batch_size // size, (own + 1) * self._batch_size // size)
        self._samples = len(dataset)
        self._seed = _whole_number("seed", seed, 0) if shuffle else None
        self._start = _whole_number("start", start, 0)
        self._stop = None if stop is None else _whole_number("stop", stop, 0)

    def __iter__(self) -> Iterator[list[int]]:
        order = lru_cache(maxsize=1)(self._order)
        for step in count(self._start) if self._stop is None else range(self._start, self._stop):
            places = (divmod(step * self._batch_size + at, self._samples) for at in self._share)
            yield [int(order(epoch)[index]) for epoch, index in places]

    def __len__(self) -> int:
        if self._stop is None:
            raise TypeError("an ElasticSampler has no end, unless it is given stop=")
        return max(self._stop - self._start, 0)

    def _order(self, epoch: int) -> Any:
        if self._seed is None:
            return range(self._samples)
        # Of NumPy's generators, only this one is promised to stay the same in later versions.
        return np.random.RandomState(np.random.MT19937([self._seed, epoch])).permutation(
            self._samples
        )


def _place_in_job() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise CheckpointError(f"{name} must be a whole number from {least} up, not {value!r}")
    return operator.index(value)
