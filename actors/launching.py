"""`launch`: runs a function on rank actors."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from orchestrator.actors import cluster
from orchestrator.actors.group import RankGroup
from orchestrator.actors.packing import pack
from orchestrator.actors.placement import NoRoom, ResourceRequest, choose_accelerator
from orchestrator.errors import CheckpointError, describe

Result = TypeVar("Result")


def launch(
    function: Callable[..., Result],
    /,
    *arguments: Any,
    ranks: int | None = None,
    accelerator: str = "auto",
    topology: str | None = None,
    max_restarts: int = 0,
    placement_timeout: float | None = None,
    **keywords: Any,
) -> list[Result]:
    """Call `function(*arguments, **keywords)` on each rank, and return the results in rank order.

    Joins the cluster that this process is in, or starts an embedded Ray. Each rank gets torchrun's
    variables and a ready process group. An exception on a rank ends all of them and is raised here.

    Args:
        ranks: How many, each with one CPU and, on GPUs, one GPU. By default 1, or on TPUs one for
            each host of the slice.
        accelerator: "cpu", "gpu", "tpu", or "auto" for what the cluster has, GPUs first.
        topology: The TPU slice to reserve, such as "v6e:4x4". The version may be left out if such
            a slice is already up.
        max_restarts: How often to place all ranks anew and call `function` again after a failure.
        placement_timeout: Seconds to wait for a busy or growing cluster to have room. By
            default 600, or 30 if the cluster is too small and has no autoscaler that could help.
    """
    counts = (("ranks", 1 if ranks is None else ranks, 1), ("max_restarts", max_restarts, 0))
    for name, value, least in counts:
        if type(value) is not int or value < least:
            raise CheckpointError(f"{name} must be a whole number from {least} up, not {value!r}")
    packed = pack(function, *arguments, **keywords)
    cluster.connect()
    request = ResourceRequest(
        ranks, choose_accelerator(accelerator, topology), topology, placement_timeout
    )
    job = getattr(function, "__name__", "job")
    restarts = 0
    while True:
        group = None
        try:
            with RankGroup(job, request, restarts, max_restarts) as group:
                return group.run(packed)
        except Exception as error:
            is_final = isinstance(error, NoRoom) or (group and group.was_asked_to_stop)
            if restarts == max_restarts or is_final:
                raise
            restarts += 1
            news = f"orchestrator: restart {restarts} of {max_restarts} after {describe(error)}"
            print(news, file=sys.stderr, flush=True)
