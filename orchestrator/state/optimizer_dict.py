"""Takes an optimizer's own `state_dict()` apart by parameter, and puts it together again.

However wrappers nest it, such a dict has tables with an entry for each parameter, and lists of
groups. Those are cut out, so that they can be stored by name. What remains is the frame.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

from orchestrator.libraries.optimizers import MASTER_SLOT, hidden_masters, inner_optimizers

# In a frame: (_TABLE, its number, what its keys are, its other entries) and (_GROUPS, its number).
_TABLE, _GROUPS = "__table__", "__groups__"
_BY_INDEX, _BY_TENSOR = "index", "tensor"
_KNOWN_CODE = ("torch.optim.", "torch_xla.", "deepspeed.")
_HOOKS = [
    f"_optimizer_{call}_{when}_hooks"
    for call in ("state_dict", "load_state_dict")
    for when in ("pre", "post")
]

Groups = list[list[Tensor]]  # the tensors that an optimizer steps


@dataclass
class Parts:
    """A state dict taken apart. Further tables and lists than the usual ones lie under `#N`."""

    slots: list[dict[Any, Any]]  # of each parameter
    settings: list[dict[Any, Any]]  # of each group
    frame: Any  # None if the slots go straight into `optimizer.state`, past `load_state_dict`


def is_optimizer(value: object) -> bool:
    """Whether it acts as an optimizer. Not every wrapper is a `torch.optim.Optimizer`."""
    return all(hasattr(value, name) for name in ("param_groups", "state_dict", "load_state_dict"))


def packages_of(optimizer: Any) -> set[str]:
    """Name the packages of the optimizer's code. Its state may hold their objects, as in GaLore."""
    kinds = {kind for each in _nested(optimizer, set()) for kind in type(each).__mro__}
    return {kind.__module__.partition(".")[0] for kind in kinds - {torch.optim.Optimizer, object}}


def has_own_state_dict(optimizer: Any) -> bool:
    usual = torch.optim.Optimizer.state_dict
    is_overridden = getattr(optimizer.state_dict, "__func__", None) is not usual
    return is_overridden or any(getattr(optimizer, name, None) for name in _HOOKS)


@contextmanager
def leaving_unstepped(owners: Iterable[Any]) -> Iterator[None]:
    """Undo the empty step that DCP's `get_optimizer_state_dict` makes to create missing state.

    Adam would count that step, and a new run would then train otherwise than without us.
    `owners` are optimizers, or objects that hold some.
    """
    nested = (
        each for owner in owners if hasattr(owner, "__dict__") for each in _nested(owner, set())
    )
    empty = [each for each in nested if is_optimizer(each) and vars(each).get("state") == {}]
    try:
        yield
    finally:
        for optimizer in empty:
            optimizer.state.clear()


def read_parts(optimizer: Any, groups: Groups) -> Parts:
    inners = inner_optimizers(optimizer)
    if inners[0] is optimizer:
        parts, masters = _read_own_parts(optimizer, groups), hidden_masters(optimizer)
        for at, tensor in enumerate(chain(*groups)):
            if id(tensor) in masters and parts.slots[at]:
                parts.slots[at] = parts.slots[at] | {MASTER_SLOT: masters[id(tensor)]}
        return parts
    # The outer `state_dict` would gather, or would list the parameters in a way of its own.
    by_id, inner_settings = dict[int, Any](), []
    for inner in inners:
        own = read_parts(inner, held := _groups_of(inner))
        by_id.update(zip(map(id, chain(*held)), own.slots, strict=True))
        inner_settings += own.settings
    # A scheduler has set the outer groups, which reach the inner ones at the next step.
    settings = [a | b for a, b in zip(inner_settings, optimizer.param_groups, strict=True)]
    return Parts([by_id.get(id(tensor), {}) for tensor in chain(*groups)], settings, own.frame)


def load_parts(optimizer: Any, groups: Groups, parts: Parts) -> None:
    """Load the parts into the optimizer. `parts.settings` need only hold what is to change."""
    inners = inner_optimizers(optimizer)
    by_id = dict(zip(map(id, chain(*groups)), parts.slots, strict=True))
    if inners[0] is optimizer:
        for key, master in hidden_masters(optimizer).items():
            if MASTER_SLOT in by_id.get(key, ()):
                master.copy_(by_id[key].pop(MASTER_SLOT))
        _load_own_parts(optimizer, groups, parts)
        return
    settings = iter(parts.settings)
    for inner in inners:
        held = _groups_of(inner)
        slots = [by_id[id(tensor)] for tensor in chain(*held)]
        load_parts(inner, held, Parts(slots, [next(settings) for _ in held], deepcopy(parts.frame)))
    inner_groups = (group for inner in inners for group in inner.param_groups)
    for group, loaded in zip(optimizer.param_groups, inner_groups, strict=True):
        _update_group(group, _settings_in(loaded))


