"""`launch`: runs a function on rank actors."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from orchestrator.actors import cluster
from orchestrator.actors.group import RankGroup
from orchestrator.actors.placement import NoRoom, choose_accelerator
from orchestrator.errors import CheckpointError, describe

Result = TypeVar("Result")


def launch(
    function: Callable[..., Result],
    /,
    *arguments: Any,
    ranks: int = 1,
    accelerator: str = "auto",
    max_restarts: int = 0,
    placement_timeout: float = 600,
    **keywords: Any,
) -> list[Result]:
    """Call `function(*arguments, **keywords)` on each rank, and return the results in rank order.

    Joins the cluster that this process is in, or starts an embedded Ray. Each rank gets torchrun's
    variables and a ready process group. An exception on a rank ends all of them and is raised here.

    Args:
        ranks: How many. Each takes one CPU and, on GPUs, one GPU.
        accelerator: "cpu", "gpu", or "auto" for GPUs if the cluster has any.
        max_restarts: How often to place all ranks anew and call `function` again after a failure.
        placement_timeout: Seconds to wait for a busy or growing cluster to have room.
    """
    for name, value, least in (("ranks", ranks, 1), ("max_restarts", max_restarts, 0)):
        if type(value) is not int or value < least:
            raise CheckpointError(f"{name} must be a whole number from {least} up, not {value!r}")
    cluster.connect()
    accelerator = choose_accelerator(accelerator)
    run = getattr(function, "__name__", "job")
    restarts = 0
    while True:
        variables = {
            "TORCHELASTIC_RESTART_COUNT": str(restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        }
        try:
            with RankGroup(run, ranks, accelerator, placement_timeout, variables) as group:
                return group.run(function, *arguments, **keywords)
        except Exception as error:
            if restarts == max_restarts or isinstance(error, NoRoom):
                raise
            restarts += 1
            news = f"orchestrator: restart {restarts} of {max_restarts} after {describe(error)}"
            print(news, file=sys.stderr, flush=True)
