"""Finds the optimizers, schedulers and step in what another tool saved beside the weights."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count, islice
from math import prod
from numbers import Real
from typing import Any, NamedTuple

from orchestrator.errors import parsing
from orchestrator.formats.foreign import trees
from orchestrator.formats.source import Source, plain_names
from orchestrator.tensors.pieces import read_numbers
from orchestrator.tensors.regions import Box

_STEP_KEYS = (
    "global_step",
    "step",
    "completed_steps",
    "train_step",
    "iteration",
    "iter_num",
    "iter",
)
_COUNTS_OTHER_STEPS = re.compile(
    r"optim|sched|scaler|sampler|loader|dl_|config|args|hyper|hparams|best"
)
_NAMED_BY_STEP = re.compile(r"(?:global_step|step|iter)[-_]?([0-9]{1,18})")
_SAMPLES = 32
# By these keys, a state dict is known whatever its name.
_MARKS = {
    "scheduler": {"last_epoch", "last_batch_iteration", "_schedulers"},
    "scaler": {"growth_factor"},
}

STEP = "step"  # Adam's count, in a parameter's state or in a group

Member = str | int  # a parameter's name, or only its position


class Group(NamedTuple):
    members: list[Member]
    settings: dict[str, Any]


@dataclass(frozen=True)
class SavedOptimizer:
    groups: list[Group]
    state: Mapping[Member, dict[str, Any]]  # tensors are still unread
    shared_state: dict[Any, Any] = field(default_factory=dict)  # in `state`, but of no parameter
    extras: dict[str, Any] = field(default_factory=dict)  # beside `state` and `param_groups`

    @property
    def members(self) -> list[Member]:
        return [member for group in self.groups for member in group.members]

    @property
    def is_named(self) -> bool:
        return not any(isinstance(member, int) for member in self.members)

    def renamed(self, names: Mapping[Any, str]) -> "SavedOptimizer":
        """Return a copy with the members renamed. Members that `names` lacks are dropped."""
        groups = [
            Group([names[m] for m in g.members if m in names], g.settings) for g in self.groups
        ]
        state: Any = {names[member]: own for member, own in self.state.items() if member in names}
        return SavedOptimizer(groups, state, self.shared_state, self.extras)

    def with_own_counts(self) -> "SavedOptimizer":
        """Return a copy in which each parameter has the step that a fused optimizer's group has."""
        state = dict(self.state)
        for members, settings in self.groups:
            if has_shared_count(settings) and "bias_correction" in settings:
                own = {member: state[member] for member in members if member in state}
                most = max(count_in(each.get(STEP, 0)) for each in (settings, *own.values()))
                state |= {member: slots | {STEP: most} for member, slots in own.items()}
        return replace(self, state=state)


def has_shared_count(settings: Mapping[str, Any]) -> bool:
    """Whether one count holds for a whole group, which is the highest that it or a member has.

    apex and Transformer Engine keep it in the group. DeepSpeed's FusedAdam leaves that at 0, and
    counts in the group's last parameter. In torch's Adam, a group's `step` is the user's own.
    """
    return STEP in settings and "amsgrad" not in settings


def count_in(value: Any) -> int:
    """Read a count of steps from a number, a tensor, or a tensor that is still unread."""
    is_unread = trees.is_tensor(value)
    return int(read_numbers(value, Box.whole(value.shape)).item() if is_unread else value)


def dicts_in(source: Source) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield each dict of the source's state with its dotted name, but none inside an optimizer."""
    for name, read in source.state.items():
        inside: trees.Path | None = None
        for path, node in trees.walk(read(), (name,)):
            if isinstance(node, dict) and not (inside and path[: len(inside)] == inside):
                inside = path if _is_optimizer(node) else None
                yield trees.dotted(path), node


def entries_named(source: Source, name: str) -> list[Any]:
    """Return the top-level entry called `name`, or else all nested ones, as under DCP's `app`."""
    if name in source.state:
        return [source.state[name]()]
    return [each[name] for _, each in dicts_in(source) if name in each]


def optimizers_in(source: Source) -> dict[str, SavedOptimizer]:
    known = {
        prefix + name
        for key, model in source.models.items()
        for name in model.tensors
        for prefix in ("", f"{key}.")
    }
    with parsing(source.folder):
        return {
            name: _optimizer(each, known) for name, each in dicts_in(source) if _is_optimizer(each)
        }


def _is_optimizer(node: Mapping[Any, Any]) -> bool:
    is_flat = any(str(key).startswith("param_groups.") for key in node)
    return is_flat or isinstance(node.get("param_groups"), list) or _is_offloading(node)


def _is_offloading(node: Mapping[Any, Any]) -> bool:
    inners = node.get("offloaded")
    has_its_keys = node.keys() <= {"offloaded", "on-device"} and isinstance(inners, list)
    return has_its_keys and all(isinstance(e, dict) and "param_groups" in e for e in inners or ())


