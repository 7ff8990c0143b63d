"""Takes a `TensorDict` apart into plain values, and has its library put it together again."""

import sys
from typing import Any

from orchestrator.errors import CheckpointError
from orchestrator.libraries.wrappers import is_a

_STACKS = ("LazyStackedTensorDict", "NonTensorStack")


def is_tensordict(value: object) -> bool:
    return is_a(value, "tensordict", "TensorDictBase")


def is_tensorclass(kind: type) -> bool:
    """Whether it is a dataclass that keeps its fields in a `TensorDict`."""
    return bool(getattr(kind, "_is_tensorclass", False))


def take_apart(value: Any) -> list[Any] | None:
    """Give the name of its class and what that is made of, or None for a class of another kind."""
    name = type(value).__name__
    if name in _STACKS:
        return [name, list(value.tensordicts), value.stack_dim]
    if name != "TensorDict":
        return None
    names = value.names if any(value.names) else None
    is_on_cpu = value.device is not None and value.device.type == "cpu"
    return [name, dict(value.items()), list(value.batch_size), names, is_on_cpu]


def put_together(name: str, content: Any, *settings: Any) -> Any:
    """Its tensors may go to a GPU later, so it names no device but the CPU."""
    if not (library := sys.modules.get("tensordict")):
        raise CheckpointError("the saved state needs tensordict; import it before restore()")
    if name in _STACKS:
        return getattr(library, name)(*content, stack_dim=int(settings[0]))
    size, names, is_on_cpu = settings
    return library.TensorDict(content, size, device="cpu" if is_on_cpu else None, names=names)
