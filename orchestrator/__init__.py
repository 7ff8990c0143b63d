"""Distributed PyTorch checkpoints on Ray. The names in `__all__` are the whole public surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.actors.launching import launch
    from orchestrator.checkpointer import Checkpointer
    from orchestrator.engines import count_parameters
    from orchestrator.errors import CheckpointError, CheckpointWarning
    from orchestrator.listing import annotate, list_checkpoints
    from orchestrator.reading.weights import follow, read
    from orchestrator.sampler import ElasticSampler
    from orchestrator.state.extras import MainRankState
    from orchestrator.tensors.live import declare
    from orchestrator.workers.attaching import attach

__all__ = [
    "CheckpointError",
    "CheckpointWarning",
    "Checkpointer",
    "ElasticSampler",
    "MainRankState",
    "annotate",
    "attach",
    "count_parameters",
    "declare",
    "follow",
    "launch",
    "list_checkpoints",
    "read",
]

# Imported on first use: torch and Ray take seconds, and most commands need neither.
_HOMES = {
    "CheckpointError": "errors",
    "CheckpointWarning": "errors",
    "Checkpointer": "checkpointer",
    "ElasticSampler": "sampler",
    "MainRankState": "state.extras",
    "annotate": "listing",
    "attach": "workers.attaching",
    "count_parameters": "engines",
    "declare": "tensors.live",
    "follow": "reading.weights",
    "launch": "actors.launching",
    "list_checkpoints": "listing",
    "read": "reading.weights",
}


def __getattr__(name: str) -> Any:
    if name in ("hf", "lightning", "verl"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
