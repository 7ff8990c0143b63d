"""Optimizer state, keyed by parameter name so that it crosses engines."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orchestrator.engines.plain import Weight
from orchestrator.errors import CheckpointError, format_names
from orchestrator.state.optimizer_dict import Groups, Parts, has_own_state_dict, load_parts
from orchestrator.tensors.devices import dtype_name, load, torch_dtype
from orchestrator.tensors.info import MOMENT, NUMBER, STATISTIC, TensorInfo
from orchestrator.tensors.live import LiveTensor, Pieces
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box

_ADAMS = {"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"}
# These say how this process computes, not what: the live optimizer keeps its own.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_NESTED = "::"  # joins the keys of dicts within a parameter's state

Entries = Mapping[str, tuple[TensorInfo, Readable]]


@dataclass
class _Holder:
    """One of the optimizer's parameters, and the weights that lie in it."""

    tensor: Tensor
    group: int
    weights: list[Weight]
    slots: dict[Any, Any]  # its state, flattened

    @property
    def is_whole(self) -> bool:
        return self.weights[0].holding.cut is self.weights[0].holding.cut_statistic


class OptimizerState:
    """A view of an optimizer that holds for one save or restore."""

    def __init__(
        self, name: str, optimizer: Any, groups: Groups, parts: Parts, weights: Sequence[Weight]
    ) -> None:
        self.name = name
        self.optimizer = optimizer
        self._groups, self._parts = groups, parts
        kind = type(optimizer).__name__
        self._family = "Adam" if kind in _ADAMS else kind
        held = defaultdict(list)
        for weight in weights:
            held[id(weight.holding.holder)].append(weight)
        slots = iter(parts.slots)
        self._holders = [
            _Holder(tensor, group, held[id(tensor)], dict(_flatten(next(slots))))
            for group, tensors in enumerate(groups)
            for tensor in tensors
        ]

    @property
    def package(self) -> str:
        """Its state may hold plain objects of this package's classes, as GaLore's does."""
        return type(self.optimizer).__module__.partition(".")[0]

    @torch.no_grad()
    def tensors(self) -> list[LiveTensor]:
        return [
            self._offer(holder, weight, slot, value)
            for holder, slot, value in self._values
            if _is_numeric(holder, slot, value)
            for weight in holder.weights
        ]

    def state_dict(self) -> dict[str, Any]:
        """All that `tensors` leaves out."""
        objects: dict[str, dict[Any, Any]] = defaultdict(dict)
        for holder, slot, value in self._values:
            if not _is_numeric(holder, slot, value):
                self._check_object(holder, slot, value)
                for weight in holder.weights:
                    objects[weight.info.key][slot] = value
        groups = [
            {
                "parameters": keys,
                "settings": {
                    name: value for name, value in group.items() if name not in _NOT_SETTINGS
                },
            }
            for keys, group in zip(self._keys_by_group(), self._parts.settings, strict=True)
        ]
        frame = self._parts.frame
        return {"family": self._family, "groups": groups, "objects": dict(objects), "frame": frame}

    def trained_keys(self) -> set[str]:
        return {key for keys in self._keys_by_group() for key in keys}

    def is_same_kind(self, saved: dict[str, Any]) -> bool:
        return bool(saved["family"] == self._family)

    def is_incomplete(self, saved: dict[str, Any]) -> bool:
        """Format 1 never asked the optimizer for its state dict."""
        return "frame" not in saved and has_own_state_dict(self.optimizer)

    def no_longer_trained(self, saved: dict[str, Any]) -> set[str]:
        return _settings_by_parameter(saved).keys() - self.trained_keys()

    def conflicts(self, saved: dict[str, Any]) -> Iterator[str]:
        """Why a saved `state_dict` does not belong to this optimizer."""
        if not self.is_same_kind(saved):
            yield f"{self.name!r} is {self._family}, but {saved['family']} was saved"
            return
        settings = _settings_by_parameter(saved)
        if untrained := self.trained_keys() - settings.keys():
            yield f"{self.name!r} did not train {format_names(untrained)}"
        for index, keys in enumerate(self._keys_by_group()):
            joined = {id(settings[key]): settings[key] for key in keys if key in settings}
            if len(joined) > 1 and len(set(map(repr, joined.values()))) > 1:
                yield f"group {index} of {self.name!r} joins groups that had different settings"

    @torch.no_grad()
    def prepare(self, entries: Entries) -> list[tuple[Pieces, Readable]]:
        """Make room for the saved state. Returns the moments, to be filled before the load.

        Creating it directly, and not by a dummy step, leaves weights and gradients alone.
        """
        saved: dict[str, dict[str, tuple[TensorInfo, Readable]]] = defaultdict(dict)
        for info, stored in entries.values():
            if info.component == self.name:
                parameter, _, slot = info.name.rpartition("/")
                saved[parameter][slot] = (info, stored)
        # An optimizer may start two slots off as one tensor, or as the parameter itself.
        taken = {_memory_of(holder.tensor) for holder in self._holders}
        loads = []
        for holder in self._holders:
            old, new = holder.slots, {}
            for weight in holder.weights if holder.tensor.numel() else ():
                for slot, (info, stored) in saved[weight.info.key].items():
                    if info.role == MOMENT:
                        if slot not in new:
                            dtype = _moment_dtype(holder, info, entries.get(weight.info.key))
                            new[slot] = _room_for(holder, dtype, old.get(slot), taken)
                        loads.append((weight.holding.cut(new[slot]), stored))
                    else:
                        value = self._statistic(holder, slot, info, stored)
                        # A flat buffer has one step for all its weights.
                        new[slot] = max(value, new[slot]) if slot in new else value
            holder.slots = new
        return loads

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """After `prepare`."""
        for holder in self._holders:
            for weight in holder.weights if holder.tensor.numel() else ():
                for slot, value in saved["objects"].get(weight.info.key, {}).items():
                    self._check_object(holder, slot, value)
                    holder.slots[slot] = value
        by_parameter = _settings_by_parameter(saved)
        settings = [
            next((by_parameter[key] for key in keys if key in by_parameter), {})
            for keys in self._keys_by_group()
        ]
        slots = [_unflatten(holder.slots) for holder in self._holders]
        load_parts(self.optimizer, self._groups, Parts(slots, settings, saved.get("frame")))

    @cached_property
    def _values(self) -> list[tuple[_Holder, Any, Any]]:
        return [
            (holder, slot, value)
            for holder in self._holders
            if holder.tensor.numel()  # FSDP1 never steps a parameter on a rank that has none of it
            for slot, value in holder.slots.items()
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
        elif value.numel() != 1:
            self._require_whole(holder, slot)
        shape = weight.info.shape if role == MOMENT else tuple(value.shape)
        dtype = dtype_name(value.dtype)
        key = f"{self.name}/{weight.info.key}/{slot}"
        return LiveTensor(TensorInfo(key, role, dtype, shape, dtype), cut(value))

    def _statistic(self, holder: _Holder, slot: str, info: TensorInfo, stored: Readable) -> Any:
        value = load(stored, Box.whole(info.shape))
        if value.numel() != 1:
            self._require_whole(holder, slot)
        group, code = self.optimizer.param_groups[holder.group], type(self.optimizer).__module__
        # DeepSpeed's Adams count in an int, torch's in a tensor.
        if slot == "step" and self._family == "Adam" and code.startswith("deepspeed"):
            return int(value)
        if info.role == NUMBER:
            if slot != "step" or not isinstance(self.optimizer, torch.optim.Adam):
                return value.item()
            value = value.float()
        on_device = code.startswith("torch_xla") or group.get("capturable") or group.get("fused")
        on_host = slot in ("step", "mu_product") and not on_device
        return value if on_host else value.to(holder.tensor.device)

    def _keys_by_group(self) -> list[list[str]]:
        groups: list[list[str]] = [[] for _ in self._groups]
        for holder in self._holders:
            groups[holder.group] += [weight.info.key for weight in holder.weights]
        return groups

    def _check_object(self, holder: _Holder, slot: Any, value: Any) -> None:
        is_scalar = value is None or isinstance(value, str | np.generic)
        if not is_scalar and not (isinstance(value, dict) and not value):
            self._require_whole(holder, slot)

    def _require_whole(self, holder: _Holder, slot: Any) -> None:
        if not holder.is_whole:
            raise CheckpointError(
                f"{self._family}'s {slot!r} for {holder.weights[0].info.name!r} is neither a "
                "scalar nor one value per element, so it cannot be mapped onto a sharded "
                "parameter. Use an element-wise optimizer, or leave this one out."
            )


def merge_documents(documents: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One `state_dict` from those of ranks that train different parameters. The first prevails."""
    last_first = documents[::-1]
    return documents[0] | {
        "groups": [group for document in last_first for group in document["groups"]],
        "objects": {key: v for document in last_first for key, v in document["objects"].items()},
    }


def _settings_by_parameter(saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {key: group["settings"] for group in saved["groups"] for key in group["parameters"]}


def _is_name(key: object) -> bool:
    return type(key) is str and "/" not in key and _NESTED not in key


def _is_numeric(holder: _Holder, slot: object, value: object) -> bool:
    """Whether it goes into the shards. They keep no strides; a moment has its holder's."""
    if isinstance(value, Tensor):
        return type(slot) is str and (value.is_contiguous() or value.shape == holder.tensor.shape)
    return type(slot) is str and type(value) in (bool, int, float)


def _flatten(slots: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[Any, Any]]:
    """A key that cannot be part of a tensor's name is wrapped in a tuple."""
    for key, value in slots.items():
        if not _is_name(key):
            yield (key,), value
        elif type(value) is dict and value and all(map(_is_name, value)):
            yield from _flatten(value, f"{prefix}{key}{_NESTED}")
        else:
            yield prefix + key, value


def _unflatten(flat: Mapping[Any, Any]) -> dict[Any, Any]:
    slots: dict[Any, Any] = {}
    for slot, value in flat.items():
        *path, key = slot.split(_NESTED) if isinstance(slot, str) else slot
        place = slots
        for part in path:
            place = place.setdefault(part, {})
        place[key] = value
    return slots


def _moment_dtype(
    holder: _Holder, moment: TensorInfo, weight: tuple[TensorInfo, Readable] | None
) -> torch.dtype:
    """One that had its parameter's dtype has it again, even if that has changed."""
    follows = weight is not None and moment.dtype == weight[0].dtype
    return holder.tensor.dtype if follows else torch_dtype(moment.dtype)


def _memory_of(tensor: Tensor) -> int:
    local = getattr(tensor, "_local_tensor", tensor)
    return local.data_ptr() or id(tensor)  # XLA has no addresses


def _room_for(holder: _Holder, dtype: torch.dtype, old: Any, taken: set[int]) -> Tensor:
    fits = isinstance(old, Tensor) and old.shape == holder.tensor.shape and old.dtype == dtype
    if not fits or old.device != holder.tensor.device or _memory_of(old) in taken:
        return torch.zeros_like(holder.tensor, dtype=dtype)
    taken.add(_memory_of(old))
    # In a flat buffer, some weights may have had no state yet.
    room: Tensor = old.zero_() if len(holder.weights) > 1 else old
    return room
