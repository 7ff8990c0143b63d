"""Which part of a checkpoint is "the model"."""

from collections.abc import Mapping
from typing import TypeVar

from orchestrator.errors import CheckpointError, format_names
from orchestrator.formats.foreign.naming import plain_model
from orchestrator.formats.source import Model, Source

Value = TypeVar("Value")
_USUAL_NAMES = ("model", "state_dict", "model_state_dict", "model_state", "module")


def usual_model(source: Source) -> Model | None:
    """The only model, or the only one that is called `model`, or else as people often do."""
    names = list(source.models)
    for usual in _USUAL_NAMES if len(names) > 1 else ():
        if called := [name for name in names if name.rpartition(".")[2] == usual]:
            return source.models[called[0]] if len(called) == 1 else None
    return source.models[names[0]] if len(names) == 1 else None


def select(source: Source, prefix: str | None, option: str = "--select") -> Model:
    usual = usual_model(source)
    if prefix is None:
        if usual:
            return usual
        if not source.models:
            raise CheckpointError(f"{source.place} holds no model; choose tensors with {option}")
        choices = format_names(source.models)
        raise CheckpointError(
            f"{source.place} holds several models; choose with {option}: {choices}"
        )
    prefix = prefix.strip().removesuffix(".")
    if prefix in source.models:
        return source.models[prefix]
    # A part of a model is not what the config and tokenizer describe, so they stay behind.
    for whole in (Model(source.tensors), usual):
        if whole and (part := _under(whole.tensors, f"{prefix}.")):
            buffers = _under(dict.fromkeys(whole.buffers), f"{prefix}.")
            is_plain = source.format == "orchestrator"  # so a `module` in it is a real submodule
            return Model(part, frozenset(buffers)) if is_plain else plain_model(part, buffers)
    starts = {name.partition(".")[0] for name in source.tensors}
    raise CheckpointError(
        f"no tensor's name starts with {prefix + '.'!r}; try {format_names(starts)}"
    )


def _under(named: Mapping[str, Value], prefix: str) -> dict[str, Value]:
    return {name.removeprefix(prefix): v for name, v in named.items() if name.startswith(prefix)}
