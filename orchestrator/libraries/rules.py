"""Whether a module has rules of its own for its state dict: hooks or overridden methods."""

from collections.abc import Mapping
from functools import cache
from typing import Any, cast

from torch import nn

from orchestrator.libraries.wrappers import is_users_hook

_METHODS = {
    "state_dict",
    "_save_to_state_dict",
    "get_extra_state",
    "load_state_dict",
    "_load_from_state_dict",
}
# Their overrides only read the state dicts of old versions of torch.
_KNOWN_CODE = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
)


def has_hooks(module: nn.Module) -> bool:
    kinds: tuple[Mapping[int, Any], ...] = (
        module._state_dict_pre_hooks,
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,
        module._load_state_dict_post_hooks,
    )
    return any(kinds) and any(is_users_hook(hook) for hooks in kinds for hook in hooks.values())


def has_own_rules(module: nn.Module) -> bool:
    is_patched = not vars(module).keys().isdisjoint(_METHODS)
    return _overrides(cast(type, type(module))) or is_patched or has_hooks(module)


@cache
def _overrides(kind: type) -> bool:
    return any(getattr(kind, name).__module__ not in _KNOWN_CODE for name in _METHODS)


def have_same_rules(first: nn.Module, second: nn.Module) -> bool:
    methods = ((getattr(type(each), name) for each in (first, second)) for name in _METHODS)
    return all(a is b for a, b in methods) and has_hooks(first) == has_hooks(second)


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state
