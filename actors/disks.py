"""Finds the nodes whose own disks may hold a run, and reads those disks through agents."""

import json
import logging
from collections.abc import Mapping

import ray
from ray.experimental.internal_kv import _internal_kv_list, _internal_kv_put

from orchestrator.actors.agents import RayAgent, agent_name
from orchestrator.actors.nodes import Node, live_nodes, raylets
from orchestrator.control.liveness import node_timeout
from orchestrator.errors import CheckpointError, format_list, printable
from orchestrator.storage import Location
from orchestrator.tiers.agent import Agents
from orchestrator.tiers.remote import mount_agents, on_disk

_DISK_SECONDS = 600
_START_SECONDS = 120  # for a node without ranks to start its agent
_NAMESPACE = "orchestrator"

log = logging.getLogger("orchestrator")

_left_out: set[Node] = set()  # nodes without ranks that have failed, and are not waited for again


def mount_nodes(folders: Mapping[str, str], elsewhere: str | None) -> list[Location]:
    """Nodes without ranks count too if they have the folder, since a job may have run there.

    The ranks start these agents themselves, because they may have no driver of ours.
    """
    prefix, here = f"disks-{ray.get_runtime_context().get_job_id()}", Node.here()
    nodes = raylets().keys()
    own = {node for node in nodes if node.name in folders or node == here}
    agents = {node: RayAgent(node.name, node, agent_name(prefix, node), True) for node in nodes}
    if elsewhere:
        own |= _others_with(elsewhere, own, agents)
    return mount_agents(map(agents.__getitem__, sorted(own)), _DISK_SECONDS, folders, elsewhere)


def _others_with(folder: str, own: set[Node], agents: Mapping[Node, RayAgent]) -> set[Node]:
    """Do without a node that does not answer, unless only its disk may have the newest commit.

    Each node of a job has that job's manifests, so one of them is enough to tell what exists.
    """
    jobs = [{node for node in agents if node.address in job} for job in _earlier_jobs(folder)]
    unseen = [job for job in jobs if job and not job & own]
    others = agents.keys() - own - _left_out.difference(*unseen)
    asked = {node.name: agents[node] for node in others & live_nodes(others, node_timeout())}
    answers = Agents(asked, _START_SECONDS, False).ask_all(on_disk, folder, "is_folder")
    silent = {node for node in others if node.name not in answers}
    for job in (job for job in unseen if job <= silent):
        raise CheckpointError(
            f"an earlier job ran on {format_list(sorted(node.name for node in job))}, where the "
            f"newest checkpoints of {printable(folder)} may be, and no answer comes from there. "
            "Bring that node back or, to go on without its checkpoints, take it out of the cluster."
        )
    if silent:
        _left_out.update(silent)
        names = format_list([node.name for node in silent])
        log.warning("could not look for %s on %s", printable(folder), names)
    key = _key(folder) + json.dumps(sorted({node.address for node in own}))
    _internal_kv_put(key, "", namespace=_NAMESPACE)
    return {node for node in others if answers.get(node.name)}


def _earlier_jobs(folder: str) -> list[list[str]]:
    """List the addresses of each job that has opened the folder. Ray's head remembers them."""
    keys = _internal_kv_list(prefix := _key(folder), namespace=_NAMESPACE)
    return [json.loads(key[len(prefix) :]) for key in keys]


def _key(folder: str) -> str:
    return f"disks of {json.dumps(folder)}: "
