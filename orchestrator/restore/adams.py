"""Puts the state that one implementation of Adam has saved into the form that the live one keeps.

torch and DeepSpeed count steps for each parameter, and keep moments in its dtype. apex and
Transformer Engine count for each group, keep moments in float32, and may keep master weights.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.errors import format_names
from orchestrator.formats.foreign.progress import STEP, count_in, has_shared_count
from orchestrator.libraries.optimizers import MASTER_SLOT, master_dtypes
from orchestrator.state.optimizer import Entries, NonTensorDict, OptimizerState
from orchestrator.state.optimizer_dict import has_own_state_dict
from orchestrator.tensors.devices import torch_dtype
from orchestrator.tensors.info import MOMENT, NUMBER, TensorInfo
from orchestrator.tensors.pieces import from_array

# Settings that only some Adams have, each with the value by which the others compute.
_VARIANTS = {"amsgrad": False, "maximize": False, "bias_correction": True}
_OF_SOME = {*_VARIANTS, "decoupled_weight_decay"}


def is_needed(live: OptimizerState, saved: NonTensorDict) -> bool:
    """Whether one side is a FusedAdam, and the live side is one whose ways we know."""
    kind = type(live.inner).__name__
    is_known = isinstance(live.inner, torch.optim.Adam) or kind == "DeepSpeedCPUAdam"
    was_fused = any(has_shared_count(group["settings"]) for group in saved["groups"])
    return live.family == "Adam" and (kind == "FusedAdam" or (is_known and was_fused))


class Conversion:
    """Converts on being made. `saved` and `entries` are then as the live optimizer takes them."""

    def __init__(self, live: OptimizerState, saved: NonTensorDict, entries: Entries) -> None:
        self._live, self._groups = live, saved["groups"]
        self._tensors = live.by_weight(entries)
        self._is_fused = type(live.inner).__name__ == "FusedAdam"
        is_by_parameter = isinstance(live.inner, torch.optim.Adam) or "deepspeed" in live.packages
        self._counts_in_groups = self._is_fused and not is_by_parameter
        self._keeps_own_counts = self._may_be_the_saved_class()
        self._counts = self._read_counts()
        self.entries, self._dtypes = dict(entries), dict[str, torch.dtype]()
        masters = master_dtypes(live.inner, [weight.holding.holder for weight in live.weights])
        for weight, master in zip(live.weights, masters, strict=True):
            self._convert(weight.info.key, weight.holding.holder.dtype, master)
        groups = [group | {"settings": self._settings(group["settings"])} for group in self._groups]
        self.saved = saved | {"groups": groups, "dtypes": self._dtypes}
        if self._counts_in_groups:
            self.saved["counts"] = [*map(self._count_of, live.keys_by_group())]

    def conflicts(self) -> Iterator[str]:
        """Yield the reasons why the live optimizer would not go on as the saved one did."""
        live = self._live
        for settings in (group["settings"] for group in self._groups):
            for name in _VARIANTS.keys() & settings.keys() - live.setting_names:
                if bool(settings[name]) != _VARIANTS[name]:
                    yield f"{live.name!r} has no {name}={settings[name]}, which was saved"
        is_one_count = self._counts_in_groups and not self._keeps_own_counts
        for index, keys in enumerate(live.keys_by_group() if is_one_count else ()):
            counts, most = self._counts, self._count_of(keys)
            if fewer := [key.partition("/")[2] for key in keys if counts.get(key, most) != most]:
                yield (
                    f"{live.name!r} counts steps for each group, but {format_names(fewer)} had "
                    f"taken fewer than the {most} steps of the rest of group {index} (put those "
                    "into a group of their own)"
                )

    def _may_be_the_saved_class(self) -> bool:
        """Whether both may be a FusedAdam that counts for each parameter, as DeepSpeed's does."""
        live = self._live
        is_certain = live.packages & {"apex", "transformer_engine"} or has_own_state_dict(
            live.inner
        )
        has_own_counts = any(STEP in slots for slots in self._tensors.values())
        was_torchs = any("amsgrad" in group["settings"] for group in self._groups)
        return self._is_fused and has_own_counts and not (is_certain or was_torchs)

    def _read_counts(self) -> dict[str, int]:
        """Find the count by which the saved optimizer corrected each parameter's bias."""
        counts: dict[str, int] = {}
        trained = self._live.trained_keys()
        for group in (each for each in self._groups if not trained.isdisjoint(each["parameters"])):
            keys, settings = group["parameters"], group["settings"]
            own = {k: count_in(self._tensors[k][STEP][1]) for k in keys if STEP in self._tensors[k]}
            if has_shared_count(settings) or (STEP in settings and self._counts_in_groups):
                own = dict.fromkeys(keys, max([count_in(settings[STEP]), *own.values()]))
            # apex does not count on a rank that has none of the group's parameters.
            counts |= {key: max(count, counts.get(key, 0)) for key, count in own.items()}
        return counts

    def _count_of(self, keys: list[str]) -> int | None:
        if keys:
            return max(self._counts.get(key, 0) for key in keys)
        # Transformer Engine counts in empty groups too.
        empty = (group["settings"] for group in self._groups if not group["parameters"])
        return max((count_in(each[STEP]) for each in empty if STEP in each), default=None)

    def _convert(self, key: str, dtype: torch.dtype, master: torch.dtype | None) -> None:
        slots, step = self._tensors[key], f"{self._live.name}/{key}/{STEP}"
        if self._keeps_own_counts:
            return
        is_as_saved = self._counts_in_groups and STEP not in slots
        may_have_masters = is_as_saved and not hasattr(self._live.inner, "master_weights")
        for slot, (info, _) in slots.items():
            if slot == MASTER_SLOT and torch_dtype(info.dtype) != master and not may_have_masters:
                self.entries.pop(info.key, None)  # or it would go stale, and come back some day
            elif info.role == MOMENT:
                wanted = torch.float32 if self._counts_in_groups else dtype
                self._dtypes[info.key] = torch_dtype(info.dtype) if is_as_saved else wanted
        if self._counts_in_groups:
            self.entries.pop(step, None)
        elif slots and key in self._counts:
            count = from_array(np.array(self._counts[key]))
            self.entries[step] = (TensorInfo(step, NUMBER, count.dtype, (), count.dtype), count)

    def _settings(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        dropped = _OF_SOME - self._live.setting_names
        dropped |= {STEP} if self._counts_in_groups or not self._is_fused else set()
        settings = {name: value for name, value in saved.items() if name not in dropped}
        # A capturable FusedAdam has its rate in a tensor, which the others' kernels refuse.
        return (
            settings | {"lr": float(lr)} if isinstance(lr := saved.get("lr"), Tensor) else settings
        )
