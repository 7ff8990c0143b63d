"""The environment variables of each rank: torchrun's, and those of its accelerator."""

import os
from itertools import groupby

from orchestrator.actors.placement import Placement


def for_ranks(placement: Placement, gpus: list[list[str]]) -> list[dict[str, str]]:
    """`gpus` are the ids that Ray gave each rank."""
    bundles = placement.bundles
    nodes = [
        list(own) for _, own in groupby(range(len(bundles)), lambda rank: bundles[rank].node_id)
    ]
    environments = []
    for node, ranks in enumerate(nodes):
        for local_rank, rank in enumerate(ranks):
            variables: dict[str, object] = {
                "RANK": rank,
                "ROLE_RANK": rank,
                "LOCAL_RANK": local_rank,
                "GROUP_RANK": node,
                "WORLD_SIZE": len(bundles),
                "ROLE_WORLD_SIZE": len(bundles),
                "LOCAL_WORLD_SIZE": len(ranks),
                "GROUP_WORLD_SIZE": len(nodes),
                "MASTER_ADDR": bundles[0].address,
                "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", 1),
                "TORCHELASTIC_RUN_ID": placement.group.id.hex(),
                "TORCHELASTIC_USE_AGENT_STORE": True,  # rank 0 already serves MASTER_PORT
            }
            if "GPU" in placement.resources:
                # Each rank sees its node's GPUs in rank order, so LOCAL_RANK is its own device.
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(g for r in ranks for g in gpus[r])
            environments.append({name: str(value) for name, value in variables.items()})
    return environments


def defaults_for(placement: Placement, rank: int) -> dict[str, str]:
    """What torch_xla needs, where the node's own environment does not say."""
    if "TPU" not in placement.resources:
        return {}
    return {
        "PJRT_DEVICE": "TPU",
        "TPU_WORKER_ID": str(rank),
        "TPU_WORKER_HOSTNAMES": ",".join(bundle.address for bundle in placement.bundles),
    }
