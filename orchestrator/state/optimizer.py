"""Optimizer state, keyed by parameter name so that it crosses engines."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from orchestrator.engines.plain import Engine, Weight
from orchestrator.errors import CheckpointError, format_names
from orchestrator.tensors.devices import dtype_name, load, torch_dtype
from orchestrator.tensors.info import MOMENT, NUMBER, STATISTIC, TensorInfo
from orchestrator.tensors.live import LiveTensor, Pieces
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box

_ADAMS = {"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"}
# These say how this process computes, not what: the live optimizer keeps its own.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_NUMERIC = (Tensor, int, float)

Entries = Mapping[str, tuple[TensorInfo, Readable]]


@dataclass
class _Holder:
    """One of the optimizer's parameters, and the weights that lie in it."""

    tensor: Tensor
    group: int
    weights: list[Weight]

    @property
    def is_whole(self) -> bool:
        return self.weights[0].holding.cut is self.weights[0].holding.cut_statistic


class OptimizerState:
    """A view of an optimizer that holds for one save or restore."""

    def __init__(
        self, name: str, optimizer: Optimizer, engine: Engine, weights: Sequence[Weight]
    ) -> None:
        self.name = name
        self._optimizer = optimizer
        kind = type(optimizer).__name__
        self._family = "Adam" if kind in _ADAMS else kind
        held = defaultdict(list)
        for weight in weights:
            held[id(weight.holding.holder)].append(weight)
        self._holders = [
            _Holder(tensor, group, held[id(tensor)])
            for group, tensors in enumerate(engine.holders_by_group(optimizer))
            for tensor in tensors
        ]
        for holder in self._holders:
            if not holder.weights:
                raise CheckpointError(
                    f"group {holder.group} of {name!r} has a parameter of shape "
                    f"{list(holder.tensor.shape)} that belongs to none of the models. Build the "
                    "optimizer after sharding, and pass every module that it trains."
                )

    @torch.no_grad()
    def tensors(self) -> list[LiveTensor]:
        return [
            self._offer(holder, weight, slot, value)
            for holder, slot, value in self._values
            if isinstance(value, _NUMERIC)
            for weight in holder.weights
        ]

    def state_dict(self) -> dict[str, Any]:
        """All that is not a tensor."""
        objects: dict[str, dict[str, Any]] = {}
        for holder, slot, value in self._values:
            if not isinstance(value, _NUMERIC):
                self._require_whole(holder, slot)
                objects.setdefault(holder.weights[0].info.key, {})[slot] = value
        groups = [
            {
                "parameters": keys,
                "settings": {
                    name: value for name, value in group.items() if name not in _NOT_SETTINGS
                },
            }
            for keys, group in zip(self._keys_by_group(), self._optimizer.param_groups, strict=True)
        ]
        return {"family": self._family, "groups": groups, "objects": objects}

    def trained_keys(self) -> set[str]:
        return {key for keys in self._keys_by_group() for key in keys}

    def is_same_kind(self, saved: dict[str, Any]) -> bool:
        return bool(saved["family"] == self._family)

    def conflicts(self, saved: dict[str, Any]) -> Iterator[str]:
        """Why a saved `state_dict` does not belong to this optimizer."""
        if not self.is_same_kind(saved):
            yield f"{self.name!r} is {self._family}, but {saved['family']} was saved"
            return
        settings = _settings_by_parameter(saved)
        groups = self._keys_by_group()
        live = self.trained_keys()
        if live - settings.keys():
            yield f"{self.name!r} did not train {format_names(live - settings.keys())}"
        if settings.keys() - live:
            yield f"{self.name!r} no longer trains {format_names(settings.keys() - live)}"
        for index, keys in enumerate(groups):
            if len({repr(settings[key]) for key in keys if key in settings}) > 1:
                yield f"group {index} of {self.name!r} joins groups that had different settings"

    @torch.no_grad()
    def prepare(self, entries: Entries) -> list[tuple[Pieces, Readable]]:
        """Give the optimizer the state that was saved. Returns the moments, still to be filled.

        Creating it directly, and not by a dummy step, leaves weights and gradients alone.
        """
        saved: dict[str, dict[str, tuple[TensorInfo, Readable]]] = defaultdict(dict)
        for info, stored in entries.values():
            if info.component == self.name:
                parameter, _, slot = info.name.rpartition("/")
                saved[parameter][slot] = (info, stored)
        loads = []
        for holder in self._holders:
            old = self._optimizer.state.pop(holder.tensor, {})
            new: dict[str, Any] = {}
            for weight in holder.weights if holder.tensor.numel() else ():
                for slot, (info, stored) in saved[weight.info.key].items():
                    if info.role == MOMENT:
                        if slot not in new:
                            follows = info.dtype == entries[weight.info.key][0].dtype
                            dtype = holder.tensor.dtype if follows else torch_dtype(info.dtype)
                            new[slot] = _room_for(holder, dtype, old.pop(slot, None))
                        loads.append((weight.holding.cut(new[slot]), stored))
                    else:
                        value = self._statistic(holder, slot, info, stored)
                        # A flat buffer has one step for all its weights.
                        new[slot] = max(value, new[slot]) if slot in new else value
            if new:
                self._optimizer.state[holder.tensor] = new
        return loads

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        settings = _settings_by_parameter(saved)
        for keys, group in zip(self._keys_by_group(), self._optimizer.param_groups, strict=True):
            for name, value in next((settings[key] for key in keys if key in settings), {}).items():
                if isinstance(group.get(name), Tensor):
                    group[name].copy_(torch.as_tensor(value))  # a compiled step holds on to it
                else:
                    group[name] = value
        for holder in self._holders:
            for slot, value in saved["objects"].get(holder.weights[0].info.key, {}).items():
                self._require_whole(holder, slot)
                self._optimizer.state[holder.tensor][slot] = value

    @cached_property
    def _values(self) -> list[tuple[_Holder, str, Any]]:
        return [
            (holder, slot, value)
            for holder in self._holders
            if holder.tensor.numel()  # FSDP1 never steps a parameter on a rank that has none of it
            for slot, value in self._optimizer.state.get(holder.tensor, {}).items()
            if value is not None
        ]

    def _offer(
        self, holder: _Holder, weight: Weight, slot: str, value: Tensor | float
    ) -> LiveTensor:
        cut: Callable[[Tensor], Pieces] = weight.holding.cut_statistic
        role = STATISTIC
        if not isinstance(value, Tensor):
            wide = torch.float64 if isinstance(value, float) else None
            value, role = torch.tensor(value, dtype=wide, device="cpu"), NUMBER
        elif slot != "step" and value.shape == holder.tensor.shape:
            cut, role = weight.holding.cut, MOMENT
        elif value.ndim:
            self._require_whole(holder, slot)
        shape = weight.info.shape if role == MOMENT else tuple(value.shape)
        dtype = dtype_name(value.dtype)
        key = f"{self.name}/{weight.info.key}/{slot}"
        return LiveTensor(TensorInfo(key, role, dtype, shape, dtype), cut(value))

    def _statistic(self, holder: _Holder, slot: str, info: TensorInfo, stored: Readable) -> Any:
        if info.shape:
            self._require_whole(holder, slot)
        value = load(stored, Box.whole(info.shape))
        group = self._optimizer.param_groups[holder.group]
        if slot == "step" and self._family == "Adam":
            # DeepSpeed's Adams count in an int, torch's in a tensor.
            if type(self._optimizer).__module__.startswith("deepspeed"):
                return int(value)
            value = value if info.role == STATISTIC else value.float()
        elif info.role == NUMBER:
            return value.item()
        is_sync_free = type(self._optimizer).__module__.startswith("torch_xla")
        on_device = is_sync_free or group.get("capturable") or group.get("fused")
        on_host = slot in ("step", "mu_product") and not on_device
        return value if on_host else value.to(holder.tensor.device)

    def _keys_by_group(self) -> list[list[str]]:
        groups: list[list[str]] = [[] for _ in self._optimizer.param_groups]
        for holder in self._holders:
            groups[holder.group] += [weight.info.key for weight in holder.weights]
        return groups

    def _require_whole(self, holder: _Holder, slot: str) -> None:
        if not holder.is_whole:
            raise CheckpointError(
                f"{self._family}'s {slot!r} for {holder.weights[0].info.name!r} is neither a "
                "scalar nor one value per element, so it cannot be mapped onto a sharded "
                "parameter. Use an element-wise optimizer, or leave this one out."
            )


def _settings_by_parameter(saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {key: group["settings"] for group in saved["groups"] for key in group["parameters"]}


def _room_for(holder: _Holder, dtype: torch.dtype, old: Any) -> Tensor:
    if not (isinstance(old, Tensor) and old.shape == holder.tensor.shape and old.dtype == dtype):
        return torch.zeros_like(holder.tensor, dtype=dtype)
    # In a flat buffer, some weights may have had no state yet.
    return old.zero_() if len(holder.weights) > 1 else old
