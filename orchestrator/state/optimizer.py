"""Keys an optimizer's state by parameter name, so that it loads under any engine."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any, cast

import torch
from torch import Tensor

from orchestrator.engines.plain import Weight
from orchestrator.errors import format_names
from orchestrator.libraries.bitsandbytes import quantizes_state
from orchestrator.libraries.optimizers import (
    MASTER_SLOT,
    has_master_slots,
    inner_optimizers,
    new_master,
    offloaded_parameters,
)
from orchestrator.state import slots
from orchestrator.state.optimizer_dict import (
    Groups,
    Parts,
    load_parts,
    packages_of,
)
from orchestrator.state.placement import Placement
from orchestrator.state.slots import Holder
from orchestrator.state.subclasses import local_of
from orchestrator.tensors.devices import dtype_name, load, torch_dtype
from orchestrator.tensors.info import MOMENT, NUMBER, STATISTIC, TensorInfo
from orchestrator.tensors.live import LiveTensor, Pieces
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box, Span

_ADAMS = {"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"}
# These say how this process computes, not what: the live optimizer keeps its own.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_OF_EXPERTS = {"moe", "name"}  # by which DeepSpeed finds a group's process group

NonTensorDict = dict[str, Any]  # an optimizer's non-tensor state, as `state_dict` gives it
Entries = Mapping[str, tuple[TensorInfo, Readable]]


class OptimizerState:
    """A view of an optimizer that is valid for one save or restore."""

    def __init__(
        self, name: str, optimizer: Any, groups: Groups, parts: Parts, weights: Sequence[Weight]
    ) -> None:
        self.name = name
        self.optimizer = optimizer
        self._groups, self._parts, self._live_groups = groups, parts, optimizer.param_groups
        inners = inner_optimizers(optimizer)
        self.inner = inner = inners[0]  # the others are of its kind
        self.family = "Adam" if type(inner).__name__ in _ADAMS else type(inner).__name__
        self.packages = packages_of(inner)
        held = defaultdict(list)
        for weight in weights:
            held[id(weight.holding.holder)].append(weight)
        for copy, parameter in offloaded_parameters(optimizer).items():
            held[copy] = held[id(parameter)]  # so its state stays on the host, with the copy
        own = {id(t) for each in inners for group in each.param_groups for t in group["params"]}
        # FSDP1 never steps a parameter on a rank that has none of it.
        self._holders = [
            Holder(t, group, held[id(t)], bool(t.numel()) and (inner is optimizer or id(t) in own))
            for group, tensors in enumerate(groups)
            for t in tensors
        ]

    @property
    def weights(self) -> list[Weight]:
        return [weight for holder in self._holders for weight in holder.weights]

    @property
    def frame(self) -> Any:
        return self._parts.frame

    @property
    def setting_names(self) -> set[str]:
        return set(portable(getattr(self.inner, "defaults", {})))

    @torch.no_grad()
    def tensors(self) -> list[LiveTensor]:
        return [
            self._offer(holder, weight, stored, slot)
            for holder, stored in zip(self._holders, self._stored, strict=True)
            for slot, value in stored.items()
            if _is_numeric(holder, slot, value)
            for weight in _owners(holder, slot)
        ]

    def state_dict(self) -> dict[str, Any]:
        """Return the non-tensor state, which is all that `tensors` leaves out."""
        objects: dict[str, dict[Any, Any]] = defaultdict(dict)
        for holder, stored in zip(self._holders, self._stored, strict=True):
            for slot, value in stored.items():
                for weight in () if _is_numeric(holder, slot, value) else _owners(holder, slot):
                    objects[weight.info.key][slot] = value
        groups = [
            {"parameters": keys, "settings": portable(group)}
            for keys, group in zip(self.keys_by_group(), self._parts.settings, strict=True)
        ]
        frame = self._parts.frame
        return {"family": self.family, "groups": groups, "objects": dict(objects), "frame": frame}

    def trained_keys(self) -> set[str]:
        return {weight.info.key for weight in self.weights}

    def weights_by_group(self) -> list[list[Weight]]:
        groups: list[list[Weight]] = [[] for _ in self._groups]
        for holder in self._holders:
            groups[holder.group] += holder.weights
        return groups

    def keys_by_group(self) -> list[list[str]]:
        return [[weight.info.key for weight in group] for group in self.weights_by_group()]

    def is_same_kind(self, saved: NonTensorDict) -> bool:
        return bool(saved["family"] == self.family)

    def conflicts(self, saved: NonTensorDict) -> Iterator[str]:
        """Yield the reasons why a saved `state_dict` does not belong to this optimizer."""
        settings = _settings_by_parameter(saved)
        if untrained := self.trained_keys() - settings.keys():
            yield f"{self.name!r} did not train {format_names(untrained)}"
        for index, keys in enumerate(self.keys_by_group()):
            joined = {id(settings[key]): settings[key] for key in keys if key in settings}
            if len(joined) > 1 and len(set(map(repr, joined.values()))) > 1:
                yield f"group {index} of {self.name!r} joins groups that had different settings"

    def refusals(self, saved: NonTensorDict, entries: Entries) -> Iterator[str]:
        """Describe any state that cannot be put onto the parameters as they are sharded now."""
        tensors = self.by_weight(entries)
        faults = {
            weight.info.name
            for holder in self._holders
            for weight in (holder.weights if holder.is_stepped else ())
            if not _fits(holder, weight, tensors, saved["objects"].get(weight.info.key, {}))
        }
        if faults:
            yield (
                f"{self.family}'s state for {format_names(faults)} cannot be mapped onto another "
                "sharding (resume with the engine and ranks of the save)"
            )

    @torch.no_grad()
    def prepare(
        self, saved: NonTensorDict, entries: Entries, placement: Placement
    ) -> list[tuple[Pieces, Readable]]:
        """Allocate the saved state. Return the moments, to be filled before the load.

        Creating it directly, and not by a dummy step, leaves weights and gradients alone.
        """
        tensors = self.by_weight(entries)
        # An optimizer may start two slots off as one tensor, or as the parameter itself.
        taken = {_memory_of(holder.tensor) for holder in self._holders}
        loads = []
        for holder, new in zip(self._holders, self._stored, strict=True):
            # A live master takes the loaded weight first, so it cannot hold the saved master.
            old = {slot: value for slot, value in new.items() if slot != MASTER_SLOT}
            new.clear()
            for weight in holder.weights if holder.is_stepped else ():
                objects = saved["objects"].get(weight.info.key, {})
                new |= {slot: v for slot, v in objects.items() if slots.is_for(holder, slot)}
                for slot, (info, stored) in tensors[weight.info.key].items():
                    if info.role == MOMENT:
                        if slot not in new:
                            dtype = _moment_dtype(holder, info, entries.get(weight.info.key))
                            dtype = saved.get("dtypes", {}).get(info.key, dtype)
                            new[slot] = _allocate(holder, dtype, old.get(slot), taken)
                        loads.append((weight.holding.cut(new[slot]), stored))
                    elif slots.is_for(holder, slot):
                        value = self._statistic(holder, slot, info, stored, objects, placement)
                        # A flat buffer has one step for all its weights.
                        new[slot] = max(value, new[slot]) if slot in new else value
        return loads

    def load_state_dict(self, saved: NonTensorDict) -> None:
        """Hand the optimizer the state that `prepare` has allocated, and the saved settings.

        State from another Adam may also give the groups' "counts", and the moments' "dtypes".
        """
        by_parameter = _settings_by_parameter(saved)
        settings = [
            portable(next((by_parameter[key] for key in keys if key in by_parameter), {}), group)
            for keys, group in zip(self.keys_by_group(), self._parts.settings, strict=True)
        ]
        state = [
            slots.from_stored(holder, stored, self.packages)
            for holder, stored in zip(self._holders, self._stored, strict=True)
        ]
        for holder, own in zip(self._holders, state, strict=True):
            if own and MASTER_SLOT not in own and has_master_slots(self.inner):
                own[MASTER_SLOT] = new_master(self.inner, holder.tensor)
        stepped = {holder.group for holder, own in zip(self._holders, state, strict=True) if own}
        for index, own in enumerate(settings):
            if "counts" in saved and saved["counts"][index] is not None:
                own["step"] = self._group_count(index, saved["counts"][index])
            elif isinstance(own.get("step"), Tensor):
                own["step"] = own["step"].clone()  # one saved group may have become several
            elif index not in stepped and "step" in self._parts.settings[index]:
                own.setdefault("step", 0)  # it was saved before its first step
        load_parts(self.optimizer, self._groups, Parts(state, settings, saved["frame"]))

    def _group_count(self, group: int, count: int) -> int | Tensor:
        """Give a count in the form that the kernels of apex and Transformer Engine take."""
        if getattr(self.inner, "capturable", False) and (tensors := self._groups[group]):
            return torch.tensor([count], dtype=torch.int32, device=tensors[0].device)
        return count

    @cached_property
    def _stored(self) -> list[slots.Slots]:
        is_quantized = quantizes_state(self.inner)
        return [
            slots.to_stored(holder, own, is_quantized) if holder.is_stepped else {}
            for holder, own in zip(self._holders, self._parts.slots, strict=True)
        ]

    def by_weight(self, entries: Entries) -> dict[str, Entries]:
        """Sort this optimizer's stored tensors by their weight's key, and then by slot."""
        tensors: dict[str, Any] = defaultdict(dict)
        for info, stored in entries.values():
            if info.component == self.name:
                parameter, _, slot = info.name.rpartition("/")
                tensors[parameter][slot] = (info, stored)
        return tensors

    def _offer(self, holder: Holder, weight: Weight, stored: slots.Slots, slot: str) -> LiveTensor:
        value, role, cut = stored[slot], STATISTIC, weight.holding.cut_statistic
        if not isinstance(value, Tensor):
            wide = torch.float64 if isinstance(value, float) else None
            value, role = torch.tensor(value, dtype=wide, device="cpu"), NUMBER
        place, shape = slots.place_in_kind(stored, slot), tuple(value.shape)
        is_special = place or slot == "step" or slots.is_bound(slot)
        if place == "blockwise" and not holder.is_whole:
            shape = (len(value) * holder.tensor.numel() // holder.local.numel(),)
            cut = lambda blocks: [(cast(Span, holder.blocks(shape[0])), blocks)]  # noqa: E731
        elif role == STATISTIC and shape == holder.tensor.shape and not is_special:
            cut, role, shape = weight.holding.cut, MOMENT, weight.info.shape
        dtype = dtype_name(value.dtype)
        key = f"{self.name}/{weight.info.key}/{slot}"
        return LiveTensor(TensorInfo(key, role, dtype, shape, dtype), cut(value))

    def _statistic(
        self,
        holder: Holder,
        slot: str,
        info: TensorInfo,
        stored: Readable,
        objects: slots.Slots,
        placement: Placement,
    ) -> Any:
        box = Box.whole(info.shape)
        if slots.place_in_kind(objects, slot) == "blockwise" and not holder.is_whole:
            span = cast(Span, holder.blocks(info.shape[0]))
            box = Box((span.start,), span.size)
        value = load(stored, box)
        if not slots.is_bound(slot) and slots.is_factor(holder, info.shape):
            return holder.distribute(value, [None] * holder.tensor.device_mesh.ndim, info.shape)
        slot = slots.unbound(slot)
        group, code = self._live_groups[holder.group], type(self.inner).__module__
        # DeepSpeed's Adams count in an int, torch's in a tensor.
        if slot == "step" and self.family == "Adam" and code.startswith("deepspeed"):
            return int(value)
        if info.role == NUMBER:
            if slot != "step" or not isinstance(self.inner, torch.optim.Adam):
                return value.item()
            value = value.float()
        on_device = code.startswith("torch_xla") or group.get("capturable") or group.get("fused")
        on_host = slot in ("step", "mu_product") and not on_device
        return value if on_host else placement.send(value, holder.tensor.device)


def portable(settings: Mapping[str, Any], group: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Keep the settings that can go to another process or, if it is given, to `group`."""
    own = _NOT_SETTINGS | _OF_EXPERTS if (group or settings).get("moe") else _NOT_SETTINGS
    return {name: value for name, value in settings.items() if name not in own}


