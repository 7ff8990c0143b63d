"""A model's state is its `state_dict()`, which `load_state_dict()` puts back.

For most models that is their parameters and persistent buffers, which the engine lists. Those
methods are called only on a model with rules of its own: hooks, overrides or extra state.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.engines.plain import Engine, Weight, cut_whole
from orchestrator.errors import CheckpointError
from orchestrator.libraries import bitsandbytes
from orchestrator.libraries.assembly import Assembly
from orchestrator.libraries.model_files import Outline
from orchestrator.libraries.owners import has_adapters
from orchestrator.libraries.wrappers import has_own_rules, is_dtensor, unwrap, walk
from orchestrator.state import codec, subclasses
from orchestrator.state.buffers import are_close
from orchestrator.state.subclasses import split_subclasses
from orchestrator.tensors.devices import dtype_name, placeholder, to_host, torch_dtype
from orchestrator.tensors.info import BUFFER, FROZEN, TensorInfo
from orchestrator.tensors.live import LiveTensor, Pieces
from orchestrator.tensors.pieces import Readable

EXTRA_STATE = "_extra_state"
_UNAVAILABLE = object()


class ModuleState:
    """A view of one model that is valid for one save or restore."""

    def __init__(self, name: str, engine: Engine, is_for_save: bool) -> None:
        self.name, self.engine = name, engine
        self.members = engine.weights(name)  # all parameters and buffers, under their own names
        if is_for_save:
            self.members = [_without_pieces(w) if w.holding.is_copy else w for w in self.members]
        self._root, self._assembly = engine.module, engine.assembly
        self.modules = list(walk(self._root))
        self.has_own_rules = any(has_own_rules(module) for _, module in self.modules)
        self.weights = self.members  # those to be saved, under the state dict's names
        self.left_out: list[Weight] = []
        self.derived: dict[str, Tensor] = {}  # its other tensors; on `meta` if they cannot be had
        self.objects: dict[str, Any] = {}  # its extra state, and whatever is no tensor
        self._is_for_save = is_for_save
        self._stand_ins: dict[int, Tensor] = {}  # by the id of a member
        self._shown: dict[str, Weight] = {}  # by their names in the state dict
        if self.has_own_rules:
            self._stand_ins = {
                id(w.member): _placeholder(w.info) for w in self.members if not _can_be_shown(w)
            }
            self._by_memory: dict[Any, list[Weight]] = defaultdict(list)
            for weight in self.members:
                self._by_memory[_memory_of(self._tensor_of(weight))].append(weight)
            self._by_memory.pop(None, None)
            with self._as_plain_model() as root:
                self._state = root.state_dict()
            self._classify()
            self.derived = dict(bitsandbytes.scales(self.modules)) | self.derived
            if is_for_save and self._assembly:
                _check_extra_states(self._assembly)
        self.weights = split_subclasses(self.weights)

    def keep(self, trained: Container[int]) -> None:
        """Also save the weights whose ids are in `trained`, if the state dict lacks any trace."""
        traced = {id(self._source_of(name)) for name in self.derived}
        kept = [w for w in self.left_out if id(w.member) in trained and id(w) not in traced]
        self.weights = self.weights + kept

    def added_names(self) -> set[str]:
        """Name the entries of the state dict that are neither parameters nor buffers."""
        added = {*self.objects, *(name for name, t in self.derived.items() if not t.is_meta)}
        return added.difference(*(weight.info.names for weight in self.members)) if added else added

    def derived_tensors(self) -> list[LiveTensor]:
        """List the derived tensors to save. One that stands in for a weight has its role."""
        if not self.derived:
            return []
        kept = {name for weight in self.weights for name in weight.info.names}
        quantized = tuple(prefix for prefix, m in self.modules if bitsandbytes.is_quantized(m))
        tensors = []
        for name, tensor in self.derived.items():
            if not tensor.is_meta and name not in kept:
                try:
                    dtype = dtype_name(tensor.dtype)
                except CheckpointError as error:
                    raise CheckpointError(f"cannot checkpoint {name!r}: {error}") from None
                role = source.info.role if (source := self._source_of(name)) else BUFFER
                role = FROZEN if name.startswith(quantized) else role  # its scales
                key, shape = f"{self.name}/{name}", tuple(tensor.shape)
                info = TensorInfo(key, role, dtype, shape, dtype, is_derived=True)
                on_xla = tensor.device.type == "xla"
                tensors.append(LiveTensor(info, self.cut(to_host(tensor) if on_xla else tensor)))
        return tensors

    def outline(self, derived: Sequence[LiveTensor] = ()) -> Outline:
        saved = {id(weight.member): weight.info for weight in self.weights}
        return Outline(
            [member.info for member in self.members],
            [live.info for live in (*self.weights, *derived)],
            [saved.get(id(member.member)) for member in self.members],
            [w.info.name for w in self.left_out if id(w.member) in saved],
        )

    def allocate(self, name: str, stored: Readable) -> Tensor:
        """Make an empty tensor for a stored one that is to go through `load_state_dict`."""
        live, dtype = self.derived.get(name), torch_dtype(stored.dtype)
        if live is not None and is_dtensor(live) and live.shape == stored.shape:
            return torch.empty_like(live, dtype=dtype)
        return torch.empty(stored.shape, dtype=dtype, device="cpu")

    @torch.no_grad()
    def cut(self, tensor: Tensor) -> Pieces:
        return self.engine.hold(tensor).cut(tensor) if is_dtensor(tensor) else cut_whole(tensor)

    def load(self, entries: Mapping[str, Any], filled: Iterable[Weight]) -> set[str]:
        """Load `entries` once the weights in `filled` are in place. Return the names not taken."""
        for weight in self.members:
            subclasses.forget_caches(weight.member)
        if not self.has_own_rules:
            return set(entries)
        taken = bitsandbytes.take_scales(self.modules, entries)
        entries = {name: value for name, value in entries.items() if name not in taken}
        with self._as_plain_model() as root, torch.no_grad():
            # Hooks that prepare a save may overwrite a weight, so they run again only if what they
            # had derived is out of date.
            shown = {id(weight.member) for weight in self._shown.values()}
            is_outdated = any(id(weight.member) not in shown for weight in filled)
            state = _copy_nested(root.state_dict() if is_outdated else self._state, self._is_nested)
            places = {name: (table, key) for name, table, key in self._entries(state)}
            for name, weight in self._shown.items():
                table, key = places[name]
                table[key] = self._tensor_of(weight)  # not detached, which `assign=True` would keep
            for name, value in entries.items():
                table, key = places.get(name, (state, name))
                live = table.get(key)
                if isinstance(value, Tensor) and isinstance(live, Tensor) and not live.is_meta:
                    value = value.to(live.device)
                table[key] = value
            for table, key in places.values():
                if table[key] is _UNAVAILABLE:
                    del table[key]
            # Weights that the state dict leaves out would count as missing.
            lenient = {"strict": False} if _accepts(root.load_state_dict, "strict") else {}
            result = root.load_state_dict(state, **lenient)
        if self._assembly:
            self._assembly.write_back()
        if hasattr(result, "unexpected_keys"):
            return self._still_other(entries, entries.keys() & set(result.unexpected_keys))
        held = {name for weight in self.engine.weights(self.name) for name in weight.info.names}
        return entries.keys() - places.keys() - held if lenient else set()

    def _still_other(self, entries: Mapping[str, Any], names: set[str]) -> set[str]:
        """Drop the names whose live values equal the saved ones, as a version or a norm may."""
        if names.isdisjoint({*self.derived, *self.objects}):
            return names
        with self._as_plain_model() as root:
            now = {name: table[key] for name, table, key in self._entries(root.state_dict())}
        return {name for name in names if name not in now or _differ(now[name], entries[name])}

    def _entries(self, state: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
        """Yield each entry of a nested state dict as its name, its dict and its key there."""
        for key, value in state.items():
            if self._is_nested(key, value):
                yield from self._entries(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", state, key

    def _is_nested(self, key: object, value: object) -> bool:
        """Whether the value is a state dict itself, as in `{"generator": g.state_dict()}`."""
        if not isinstance(value, dict) or str(key).endswith(EXTRA_STATE):
            return False
        tensors = (each for each in value.values() if isinstance(each, Tensor))
        return any(_memory_of(each) in self._by_memory for each in tensors) or any(
            self._is_nested(*item) for item in value.items()
        )

    def _tensor_of(self, weight: Weight) -> Tensor:
        tensor: Tensor = self._stand_ins.get(id(weight.member), weight.member)
        return tensor

    def _source_of(self, derived: str) -> Weight | None:
        """Find the weight that a derived tensor stands in for, by name, or by size in its layer."""
        layer, size = derived.rpartition(".")[0], self.derived[derived].numel()
        near = self._left_out_by_layer.get(layer, ())
        named = (weight for weight in near if derived in weight.info.names)
        return next(named, None) or next((w for w in near if prod(w.info.shape) == size), None)

    @cached_property
    def _left_out_by_layer(self) -> dict[str, list[Weight]]:
        layers = defaultdict(list)
        for weight in self.left_out:
            for name in weight.info.names:
                layers[name.rpartition(".")[0]].append(weight)
        return layers

    def _classify(self) -> None:
        names = defaultdict(list)
        for name, table, key in self._entries(self._state):
            if not isinstance(value := table[key], Tensor) or name.endswith(EXTRA_STATE):
                self.objects[name] = value
            elif same := self._by_memory.get(_memory_of(value)):
                self._shown[name] = next((w for w in same if name in w.info.names), same[0])
                names[self._shown[name].info.key].append(name)
            else:
                self.derived[name] = value
        if has_adapters(self._root):
            return  # PEFT finds its adapters by the members' names
        self.weights = []
        for weight in self.members:
            if shown := names.get(weight.info.key):
                info = weight.info._replace(key=f"{self.name}/{shown[0]}", aliases=(*shown[1:],))
                self.weights.append(replace(weight, info=info))
            elif self.derived and not weight.is_live:
                self.weights.append(weight)  # what derives from it cannot be loaded back into it
            else:
                self.left_out.append(weight)

    @contextmanager
    def _as_plain_model(self) -> Iterator[nn.Module]:
        """Take off the wrappers, whose state dicts gather. Flat weights become placeholders."""
        with ExitStack() as undo:

            def swap(table: Any, key: str, value: Any) -> None:
                undo.callback(table.__setitem__, key, table[key])
                table[key] = value

            for module in dict.fromkeys(module for _, module in self.modules):
                if not self._is_for_save and "get_extra_state" not in vars(module):
                    vars(module)["get_extra_state"] = partial(_if_available, module.get_extra_state)
                    undo.callback(vars(module).pop, "get_extra_state")
                for name, child in list(module._modules.items()):
                    if child is not None and unwrap(child) is not child:
                        swap(module._modules, name, unwrap(child))
                tables: dict[str, dict[str, Tensor]] = defaultdict(dict)
                for name, member, role in self.engine.members(module) if self._stand_ins else ():
                    if id(member) in self._stand_ins:
                        table = "_buffers" if role == BUFFER else "_parameters"
                        tables[table][name] = self._stand_ins[id(member)]
                        if name in vars(module):  # FSDP1 leaves views here
                            swap(vars(module), name, tables[table][name])
                if "_flat_param" in module._parameters:
                    tables.setdefault("_parameters", {})
                for table, stand_ins in tables.items():
                    held = {k: v for k, v in dict.items(vars(module)[table]) if k != "_flat_param"}
                    swap(vars(module), table, held | stand_ins)
            yield self._root


def _without_pieces(weight: Weight) -> Weight:
    holding = replace(weight.holding, cut=lambda _: [])
    return replace(weight, pieces=[], left_to_others=weight.pieces, holding=holding)


def _check_extra_states(assembly: Assembly) -> None:
    for name, modules in assembly.sharing_extra_state():
        if not codec.are_equal((each.get_extra_state() for each in modules), name):
            raise CheckpointError(
                f"the parts of the model differ in {name + EXTRA_STATE!r}, of which a whole model "
                "has one. Keep what is a part's own in one of its layers."
            )


def _differ(live: Any, saved: Any) -> bool:
    if isinstance(live, Tensor) and isinstance(saved, Tensor):
        if live.is_meta or is_dtensor(live):
            return False  # it derives from the weights
        return live.shape != saved.shape or not are_close(saved, live)
    return live is _UNAVAILABLE or not codec.are_equal([live, saved], "the model's state")


def _if_available(get_extra_state: Callable[[], Any]) -> Any:
    """Call `get_extra_state`, which may fail until the module has been restored."""
    try:
        return get_extra_state()
    except Exception:
        return _UNAVAILABLE


def _copy_nested(state: Any, is_nested: Callable[[object, object], bool]) -> Any:
    copied = copy(state)  # with the versions in its `_metadata`
    copied.update({k: _copy_nested(v, is_nested) for k, v in state.items() if is_nested(k, v)})
    return copied


def _can_be_shown(weight: Weight) -> bool:
    member = weight.member
    is_whole = isinstance(member, Tensor) and member.shape == weight.info.shape
    return is_whole and member.device.type != "xla"  # where a copy would drop the sharding


def _placeholder(info: TensorInfo) -> Tensor:
    empty = placeholder(info.shape, info.live_dtype)
    return empty if info.role == BUFFER else nn.Parameter(empty, requires_grad=False)


def _memory_of(tensor: Any) -> Any:
    """Identify a tensor's memory, which a detached copy shares with its original."""
    local = next(iter(subclasses.leaves(tensor).values()))
    if local.layout is not torch.strided or local.device.type == "xla":
        return None
    place = (local.untyped_storage()._cdata, local.storage_offset())
    return (*place, local.shape, local.stride(), local.dtype)


def _accepts(function: Any, keyword: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.name == keyword or p.kind is p.VAR_KEYWORD for p in parameters)
