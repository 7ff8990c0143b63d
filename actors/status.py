"""Asks a cluster's coordinators how their runs are doing."""

from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from orchestrator.actors.coordinator import COORDINATOR

_TIMEOUT_SECONDS = 5


def live_runs() -> tuple[list[dict[str, Any]], list[str]]:
    """A report for each open Checkpointer, and the names of coordinators that did not answer."""
    asked: dict[str, Any] = {}
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if actor["name"].endswith(f"/{COORDINATOR}"):
            with suppress(ValueError, AttributeError):  # gone just now, or someone else's
                asked[actor["name"]] = ray.get_actor(**actor).status.remote()
    if asked:
        ray.wait(list(asked.values()), num_returns=len(asked), timeout=_TIMEOUT_SECONDS)
    runs, silent = [], []
    for name, answer in sorted(asked.items()):
        try:
            runs += ray.get(answer, timeout=0)
        except GetTimeoutError:
            silent.append(name)
        except RayError:
            continue
    return runs, silent