def _optimizer(node: Mapping[Any, Any], known: set[str]) -> SavedOptimizer:
    if "param_groups" not in node:
        node = _joined(node) if _is_offloading(node) else _unflattened(node)
    # DCP turns keys into text, and leaves out what is empty.
    saved = {str(key): (key, own) for key, own in node.get("state", {}).items()}
    given = [name for group in node["param_groups"] for name in group.get("param_names", ())]
    # Those of a submodule's `named_parameters()` mean nothing in the whole model.
    has_names = len(set(given)) == len(given) and not known.isdisjoint(plain_names(given).values())
    groups, state = [], {}
    for group in node["param_groups"]:
        members = list(group.get("param_names" if has_names else "params", ()))
        settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        for member, key in zip(members, group.get("params", ()), strict=True):
            if own := saved.get(str(key), (key, {}))[1]:
                state[member] = own
        groups.append(Group(members, settings))
    listed = {str(key) for group in node["param_groups"] for key in group.get("params", ())}
    shared = dict(each for key, each in saved.items() if key not in listed)
    extras = {key: value for key, value in node.items() if key not in ("state", "param_groups")}
    found = SavedOptimizer(groups, state, shared, extras) if groups else SavedOptimizer([], shared)
    names: Any = [*found.members, *found.state]
    return found.renamed(plain_names(names)) if found.is_named else found


def _joined(node: Mapping[str, Any]) -> dict[str, Any]:
    """Join the inner optimizers of torchao's CPUOffloadOptimizer, in the order of its groups."""
    state, groups, numbers = dict[int, Any](), [], count()
    for inner in filter(None, [node.get("on-device"), *node["offloaded"]]):
        slots = {str(key): own for key, own in inner.get("state", {}).items()}
        for group in inner["param_groups"]:
            members = {next(numbers): slots.get(str(key), {}) for key in group["params"]}
            groups.append(group | {"params": [*members]})
            state |= members
    return {"state": state, "param_groups": groups}


def _unflattened(node: Mapping[str, Any]) -> dict[str, Any]:
    """Nest the keys `state.NAME.SLOT` and `param_groups.NAME.SETTING` of a flattened optimizer."""
    tables: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for key, value in node.items():
        table, _, rest = key.partition(".")
        name, _, entry = rest.rpartition(".")
        tables[table][name][entry] = value
    groups: dict[str, dict[str, Any]] = {}
    for name, settings in tables["param_groups"].items():
        settings.pop("param_names", None)
        groups.setdefault(repr(settings), settings | {"params": []})["params"].append(name)
    return {"state": tables["state"], "param_groups": list(groups.values())}


class Helper(NamedTuple):
    kind: str
    state: dict[str, Any]


def helpers_in(source: Source) -> dict[str, Helper]:
    """Return the source's schedulers and loss scalers, except those nested in another."""
    with parsing(source.folder):
        found = {n: Helper(kind, each) for n, each in dicts_in(source) if (kind := kind_of(each))}
    return {n: each for n, each in found.items() if not n.startswith((*(f"{o}." for o in found),))}


def kind_of(state: Any) -> str | None:
    is_dict = isinstance(state, dict)
    return next((kind for kind, marks in _MARKS.items() if is_dict and marks & state.keys()), None)


def recorded_step(source: Source) -> int | None:
    """Return the step that the source records, if there is no doubt what the number means."""
    with parsing(source.folder):
        trainers = source.state.get("trainer_state", dict)()
        steps = (source.step, _step_in(source.state), _step_in(trees.lazy(trainers)))
    return next((step for step in steps if step is not None), None)


def step_of(source: Source) -> int | None:
    """Return the recorded step, or infer one from nested dicts, optimizers or the folder's name."""
    if (step := recorded_step(source)) is not None:
        return step
    with parsing(source.folder):
        for name, read in source.state.items():
            inner = None if _COUNTS_OTHER_STEPS.search(name) else read()
            if isinstance(inner, dict) and (step := _step_in(trees.lazy(inner))) is not None:
                return step
        slots = (islice(each.state.values(), _SAMPLES) for each in optimizers_in(source).values())
        counts = [_whole_number(own.get("step")) or 0 for each in slots for own in each]
    named = _NAMED_BY_STEP.fullmatch(source.folder.name)
    return max(counts, default=0) or (int(named[1]) if named else None)


def _step_in(entries: trees.Lazy) -> int | None:
    found = (_whole_number(entries[key]()) for key in _STEP_KEYS if key in entries)
    return next((step for step in found if step is not None), None)


def _whole_number(value: Any) -> int | None:
    if trees.is_tensor(value) and prod(value.shape) == 1:
        value = read_numbers(value, Box.whole(value.shape)).item()
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return int(value) if is_number and float(value).is_integer() and value >= 0 else None
