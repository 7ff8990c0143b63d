"""`launch`: runs a function on rank actors."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from orchestrator.actors import cluster
from orchestrator.actors.cluster import say
from orchestrator.actors.driver import Driver
from orchestrator.actors.placement import ResourceRequest, choose_accelerator
from orchestrator.actors.program import Program, pack
from orchestrator.errors import CheckpointError
from orchestrator.util.units import parse_count, parse_timeout

Result = TypeVar("Result")


def launch(
    function: Callable[..., Result],
    /,
    *arguments: Any,
    ranks: int | tuple[int, int] | None = None,
    accelerator: str = "auto",
    topology: str | None = None,
    max_restarts: int = 0,
    placement_timeout: float | str | timedelta | None = None,
    standby: bool = False,
    **keywords: Any,
) -> list[Result]:
    """Call `function(*arguments, **keywords)` on each rank, and return the results in rank order.

    Joins the cluster that this process is in, or starts an embedded Ray. Each rank gets torchrun's
    variables and a ready process group. An exception on a rank ends all of them and is raised here.

    Args:
        ranks: How many, each with one CPU and, on GPUs, one GPU. By default 1, or on TPUs one for
            each host of the slice. With `(least, most)`, as many as the cluster can hold: the job
            shrinks at a restart, and grows at a save or a snapshot.
        accelerator: "cpu", "gpu", "tpu", or "auto" for what the cluster has, GPUs first.
        topology: The TPU slice to reserve, such as "v6e:4x4". The version may be left out if such
            a slice is already up.
        max_restarts: How often to start all ranks anew and call `function` again after a failure.
            Above 0, a drained node or a rank's SIGTERM also starts them anew, and is not counted.
        placement_timeout: How long to wait for a busy or growing cluster to have capacity, in
            seconds or as a time such as "10min". By default 600 s, or 30 s if the cluster is too
            small and has no autoscaler that could help.
        standby: Keep a spare process beside each rank, with its imports done, for a restart.
    """
    least, most = _check_ranks(ranks)
    max_restarts = parse_count("max_restarts", max_restarts, least=0)
    timeout = (
        None if placement_timeout is None else parse_timeout("placement_timeout", placement_timeout)
    )
    if not max_restarts and (standby or least != most):
        unused = "no standby takes over" if standby else "the job cannot continue with fewer ranks"
        say(f"without max_restarts (--max-restarts), {unused} after a failure")
    packed = pack(function, *arguments, **keywords)
    cluster.connect()
    accelerator = choose_accelerator(accelerator, topology)
    request = ResourceRequest(most, accelerator, topology, timeout, least)
    name, forms_group = getattr(function, "__name__", "job"), not isinstance(function, Program)
    with Driver(name, request, max_restarts, bool(standby), forms_group) as job:
        return job.run(packed)


def _check_ranks(ranks: Any) -> tuple[int | None, int | None]:
    if ranks is None:
        return None, None
    is_pair = isinstance(ranks, tuple | list) and len(ranks) == 2
    least, most = (parse_count("ranks", count) for count in (ranks if is_pair else [ranks] * 2))
    if least > most:
        raise CheckpointError(f"ranks is (least, most); write ({most}, {least})")
    return least, most
