"""Joins the Ray cluster that this process is in, or starts an embedded one."""

import logging
import os
import sys
from dataclasses import dataclass

import ray

from orchestrator.actors.rank import Surroundings
from orchestrator.errors import CheckpointError


@dataclass
class _Embedded:
    node: str | None = None


_embedded = _Embedded()


def connect(address: str | None = None) -> None:
    if ray.is_initialized():
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        os.environ.setdefault("RAY_worker_niceness", "0")  # or any busy process starves the ranks
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise CheckpointError(f"cannot join the Ray cluster at {address}: {error}") from None
    if address == "local":
        _embedded.node = ray.get_runtime_context().get_node_id()


def is_embedded() -> bool:
    return _embedded.node == ray.get_runtime_context().get_node_id()


def surroundings() -> Surroundings:
    """On a cluster, the job's runtime environment decides. Embedded ranks act as child processes,
    so they see what the driver has changed since Ray started."""
    if not is_embedded():
        return Surroundings({}, None, [])
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("RAY_") and name != "CUDA_VISIBLE_DEVICES"
    }
    return Surroundings(environment, os.getcwd(), [os.path.abspath(entry) for entry in sys.path])
