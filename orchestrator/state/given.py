"""The arguments that say what to save, under the names that they have in a checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.errors import CheckpointError


class Given(NamedTuple):
    """What a Checkpointer was given, or what a worker has attached under one name."""

    model: Any = None
    optimizer: Any = None
    state: Any = None

    def with_name(self, name: str) -> "Given":
        """Give a model and an optimizer that have no names of their own this one."""
        model, optimizer = (
            each if each is None or isinstance(each, Mapping) else {name: each} for each in self[:2]
        )
        return Given(model, optimizer, self.state)


class Named(NamedTuple):
    """Those of all groups together. A worker's names begin with that of their group."""

    models: dict[str, Any]
    optimizers: dict[str, Any]
    state: dict[str, Any]

    @classmethod
    def of(cls, groups: Mapping[str, Given]) -> "Named":
        """Read the dicts as they are now. Each step does that, so it must stay cheap."""
        named = cls({}, {}, {})
        for group, (model, optimizer, state) in groups.items():
            if not (state is None or isinstance(state, Mapping)):
                raise CheckpointError("state must be a dict, such as {'scheduler': scheduler}")
            if isinstance(model, Mapping) and not model:
                raise CheckpointError("the dict of models is empty")
            named.models.update({} if model is None else _named(group, model, "model"))
            optimizers = _named(group, optimizer, "optimizer").items()
            named.optimizers.update({n: o for n, o in optimizers if o not in (None, [], ())})
            named.state.update(_named(group, {} if state is None else state, ""))
        return named


def in_group(group: str, name: str) -> str:
    return f"{group}.{name}" if group else name


def _named(group: str, value: Any, usual_name: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return {group or usual_name: value}
    for name in value:
        if not isinstance(name, str) or not name or "/" in name:
            raise CheckpointError(f"the name {name!r} must be text without a slash")
    return {in_group(group, name): each for name, each in value.items()}
