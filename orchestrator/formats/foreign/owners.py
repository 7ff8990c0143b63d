"""Which of several models or optimizers goes with which, as far as their names say."""

import re

from orchestrator.formats.source import Model, Source

_GENERIC = {
    "optimizer",
    "optim",
    "opt",
    "scheduler",
    "sched",
    "lr",
    "model",
    "net",
    "state",
    "dict",
}


def words_in(name: str) -> set[str]:
    """Those that tell it from others: `G` for both `netG` and `optimizer_G_state_dict`."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+", name)} - _GENERIC


def twins_of(source: Source, model: Model) -> dict[str, Model]:
    """The source's models that have its names and shapes, as an EMA or a teacher has."""
    shapes = {name: tensor.shape for name, tensor in model.tensors.items()}
    return {
        name: other
        for name, other in source.models.items()
        if shapes == {name: tensor.shape for name, tensor in other.tensors.items()}
    }


def owners_of(optimizer: str, twins: dict[str, Model]) -> list[Model]:
    """Those of `twins` that it is named after. All of them, if it is named after none."""
    own = words_in(optimizer)
    alike = [model for name, model in twins.items() if words_in(name) == own]
    within = [model for name, model in twins.items() if set() < words_in(name) <= own]
    return alike or within or list(twins.values())
