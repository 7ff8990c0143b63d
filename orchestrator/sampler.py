"""Deals out batches so that training resumes exactly, at any world size."""

import operator
import os
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import lru_cache
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from orchestrator.errors import CheckpointError


class ElasticSampler:
    """A `batch_sampler` whose global batch at a step is the same at every world size.

    The epochs, each shuffled anew, follow one another without a gap, so every batch is full. The
    sampler has no state, and so it does not matter how far a loader has read ahead. Starting a
    loader on it leaves torch's RNG as it was, and the loader's workers are seeded for each batch.
    So dropout and augmentation after a resume are those of an unbroken run.

    Args:
        dataset: Anything with a length.
        batch_size: That of all ranks together. Each rank gets a slice of it.
        seed: Of the order, and of the loader's workers. The same on all ranks.
        shuffle: False keeps the dataset's order.
        start: How many steps are done, as `restore()` returns it.
        stop: The last step. By default the batches never end.
        skip: Batches to leave out. `{60: 20}` passes over the 20 that would have followed step 60.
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
        skip: Mapping[int, int] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(dataset, Sized) or not len(dataset):
            raise CheckpointError(
                "ElasticSampler needs a dataset that has a length and is not empty"
            )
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
                f"batch_size is the global batch size, and {batch_size} is too small for {size} "
                "ranks"
            )
        self._rank, self._ranks = own, size
        self._is_wrapped = False
        self._samples = len(dataset)
        self._seed, self._shuffles = _whole_number("seed", seed, 0), shuffle
        self._start = _whole_number("start", start, 0)
        self._stop = None if stop is None else _whole_number("stop", stop, 0)
        if not isinstance(skip := skip or {}, Mapping):
            raise CheckpointError(
                f"skip must say how many batches to leave out after which step, as {{60: 20}} "
                f"does, not {skip!r}"
            )
        self._skips = {
            _whole_number("a step in skip", step, 0): _whole_number("a count in skip", batches, 0)
            for step, batches in skip.items()
        }

    def __iter__(self) -> Iterator[list[int]]:
        if self._is_prepared():  # Accelerate deals the batches out to the ranks in turn
            return self._batches(range(self._ranks))
        _loader_seed.expect()
        return self._batches([self._rank])

    def __len__(self) -> int:
        if self._stop is None:
            raise TypeError("an ElasticSampler has no end, unless it is given stop=")
        return max(self._stop - self._start, 0) * (self._ranks if self._is_wrapped else 1)

    @property
    def drop_last(self) -> bool:
        """Note that Accelerate is wrapping the sampler: it reads this, then divides the length."""
        self._is_wrapped = bool(_accelerate() and _accelerate().PartialState._shared_state)
        self._before_start(0)  # it starts a stateful loader at once
        return True

    @property
    def sampler(self) -> Any:
        """A stand-in whose `set_epoch` tells us that a prepared loader is about to start."""
        return SimpleNamespace(set_epoch=self._before_start)

    def _before_start(self, epoch: int) -> None:
        if self._is_wrapped:
            _loader_seed.expect()

    def _is_prepared(self) -> bool:
        """Whether Accelerate's wrapper iterates. Its other ways of sharding are refused."""
        loader = _accelerate() and _accelerate().GradientState().active_dataloader
        chain = [loader]
        while chain[-1] is not None and chain[-1] is not self:
            chain.append(getattr(chain[-1], "batch_sampler", None))
        wrappers = chain[:-1] if chain[-1] is self else []
        shard = next((each for each in wrappers if hasattr(each, "num_processes")), None)
        if shard and shard.num_processes != self._ranks:
            raise CheckpointError(
                f"Accelerate shards the data {shard.num_processes} ways, so give ElasticSampler "
                "that world_size, and the rank in the data parallel group"
            )
        dispatches = bool(wrappers) and hasattr(loader, "split_batches") and self._ranks > 1
        if dispatches or (shard.split_batches if shard else self._is_wrapped and self._ranks > 1):
            raise CheckpointError(
                "with ElasticSampler, iterate the loader that accelerator.prepare returned, and "
                "leave dispatch_batches, split_batches and use_stateful_dataloader off"
            )
        return shard is not None

    def _batches(self, ranks: Iterable[int]) -> Iterator[list[int]]:
        _loader_seed.take_back()
        order, size = lru_cache(maxsize=1)(self._order), self._batch_size
        for step in count(self._start) if self._stop is None else range(self._start, self._stop):
            first = size * (step + sum(n for after, n in self._skips.items() if after <= step))
            for rank in ranks:
                share = range(rank * size // self._ranks, (rank + 1) * size // self._ranks)
                places = (divmod(first + at, self._samples) for at in share)
                batch = _Batch(int(order(epoch)[index]) for epoch, index in places)
                batch.entropy = [self._seed, first + share.start]
                yield batch

    def _order(self, epoch: int) -> Any:
        if not self._shuffles:
            return range(self._samples)
        # Of NumPy's generators, only this one is promised to stay the same in later versions.
        return np.random.RandomState(np.random.MT19937([self._seed, epoch])).permutation(
            self._samples
        )


class _LoaderSeed:
    """A DataLoader draws a seed from torch's RNG between its `iter` and `next` of the sampler.

    A resumed run starts one more loader than an unbroken one, so each such draw is taken back.
    """

    _before: torch.Tensor | None = None

    def expect(self) -> None:
        self.take_back()  # with workers, `iter` comes twice
        self._before = torch.get_rng_state()

    def take_back(self) -> None:
        before, self._before = self._before, None
        if before is not None:
            generator = torch.Generator().set_state(before)
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
            if generator.get_state().equal(torch.get_rng_state()):  # nothing else has drawn
                torch.set_rng_state(before)


_loader_seed = _LoaderSeed()


class _Batch(list[int]):
    """A batch that seeds the worker that receives it, whose own seed repeats with each loader."""

    entropy: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, ([*self], self.entropy)


def _received(indices: list[int], entropy: list[int]) -> list[int]:
    if get_worker_info():
        first, second, third = np.random.SeedSequence(entropy).generate_state(3).tolist()
        random.seed(first)
        np.random.seed(second)
        torch.default_generator.manual_seed(third)
    return indices


def _accelerate() -> Any:
    return sys.modules.get("accelerate.state")


def _place_in_job() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise CheckpointError(f"{name} must be a whole number from {least} up, not {value!r}")
    return operator.index(value)
