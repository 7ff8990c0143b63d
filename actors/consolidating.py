"""Spreads the files of a consolidation over a Ray cluster."""

import math

import ray
from ray.exceptions import RayError, RayTaskError

from orchestrator.actors import cluster
from orchestrator.errors import CheckpointError, describe, format_names
from orchestrator.export.consolidation import Advance, Consolidation, ConsolidationRequest
from orchestrator.export.staging import Staging
from orchestrator.util.waiting import wait_with_notices


@ray.remote(num_cpus=1, max_retries=0, scheduling_strategy="SPREAD")
def _write_file(
    request: ConsolidationRequest, staging: Staging, index: int, files: int, workers: int
) -> None:
    if not staging.folder.is_folder():
        raise CheckpointError(
            f"a node cannot see {staging.destination}; use storage that all share"
        )
    Consolidation(request).write_share(staging, index, files, workers, lambda count: None)


def write_on_cluster(
    address: str, work: Consolidation, staging: Staging, workers: int, advance: Advance
) -> None:
    cluster.connect(address)
    if not ray.cluster_resources().get("CPU"):
        raise CheckpointError(f"the Ray cluster at {address} has no CPUs to run tasks on")
    files = work.export.weights
    pending = {
        _write_file.options(name=f"consolidate/{file.name}").remote(
            work.request, staging, index, len(files), workers
        ): file
        for index, file in enumerate(files)
    }

    def waiting() -> str:
        return f"the cluster's tasks for {format_names(file.name for file in pending.values())}"

    try:
        while pending:
            wait_with_notices(lambda s: ray.wait(list(pending), timeout=s)[0], waiting, math.inf)
            (done,), _ = ray.wait(list(pending))
            ray.get(done)
            advance(pending.pop(done).size)
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        raise CheckpointError(describe(cause)) from None
    finally:
        for task in pending:
            ray.cancel(task, force=True)
        if pending:  # or a late writer would bring the staging folder back
            ray.wait(list(pending), num_returns=len(pending), timeout=30)
