"""Saves and restores a rank's random number generators."""

import random
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import CheckpointError, describe
from orchestrator.state import codec
from orchestrator.tensors.streams import is_accelerator

_UNKNOWN = -1  # in place of a GPU's index


class RandomState:
    """The generators of Python, NumPy, torch, XLA and each GPU.

    A GPU's generator is a few bytes on the host, and reading it opens no context. So all are saved,
    which covers GPUs that compute but hold no state, as under offloading or `DataParallel`.
    """

    def __init__(self) -> None:
        self._xla: Any = None
        self._kind: str | None = None  # of accelerator, if the process uses one
        self._use: dict[str, Any] = {"models": [], "others": [], "selected": 0}  # GPUs' indices

    def follow(
        self, models: Sequence[torch.device], others: Sequence[torch.device], on_xla: bool
    ) -> None:
        """Note the devices that hold the models and the other state, or refuse them."""
        # Merely asking torch_xla would start its runtime, and claim the chips.
        self._xla = import_module("torch_xla.core.xla_model") if on_xla else None
        for device in (*models, *others):
            _check_has_generator(device)
        self._kind = next((each.type for each in (*models, *others)), None) or _started_kind()
        # A new thread starts on GPU 0, so that index does not undo the user's choice.
        current = self._kind and torch.accelerator.current_device_index()
        self._use = {
            # A model may be on the CPU only for the save.
            "models": [device.index or 0 for device in models] or self._use["models"],
            "others": [device.index or 0 for device in others],
            "selected": current or self._use["selected"],
        }

    def state_dict(self) -> dict[str, Any]:
        version, words, gauss = random.getstate()
        state = {
            "python": (version, np.array(words, np.uint32), gauss),
            "numpy": np.random.get_state(legacy=False),
            "torch": torch.get_rng_state(),
        }
        if self._kind:
            state[self._kind] = self._use | {"states": _gpu_states(self._kind)}
        if self._xla:
            state["xla"] = self._xla.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        # The script may move its model to a GPU only after the restore.
        kind = next(filter(_is_available, state.keys() - {"xla"}), None)
        if kind:
            self._load_gpus(kind, state[kind])
        if "xla" in state and self._xla:
            self._xla.set_rng_state(state["xla"])

    def branch(self, step: int) -> None:
        """Seed each generator from its own state and the step, where no saved state is this rank's.

        Left alone, it would replay the run's first steps. Ranks that the script has seeded alike,
        as for tensor parallelism, stay alike, and the others stay apart.
        """

        def seed_from(own: Any) -> int:
            return int(codec.encode((own, step), "rng").digest()[:15], 16)

        state = self.state_dict()
        if self._kind:
            module, seeded = torch.get_device_module(self._kind), {}
            for index, own in state[self._kind]["states"].items():
                torch.manual_seed(seed_from(own))  # the call for one GPU would have to select it
                seeded[index] = module.get_rng_state(index)
            for index, own in seeded.items():
                module.set_rng_state(own, index)
        random.seed(seed_from(state["python"]))
        np.random.seed(divmod(seed_from(state["numpy"]), 1 << 32))
        torch.default_generator.manual_seed(seed_from(state["torch"]))
        if self._xla:
            self._xla.set_rng_state(seed_from(state["xla"]))

    def _load_gpus(self, kind: str, saved: Any) -> None:
        """Give each GPU the state of the one that did its work, or else that of its own index."""
        if isinstance(saved, Tensor):  # earlier formats and other tools have the selected GPU's
            saved = {"models": [], "others": [], "selected": _UNKNOWN, "states": {_UNKNOWN: saved}}
        live, states = self._use, saved["states"]
        # Reading them starts the library, which would else apply an earlier seed after our states.
        sources = {index: index for index in _gpu_states(kind) if index in states}
        sources[live["selected"]] = saved["selected"]
        computing = (each["models"] or [each["selected"]] for each in (live, saved))
        sources.update(zip(*computing, strict=False))
        sources.update(zip(live["others"], saved["others"], strict=False))
        for index, source in sources.items():
            if source in states:
                torch.get_device_module(kind).set_rng_state(states[source], index)


def _gpu_states(kind: str) -> dict[int, Tensor]:
    module = torch.get_device_module(kind)
    return {index: module.get_rng_state(index) for index in range(module.device_count())}


def _is_available(kind: str) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == kind and torch.accelerator.is_available()


def _started_kind() -> str | None:
    """Name the accelerator if the process has used it, as a model that is offloaded does."""
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and accelerator.type != "xla" and getattr(torch, accelerator.type, None)
    return accelerator.type if accelerator and getattr(module, "is_initialized", bool)() else None


def _check_has_generator(device: torch.device) -> None:
    try:
        if not is_accelerator(device):
            raise TypeError("torch.accelerator does not know it")
        module = torch.get_device_module(device)
        if not callable(module.set_rng_state) or module.get_rng_state(device.index or 0) is None:
            raise TypeError("it has no state")
    except Exception as error:
        raise CheckpointError(
            f"the random number generator of {device} cannot be saved ({describe(error)}), so a "
            "resumed run would draw other numbers. Train on the CPU, on XLA, or on a device whose "
            "module in torch has get_rng_state and set_rng_state."
        ) from None
