"""drain.py SECONDS [NODE_ID]: announce that a node is going away, and wait for its ranks to end.

A pod's preStop hook runs it, so that the job's `should_stop()` turns true while there is time.
"""

import os
import subprocess
import sys
import time

import ray

seconds = int(sys.argv[1])
ray.init(os.environ.get("RAY_ADDRESS", "auto"))
node = sys.argv[2] if len(sys.argv) > 2 else ray.get_runtime_context().get_node_id()
address = ray.get_runtime_context().gcs_address
why = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=the pod is being deleted"]
when = f"--deadline-remaining-seconds={seconds}"
subprocess.run(
    ["ray", "drain-node", f"--address={address}", f"--node-id={node}", *why, when], check=True
)


def has_ranks() -> bool:
    groups = (g for g in ray.util.placement_group_table().values() if g["state"] == "CREATED")
    return any(node in group["bundles_to_node_id"].values() for group in groups)


deadline = time.monotonic() + seconds
while has_ranks() and time.monotonic() < deadline:
    time.sleep(1)
