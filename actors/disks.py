"""Finds the nodes whose own disks may hold a run, and reads those disks through agents."""

import json
import logging
import os
from collections.abc import Collection, Mapping

import ray
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put

from orchestrator.actors.agents import RayAgent, agent_name
from orchestrator.actors.nodes import Node, live_nodes, raylets
from orchestrator.control.liveness import node_timeout
from orchestrator.errors import format_list, printable
from orchestrator.storage import Location
from orchestrator.storage.local import LocalPath
from orchestrator.storage.pooled import Writers
from orchestrator.tiers.agent import Agents
from orchestrator.tiers.remote import RemotePath, call_on_disk, mount_agents

_DISK_SECONDS = 600
_START_SECONDS = 120  # for a node without ranks to start its agent
_SNAPSHOT_PROBES = 2  # since a snapshot has a copy, and a lost node is the usual cause of a restart
_NAMESPACE = "orchestrator-writers"
_SNAPSHOTS = "orchestrator-snapshots"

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
    others, probes = nodes - own - _left_out, node_timeout()
    if known := elsewhere and _internal_kv_get(os.fsencode(elsewhere), namespace=_SNAPSHOTS):
        others, probes = {n for n in others if n.address in json.loads(known)}, _SNAPSHOT_PROBES
    if elsewhere and others:
        asked = {n.name: agents[n] for n in others & live_nodes(others, probes=probes)}
        patient = Agents(asked, _START_SECONDS, restarts_silent=False)
        answers = patient.ask_all(call_on_disk, elsewhere, LocalPath.is_folder)
        own |= {node for node in others if answers.get(node.name)}
        if silent := {node for node in others if node.name not in answers}:
            _left_out.update(silent)
            names = format_list([node.name for node in silent])
            log.warning("could not look for %s on %s", printable(elsewhere), names)
    return mount_agents(map(agents.__getitem__, sorted(own)), _DISK_SECONDS, folders, elsewhere)


class WritersOnHead(Writers):
    """Has Ray's head remember them, since it outlasts both the job and the nodes."""

    def __init__(self) -> None:
        self._recorded: set[tuple[str, int]] = set()

    def record(self, run: Location, generation: int, nodes: Collection[str]) -> None:
        if (run.path, generation) not in self._recorded:
            # By address, since a node gets a new id each time that Ray starts on it.
            addresses = sorted({node.address for node in raylets() if node.name in nodes})
            value = json.dumps([generation, addresses])
            _internal_kv_put(os.fsencode(run.path), value, namespace=_NAMESPACE)
            self._recorded.add((run.path, generation))

    def record_snapshots(self, folder: str, disks: Collection[Location]) -> None:
        """Without this, each restart would start an agent on every node of the cluster."""
        names = {disk.agent.node for disk in disks if isinstance(disk, RemotePath)}
        addresses = sorted({node.address for node in raylets() if node.name in names})
        _internal_kv_put(os.fsencode(folder), json.dumps(addresses), namespace=_SNAPSHOTS)

    def missing(self, run: Location, generation: int) -> list[str]:
        value = _internal_kv_get(os.fsencode(run.path), namespace=_NAMESPACE)
        newest, addresses = json.loads(value) if value else (0, [])
        answering = {node.address for node in raylets().keys() - _left_out}
        return addresses if newest > generation and answering.isdisjoint(addresses) else []
