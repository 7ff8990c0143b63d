"""This rank's random number generators."""

import random
from importlib import import_module
from typing import Any

import numpy as np
import torch

from orchestrator.state import codec


class RandomState:
    def __init__(self, on_xla: bool) -> None:
        # Merely asking torch_xla would start its runtime, and claim the chips.
        self._xla = import_module("torch_xla.core.xla_model") if on_xla else None

    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        state = {
            "python": (version, np.array(words, np.uint32), gauss),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
        if self._xla:
            state["xla"] = self._xla.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        if "cuda" in state and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(state["cuda"])
        if "xla" in state and self._xla:
            self._xla.set_rng_state(state["xla"])

    def branch(self, step: int) -> None:
        """Seed each generator from its own state and the step, where no saved state is this rank's.

        Left alone, it would replay the run's first steps. Ranks that the script has seeded alike,
        as for tensor parallelism, stay alike, and the others stay apart.
        """
        seeders: dict[str, Any] = {
            "python": random.seed,
            "numpy": lambda seed: np.random.seed(divmod(seed, 1 << 32)),
            "torch": torch.default_generator.manual_seed,
            "cuda": torch.cuda.manual_seed,
            "xla": self._xla and self._xla.set_rng_state,
        }
        for name, state in self.state_dict().items():
            seeders[name](int(codec.encode((state, step), name).digest()[:15], 16))
