"""The environment variables of each rank."""

import os
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from orchestrator.actors.cluster import VISIBLE_GPUS
from orchestrator.actors.placement import Placement


class Variables(NamedTuple):
    """A rank's environment variables: torchrun's, and those of its accelerator."""

    fixed: dict[str, str]
    defaults: dict[str, str]  # where the node's own environment does not say

    def over(self, environment: Mapping[str, str]) -> dict[str, str]:
        return {n: environment.get(n, value) for n, value in self.defaults.items()} | self.fixed


def variables_of_ranks(
    placement: Placement, run_id: str, attempt: int, attempts: int, port: int | None
) -> list[Variables]:
    bundles = placement.bundles
    nodes = [list(own) for _, own in groupby(range(len(bundles)), lambda rank: bundles[rank].node)]
    found = []
    for node, ranks in enumerate(nodes):
        for local_rank, rank in enumerate(ranks):
            fixed: dict[str, object] = {
                "RANK": rank,
                "ROLE_RANK": rank,
                "LOCAL_RANK": local_rank,
                "GROUP_RANK": node,
                "WORLD_SIZE": len(bundles),
                "ROLE_WORLD_SIZE": len(bundles),
                "LOCAL_WORLD_SIZE": len(ranks),
                "GROUP_WORLD_SIZE": len(nodes),
                "MASTER_ADDR": bundles[0].node.address,
                "OMP_NUM_THREADS": _threads(placement),
                "TORCHELASTIC_RUN_ID": run_id,
                "TORCHELASTIC_RESTART_COUNT": attempt,
                "TORCHELASTIC_MAX_RESTARTS": attempts - 1,
                "TORCHELASTIC_USE_AGENT_STORE": True,  # rank 0 already serves MASTER_PORT
            }
            if port:  # otherwise rank 0 takes a free one
                fixed["MASTER_PORT"] = port
            if "GPU" in placement.resources:
                # Each rank sees its node's GPUs in rank order, so LOCAL_RANK is its own device.
                fixed |= dict.fromkeys(VISIBLE_GPUS, ",".join(bundles[r].gpu for r in ranks))
            as_text = {name: str(value) for name, value in fixed.items()}
            found.append(Variables(as_text, _defaults(placement, rank)))
    return found


def _threads(placement: Placement) -> str:
    """A driver's 1 is no one's choice: Ray sets it for a submitted job that asks for no CPUs."""
    chosen = os.environ.get("OMP_NUM_THREADS", "1")
    return str(placement.threads) if chosen == "1" else chosen


def _defaults(placement: Placement, rank: int) -> dict[str, str]:
    """What torch_xla needs."""
    if "TPU" not in placement.resources:
        return {}
    return {
        "PJRT_DEVICE": "TPU",
        "TPU_WORKER_ID": str(rank),
        "TPU_WORKER_HOSTNAMES": ",".join(node.address for node in placement.nodes),
    }
