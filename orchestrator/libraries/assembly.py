"""One module of all that a rank holds of a model, under the names of the whole model.

It joins the stages of a pipeline, and moves what has another name in the whole, such as experts.
The user's modules are not changed, and are used as they are wherever possible. A container whose
contents must differ is replaced by a shell: a shallow copy with tables of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from torch import nn

from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import (
    has_extra_state,
    has_own_rules,
    have_same_rules,
    plain_class,
    unwrap,
    walk,
)
from orchestrator.tensors.info import BUFFER

Member = tuple[str, Any, str]  # a parameter or buffer, with its name and role
Path = tuple[str, ...]

_ROOT = ("",)
_TABLES = ("_modules", "_parameters", "_buffers")


class Assembly:
    def __init__(
        self,
        parts: Sequence[nn.Module],
        members: Callable[[nn.Module], Iterable[Member]],
        names: Mapping[int, str],
    ) -> None:
        """`names` has the name that a member has in the whole model, by the member's `id`."""
        self.duplicates: list[Member] = []  # whose names are taken, as by a copy on another stage
        self._members = members
        self._paths = {key: (*_ROOT, *name.split(".")) for key, name in names.items()}
        self._top = nn.Module()
        self._originals: dict[nn.Module, list[nn.Module]] = {}  # by shell
        for part in parts:
            self._add(part, _ROOT)
        for shell, originals in self._originals.items():
            _take_rules(shell, [module for module in originals if has_own_rules(module)])
        self._as_built = {shell: _attributes(shell) for shell in self._originals}

    @property
    def module(self) -> nn.Module:
        return self._top._modules[""] or nn.Module()

    def sharing_extra_state(self) -> Iterator[tuple[str, list[nn.Module]]]:
        """Yield each shell's prefix and modules, if more than one of those has extra state."""
        for prefix, module in walk(self.module):
            if len(modules := [*filter(has_extra_state, self._originals.get(module, ()))]) > 1:
                yield prefix, modules

    def write_back(self) -> None:
        """Copy what `load_state_dict` has set on each shell to the modules that it stands for."""
        for shell, originals in self._originals.items():
            for name, value in _attributes(shell).items():
                if self._as_built[shell].get(name, self) is not value:
                    for original in originals:
                        setattr(original, name, value)

    def _add(self, module: nn.Module, path: Path) -> None:
        module = unwrap(module)
        homes = set(self._homes(module, path)) or {path}
        if len(homes) > 1 or (home := homes.pop()) is None:
            self._spread(module, self._renumbered(module, path))
            return
        siblings = self._open(home[:-1])._modules
        held = siblings.get(home[-1])
        if held is None or type(held) is nn.Identity:  # what a stage has in place of a layer
            siblings[home[-1]] = module
        elif held is not module and type(module) is not nn.Identity:
            self._spread(module, home)

    def _within(self, module: nn.Module) -> Iterator[tuple[Path, Path | None, str]]:
        """Yield each member's path from `module`, its path in the whole if any, and its role."""
        for prefix, inner in walk(module) if self._paths else ():
            for name, tensor, role in self._members(inner):
                yield (*f"{prefix}{name}".split("."),), self._paths.get(id(tensor)), role

    def _homes(self, module: nn.Module, path: Path) -> Iterator[Path | None]:
        """Yield the path that each member implies for `module`. Unnamed buffers imply none."""
        for own, whole, role in self._within(module):
            if whole:
                yield whole[: -len(own)] if whole[-len(own) :] == own else None
            elif role != BUFFER:
                yield path

    def _renumbered(self, module: nn.Module, path: Path) -> Path:
        """Give an entry of a list its index in the whole model, whatever moves inside it."""
        for own, whole, _ in self._within(module) if path[-1].isdigit() else ():
            if whole and len(whole) == len(path) + len(own) and whole[len(path) - 1].isdigit():
                return whole[: len(path)]
        return path

    def _spread(self, module: nn.Module, path: Path) -> None:
        """Add the members and children of `module` to the shell at `path`, one by one."""
        shell = self._open(path, like=module)
        self._originals[shell].append(module)
        for name, tensor, role in self._members(module):
            *home, name = self._paths.get(id(tensor), (*path, name))
            owner = self._open(tuple(home))
            table: Any = owner._buffers if role == BUFFER else owner._parameters
            if table.get(name) is None:
                table[name] = tensor
            elif table[name] is not tensor:
                self.duplicates.append((".".join([*home[1:], name]), tensor, role))
        for name, child in module._modules.items():
            if child is not None:
                self._add(child, (*path, name))

    def _open(self, path: Path, like: nn.Module | None = None) -> nn.Module:
        """Return the shell at `path`. A module that was in its place is spread into it."""
        if not path:
            return self._top
        siblings = self._open(path[:-1])._modules
        if (held := siblings.get(path[-1])) is not None and held in self._originals:
            return held
        held = None if type(held) is nn.Identity else held
        shell = siblings[path[-1]] = _shell_of(
            next(m for m in (held, like, _BLANK) if m is not None)
        )
        self._originals[shell] = []
        if held is not None:
            self._spread(held, path)
        return shell


_BLANK = nn.Module()


def _shell_of(module: nn.Module) -> nn.Module:
    shell: nn.Module = object.__new__(plain_class(module))
    vars(shell).update(vars(module))
    for table in _TABLES:
        held = dict.items(vars(module)[table])
        unsaved = module._non_persistent_buffers_set
        vars(shell)[table] = {name: v for name, v in held if v is None or name in unsaved}
    return shell


def _take_rules(shell: nn.Module, ruled: list[nn.Module]) -> None:
    """Have the shell make and load its state dict as the `ruled` modules do."""
    if not ruled:
        return
    if not all(have_same_rules(ruled[0], other) for other in ruled):
        kinds = " and ".join(dict.fromkeys(plain_class(module).__name__ for module in ruled))
        raise CheckpointError(
            f"the model's parts ({kinds}) make their state dicts by different rules. "
            "Give them as a dict, of several models."
        )
    tables = {table: vars(shell)[table] for table in _TABLES}
    shell.__class__ = plain_class(ruled[0])
    vars(shell).update(vars(ruled[0]) | tables)
    if has_extra_state(shell):
        vars(shell)["set_extra_state"] = partial(_set_extra_states, ruled)


def _set_extra_states(modules: list[nn.Module], state: Any) -> None:
    for module in modules:
        module.set_extra_state(deepcopy(state))


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {**vars(module), **module._buffers}