def _owners(holder: Holder, slot: object) -> list[Weight]:
    return holder.weights[:1] if slots.is_bound(slot) else holder.weights


def _fits(
    holder: Holder, weight: Weight, by_weight: Mapping[str, Entries], objects: slots.Slots
) -> bool:
    tensors = by_weight[weight.info.key]
    if bound := [slot for slot in (*tensors, *objects) if slots.is_bound(slot)]:
        return any(slots.is_for(holder, slot) for slot in bound)

    def fits(slot: str, info: TensorInfo) -> bool:
        if (place := slots.place_in_kind(objects, slot)) == "blockwise":
            return holder.blocks(info.shape[0]) is not None
        is_alike = place or info.role == MOMENT or prod(info.shape) == 1
        return bool(is_alike or slots.is_factor(holder, info.shape))

    return holder.is_whole or (
        all(slots.is_scalar(*item) for item in objects.items())
        and all(fits(slot, info) for slot, (info, _) in tensors.items())
    )


def _settings_by_parameter(saved: NonTensorDict) -> dict[str, dict[str, Any]]:
    return {key: group["settings"] for group in saved["groups"] for key in group["parameters"]}


def _is_numeric(holder: Holder, slot: object, value: object) -> bool:
    """Whether a value is stored as a tensor. Shards keep no strides; a moment has its holder's."""
    if isinstance(value, Tensor):
        return type(slot) is str and (value.is_contiguous() or value.shape == holder.tensor.shape)
    return type(slot) is str and type(value) in (bool, int, float)


def _moment_dtype(
    holder: Holder, moment: TensorInfo, weight: tuple[TensorInfo, Readable] | None
) -> torch.dtype:
    """Choose a moment's dtype. One that had its parameter's dtype follows the parameter."""
    follows = weight is not None and moment.dtype == weight[0].dtype
    return holder.tensor.dtype if follows else torch_dtype(moment.dtype)


def _memory_of(tensor: Tensor) -> int:
    return local_of(tensor).data_ptr() or id(tensor)  # XLA has no addresses


def _allocate(holder: Holder, dtype: torch.dtype, old: Any, taken: set[int]) -> Tensor:
    fits = isinstance(old, Tensor) and old.shape == holder.tensor.shape and old.dtype == dtype
    if not fits or old.device != holder.tensor.device or _memory_of(old) in taken:
        return torch.zeros_like(holder.tensor, dtype=dtype)
    taken.add(_memory_of(old))
    # In a flat buffer, some weights may have had no state yet.
    reused: Tensor = old.zero_() if len(holder.weights) > 1 else old
    return reused
