"""Checks of what a training loop passes to a `Checkpointer`."""

import inspect
from contextlib import suppress
from typing import Any

from orchestrator.errors import CheckpointError
from orchestrator.formats.ours.manifest import Metric
from orchestrator.util.units import parse_count, parse_duration


def check_timeout(timeout: Any) -> float:
    if not (seconds := parse_duration("timeout", timeout)):
        raise CheckpointError(f"timeout must be above 0 seconds, not {timeout!r}")
    return seconds


def check_on_commit(function: Any) -> None:
    if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
        raise CheckpointError(f"on_commit must be a plain function of one commit, not {function!r}")


def check_step(step: Any) -> int:
    return parse_count("step", step, least=0)


def check_skip(skip: Any) -> frozenset[str]:
    with suppress(TypeError):
        names = frozenset([skip] if isinstance(skip, str) else skip or ())
        if all(isinstance(name, str) for name in names):
            return names
    raise CheckpointError(f"skip must be a list of names, such as ['loader'], not {skip!r}")


def check_overlap(overlap: bool, has_budget: bool) -> bool:
    if overlap and has_budget:
        raise CheckpointError("overlap=True needs a whole snapshot; leave out memory_budget")
    return bool(overlap)


def check_metrics(metrics: Any) -> dict[str, Metric]:
    if metrics is None or (isinstance(metrics, list | tuple) and not metrics):
        return {}
    if not hasattr(metrics, "items"):
        raise CheckpointError(
            f"metrics must be a dict, not a {type(metrics).__name__}; write "
            "save(step, {'loss': loss})"
        )
    return {str(name): _check_metric(name, value) for name, value in metrics.items()}


def _check_metric(name: str, value: Any) -> Metric:
    with suppress(AttributeError, RuntimeError, ValueError):
        value = value.item()  # a tensor or a NumPy number
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise CheckpointError(
        f"metrics[{name!r}] must be one number or text, not {type(value).__name__}"
    )