def _groups_of(optimizer: Any) -> Groups:
    return [group["params"] for group in optimizer.param_groups]


def _read_own_parts(optimizer: Any, groups: Groups) -> Parts:
    if _is_known(optimizer):
        others = {k: v for k, v in optimizer.state.items() if not isinstance(k, Tensor)}
        slots = [optimizer.state.get(tensor, {}) for tensor in chain(*groups)]
        return Parts(slots, list(optimizer.param_groups), usual_frame(others))
    with _stepping(optimizer, groups):
        return _Cutter(groups).take_apart(optimizer.state_dict())


def _load_own_parts(optimizer: Any, groups: Groups, parts: Parts) -> None:
    if parts.frame is None:
        _load_directly(optimizer, groups, parts, {})
    elif _is_known(optimizer) and parts.frame.keys() == usual_frame({}).keys():
        _load_directly(optimizer, groups, parts, parts.frame["state"][-1])
    else:
        with _stepping(optimizer, groups), _keeping_references(optimizer):
            optimizer.load_state_dict(_put_together(optimizer, groups, parts))
        _undo_casts(optimizer, groups, parts)


def _is_known(optimizer: Any) -> bool:
    """Whether its methods can be skipped. torch's load is quadratic, and drops XLA's sharding."""
    return (
        type(optimizer).__module__.startswith(_KNOWN_CODE)
        and not has_own_state_dict(optimizer)
        and "load_state_dict" not in vars(optimizer)
    )


def usual_frame(others: dict[Any, Any]) -> dict[str, Any]:
    return {"state": (_TABLE, 0, _BY_INDEX, others), "param_groups": (_GROUPS, 0)}


def _load_directly(optimizer: Any, groups: Groups, parts: Parts, others: dict[Any, Any]) -> None:
    for tensor, slots in zip(chain(*groups), parts.slots, strict=True):
        optimizer.state.pop(tensor, None)
        if slots:
            optimizer.state[tensor] = slots
    optimizer.state.update(others)
    for group, settings in zip(optimizer.param_groups, parts.settings, strict=True):
        _update_group(group, settings)


