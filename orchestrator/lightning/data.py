"""A rank's place in its training data. Lightning alone would begin the epoch's data anew."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


class DataPlace:
    """It only watches, so that a fit draws the same random numbers with it as without."""

    def __init__(self, fit_loop: Any) -> None:
        self._loop = fit_loop
        self._marks: dict[str, Any] = {}
        self.saved: dict[str, Any] = {}
        fit_loop._load_combined_loader_states = self._before_first_iterator

    def _before_first_iterator(self) -> None:
        type(self._loop)._load_combined_loader_states(self._loop)
        self.mark("iter")

    def mark(self, moment: str) -> None:
        """A loader draws its seeds at "iter", and its sampler at the first "next"."""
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
            "loaders": own if len(own) == len(loaders.flattened) else [],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state

    def go_to(self, batches: int) -> None:
        """Within the current epoch, or with 0, to the end of the last."""
        fetcher, self._marks = self._loop._data_fetcher, self.saved.get("marks", self._marks)
        if states := self.saved.get("loaders"):
            self._loop._combined_loader._load_state_dicts(states)
            iter(fetcher)
            fetcher.fetched += batches
        elif batches:
            for loader in self._loop._combined_loader.flattened:
                if getattr(loader, "persistent_workers", False) and self._is_first_epoch():
                    loader._iterator = None  # only a new one draws its workers' seed
            self._rewind("iter")
            iter(fetcher)
            self._rewind("next")
            for _ in range(batches):
                if isinstance(batch := next(fetcher), Iterator):  # for a `dataloader_iter`
                    next(batch)
        self._rewind("now")

    def _is_first_epoch(self) -> bool:
        return not self._loop.trainer.current_epoch

    def _rewind(self, moment: str) -> None:
        if moment in self._marks:
            (version, words, gauss), numpy, states = self._marks[moment]
            random.setstate((version, tuple(words.tolist()), gauss))
            np.random.set_state(numpy)
            for generator, state in zip(self._generators(), states, strict=False):
                generator.set_state(state)

    def _generators(self) -> list[torch.Generator]:
        found: list[object] = [torch.default_generator]
        for loader in self._loop._combined_loader.flattened:
            batcher = getattr(loader, "batch_sampler", None)
            samplers = (getattr(each, "sampler", None) for each in (loader, batcher))
            found += (getattr(each, "generator", None) for each in (loader, batcher, *samplers))
        return [each for each in found if isinstance(each, torch.Generator)]
