"""A rank's place in its training data. Lightning alone would begin the epoch's data anew."""

import math
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, SequentialSampler

from orchestrator import CheckpointError, ElasticSampler


class FitDataPosition:
    """Watches the loaders without drawing from them, so a fit sees the same random numbers."""

    def __init__(self, fit_loop: Any, is_exact: bool) -> None:
        self._loop, self._is_exact = fit_loop, is_exact
        self._marks: dict[str, Any] = {}
        self.saved: dict[str, Any] = {}
        fit_loop._load_combined_loader_states = self._before_first_iterator

    def _before_first_iterator(self) -> None:
        type(self._loop)._load_combined_loader_states(self._loop)
        self.mark("iter")

    def mark(self, moment: str) -> None:
        """Note the RNGs. A loader draws its seeds at "iter", its sampler at the first "next"."""
        version, words, gauss = random.getstate()
        self._marks[moment] = (
            (version, np.array(words, np.uint32), gauss),
            np.random.get_state(),
            [generator.get_state() for generator in self._generators()],
        )

    def state_dict(self) -> dict[str, Any]:
        loaders = self._loop._combined_loader
        own = loaders._state_dicts()
        self.mark("now")
        return {
            "marks": dict(self._marks),
            "layouts": self._layouts(),
            "loaders": own if len(own) == len(loaders.flattened) else [],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state

    def reshard_state_dict(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Keep only the layouts, since random numbers and loaders' states are one rank's own."""
        return {"layouts": states[0].get("layouts")}

    def convert(self, batches: int, progress: dict[str, Any]) -> int:
        """Return how many of today's batches hold the samples done in the saved epoch."""
        trainer, old, new = self._loop.trainer, self.saved.get("layouts") or [], self._layouts()
        before, now = progress["batches_per_epoch"], trainer.num_training_batches
        is_alike = (before, progress["world_size"]) == (now, trainer.world_size)
        if old == new or (not old and is_alike):
            return int(min(batches, now))
        has_place = any(hasattr(getattr(e, "dataset", e), "state_dict") for e in self._loaders())
        keeps_states = is_alike and [o[1] for o in old] == [n[1] for n in new]
        if not keeps_states:
            self.saved.pop("loaders", None)
        if not batches and (keeps_states or not has_place):
            return 0
        found = {
            batches * old_size / size if order == old_order and size and old_size else math.nan
            for (old_order, old_size), (order, size) in zip(old, new, strict=False)
        }
        same = found.pop() if len(found) == 1 and not has_place else math.nan
        if same % trainer.accumulate_grad_batches == 0:
            return int(min(same, now))
        if self._is_exact:
            raise CheckpointError(
                f"the training data is {batches} batches into an epoch on {progress['world_size']} "
                "rank(s), and no step of today's loaders begins at the same sample. Resume with "
                "the ranks, batch size and seed of the save, or from the end of an epoch. To "
                "accept some repeated samples, pass exact_data=False to ManagedCheckpoint."
            )
        if math.inf in (before, now):  # then take each rank's batch size to be as it was
            before, now = trainer.world_size, progress["world_size"]
        batches = batches * now // before if math.isnan(same) else int(min(same, now))
        return int(batches - batches % trainer.accumulate_grad_batches)

    def _layouts(self) -> list[list[Any]]:
        return [_layout_of(each, self._loop.trainer.world_size) for each in self._loaders()]

    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    def go_to(self, batches: int) -> None:
        """Skip `batches` of the current epoch. With 0, go to the end of the last epoch."""
        fetcher, self._marks = self._loop._data_fetcher, self.saved.get("marks", self._marks)
        if states := self.saved.get("loaders"):
            self._loop._combined_loader._load_state_dicts(states)
            iter(fetcher)
            fetcher.fetched += batches
        elif batches:
            is_first_epoch = not self._loop.trainer.current_epoch
            for loader in self._loaders():
                if is_first_epoch and getattr(loader, "persistent_workers", False):
                    loader._iterator = None  # only a new one draws its workers' seed
            self._rewind("iter")
            iter(fetcher)
            self._rewind("next")
            for _ in range(batches):
                if isinstance(batch := next(fetcher), Iterator):  # for a `dataloader_iter`
                    next(batch)
        self._rewind("now")

    def _rewind(self, moment: str) -> None:
        if moment in self._marks:
            (version, words, gauss), numpy, states = self._marks[moment]
            random.setstate((version, tuple(words.tolist()), gauss))
            np.random.set_state(numpy)
            for generator, state in zip(self._generators(), states, strict=False):
                generator.set_state(state)

    def _generators(self) -> list[torch.Generator]:
        found: list[object] = [torch.default_generator]
        for loader in self._loaders():
            batcher = getattr(loader, "batch_sampler", None)
            samplers = (getattr(each, "sampler", None) for each in (loader, batcher))
            found += (getattr(each, "generator", None) for each in (loader, batcher, *samplers))
        return [each for each in found if isinstance(each, torch.Generator)]


def _layout_of(loader: Any, ranks: int) -> list[Any]:
    """Return what fixes a loader's order, and how many samples all ranks take a batch, if known.

    A `DistributedSampler` deals one order out in turn, so any number of ranks take a prefix of it.
    """
    batcher = getattr(loader, "batch_sampler", None)
    if isinstance(batcher, ElasticSampler):
        return ["elastic", 1]
    if not (isinstance(batcher, BatchSampler) and _is_torchs(batcher)):
        return [f"{ranks} ranks, batches of {getattr(batcher, 'batch_size', None)}", None]
    sampler, size = batcher.sampler, batcher.batch_size
    if isinstance(sampler, DistributedSampler) and _is_torchs(sampler):
        seed = sampler.seed if sampler.shuffle else None
        return [f"{len(loader.dataset)} samples, seed {seed}", size * sampler.num_replicas]
    if isinstance(sampler, SequentialSampler) and ranks == 1:
        return [f"{len(sampler)} samples, seed None", size]
    # A stream's workers each fill whole batches.
    is_interleaved = isinstance(loader.dataset, IterableDataset) and loader.num_workers > 1
    return [f"{ranks} ranks, batches of {size if is_interleaved else 'any size'}", size]


def _is_torchs(sampler: Any) -> bool:
    return type(sampler).__iter__.__module__.partition(".")[0] in ("torch", "torchdata")