@torch.no_grad()
def _update_group(group: dict[str, Any], settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        old = group.get(name)
        if isinstance(old, Tensor) and (not old.ndim or name == "step") and value is not None:
            old.copy_(torch.as_tensor(value))  # a compiled or captured step holds on to it
        else:
            group[name] = value


class _Cutter:
    def __init__(self, groups: Groups) -> None:
        self._sizes = [len(group) for group in groups]
        self._positions = {id(tensor): at for at, tensor in enumerate(chain(*groups))}
        self._parts = Parts([{} for _ in chain(*groups)], [{} for _ in groups], None)
        self._further_tables, self._lists = count(1), count()
        self._has_usual_table = False

    def take_apart(self, state_dict: Any) -> Parts:
        self._parts.frame = self._cut(state_dict)
        return self._parts

    def _cut(self, node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(self._cut, node))
        if not isinstance(node, dict):
            return node
        if found := {key: self._positions[id(key)] for key in node if id(key) in self._positions}:
            return self._cut_table(node, found, _BY_TENSOR, next(self._further_tables))
        if type(node) is not dict:
            return node
        indices = self._indices(node.get("param_groups"))
        frame = {}
        for key, value in node.items():
            if indices is None:
                frame[key] = self._cut(value)
            elif key == "param_groups":
                frame[key] = (_GROUPS, number := next(self._lists))
                for settings, group in zip(self._parts.settings, value, strict=True):
                    settings.update({f"#{number}": _settings_in(group)} if number else group)
            elif str(key).endswith("state") and _is_by_index(value):
                is_usual = key == "state" and not self._has_usual_table
                self._has_usual_table |= is_usual
                number = 0 if is_usual else next(self._further_tables)
                frame[key] = self._cut_table(value, indices, _BY_INDEX, number)
            else:
                frame[key] = self._cut(value)
        return frame

    def _indices(self, groups: Any) -> dict[Any, int] | None:
        """Map each parameter's index to its position, if these are the optimizer's own groups."""
        if not isinstance(groups, list) or not all(isinstance(each, dict) for each in groups):
            return None
        listed = [group.get("params", ()) for group in groups]
        if list(map(len, listed)) != self._sizes or any(type(i) is not int for i in chain(*listed)):
            return None
        return {index: at for at, index in enumerate(chain(*listed))}

    def _cut_table(
        self, table: dict[Any, Any], positions: dict[Any, int], keys: str, number: int
    ) -> Any:
        others = {}
        for key, value in table.items():
            if key in positions and number:
                self._parts.slots[positions[key]][f"#{number}"] = value
            elif key in positions and isinstance(value, dict):
                self._parts.slots[positions[key]].update(value)
            else:
                others[key] = value
        return (_TABLE, number, keys, others)


def _is_by_index(table: Any) -> bool:
    return isinstance(table, dict) and not any(isinstance(key, Tensor) for key in table)


def _settings_in(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def _is_further(name: object) -> bool:
    return isinstance(name, str) and name[:1] == "#" and name[1:].isdigit()


def _put_together(optimizer: Any, groups: Groups, parts: Parts) -> Any:
    tensors = list(chain(*groups))

    def table(number: int, keys: str, others: dict[Any, Any]) -> dict[Any, Any]:
        entries: dict[Any, Any] = defaultdict(dict) if keys == _BY_TENSOR else {}
        for index, slots in enumerate(parts.slots):
            key = tensors[index] if keys == _BY_TENSOR else index
            if f"#{number}" in slots:
                entries[key] = slots[f"#{number}"]
            elif not number and (own := {n: v for n, v in slots.items() if not _is_further(n)}):
                entries[key] = own
        return entries | others

    def param_groups(number: int) -> list[dict[str, Any]]:
        indices, listed = count(), []
        for live, saved, group in zip(optimizer.param_groups, parts.settings, groups, strict=True):
            own = {name: value for name, value in saved.items() if not _is_further(name)}
            settings = live | (saved.get(f"#{number}", {}) if number else own)
            listed.append(settings | {"params": [next(indices) for _ in group]})
        return listed

    def fill(node: Any) -> Any:
        if type(node) is tuple and node and type(node[0]) is str and node[0] in (_TABLE, _GROUPS):
            return table(*node[1:]) if node[0] == _TABLE else param_groups(node[1])
        if type(node) in (list, tuple):
            return type(node)(map(fill, node))
        return {key: fill(value) for key, value in node.items()} if type(node) is dict else node

    return fill(parts.frame)


@contextmanager
def _stepping(optimizer: Any, groups: Groups) -> Iterator[None]:
    """Put the stepped tensors into the optimizer's groups, which ZeRO-3 empties between steps."""
    # Empty slots of parameters that ZeRO has since replaced would trip torch's `state_dict`.
    state, stepped = vars(optimizer).get("state") or {}, set(map(id, chain(*groups)))
    for key in [key for key in state if isinstance(key, Tensor) and id(key) not in stepped]:
        if isinstance(state[key], dict) and not state[key]:
            del state[key]
    before = _groups_of(optimizer)
    for group, tensors in zip(optimizer.param_groups, groups, strict=True):
        group["params"] = tensors
    try:
        yield
    finally:
        for group, tensors in zip(optimizer.param_groups, before, strict=True):
            group["params"] = tensors


@contextmanager
def _keeping_references(optimizer: Any) -> Iterator[None]:
    """Keep the groups and the `state` that a wrapper shares, which torch's load would replace."""
    before = [
        (each, vars(each).get("state"), vars(each).get("param_groups"))
        for each in _nested(optimizer, set())
    ]
    groups_before = [list(groups or ()) for _, _, groups in before]
    yield
    # What the load has replaced goes back into the old objects, which others may hold.
    for (each, state, groups), old_groups in zip(before, groups_before, strict=True):
        if isinstance(state, dict) and each.state is not state:
            loaded, each.state = dict(each.state), state
            state.clear()
            state.update(loaded)
        if groups is not None and len(each.param_groups) == len(old_groups):
            for old, new in zip(old_groups, each.param_groups, strict=True):
                if old is not new:
                    _update_group(old, new)
            each.param_groups, groups[:] = groups, old_groups


def _undo_casts(optimizer: Any, groups: Groups, parts: Parts) -> None:
    """Undo what torch's load does to state: it casts to the parameter's dtype, and garbles text."""
    states = [vars(each).get("state") or {} for each in _nested(optimizer, set())]
    now = read_parts(optimizer, groups).slots
    for tensor, slots, shown in zip(chain(*groups), parts.slots, now, strict=True):
        for live in (state[tensor] for state in states if tensor in state):
            for name in live.keys() & slots.keys() if isinstance(live, dict) else ():
                loaded, saved = live[name], slots[name]
                if shown.get(name) is not loaded:
                    continue  # the optimizer keeps it in another form than it hands out
                if isinstance(loaded, str) and isinstance(saved, str):
                    live[name] = saved
                elif _was_cast(saved, loaded, tensor):
                    live[name] = saved.to(live[name].device)


def _was_cast(saved: Any, loaded: Any, parameter: Tensor) -> bool:
    are_tensors = isinstance(saved, Tensor) and isinstance(loaded, Tensor)
    return are_tensors and saved.dtype != loaded.dtype == parameter.dtype


def _nested(optimizer: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the optimizer and all that it wraps, outermost first."""
    if id(optimizer) not in seen:
        seen.add(id(optimizer))
        yield optimizer
        for value in vars(optimizer).values():
            for each in value if type(value) in (list, tuple) else [value]:
                if is_optimizer(each):
                    yield from _nested(each, seen)
