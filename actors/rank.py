"""The actor that wraps one training rank."""

import os
import sys
import time
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import psutil
import ray
from ray import cloudpickle

from orchestrator.actors.agents import free_memory
from orchestrator.actors.cluster import DriverContext
from orchestrator.actors.dashboard import hidden_task
from orchestrator.actors.disks import WritersOnHead, mount_nodes
from orchestrator.actors.imports import ImportLog
from orchestrator.actors.nodes import Node, format_lost_head, head_server
from orchestrator.actors.outcomes import RankFailed, RemoteError, Returned
from orchestrator.actors.partitions import Partition
from orchestrator.actors.variables import Variables
from orchestrator.context import RankContext
from orchestrator.control.link import Link
from orchestrator.control.liveness import HostPort, node_timeout, wait_for_loss
from orchestrator.control.rpc import Endpoint
from orchestrator.control.world import NO_WORKERS, Groups
from orchestrator.run.policy import Restarting
from orchestrator.tiers.agent import Agents, AgentService
from orchestrator.util.shared_memory import Reference
from orchestrator.util.threads import abort, spawn

_EXIT_SECONDS = 10
_GRACE_SECONDS = 2.0  # without a coordinator. A driver that lives ends the rank sooner.


class Process(NamedTuple):
    id: int
    started_at: float  # ids are used again

    def end(self) -> None:
        with suppress(psutil.Error):
            if (process := psutil.Process(self.id)).create_time() == self.started_at:
                process.kill()
                process.wait(_EXIT_SECONDS)


class Prepared(NamedTuple):
    process: Process
    ports: tuple[int, int] | None  # from rank 0: of the group's store, and of the next attempt's
    imports: Reference | None  # the log that a standby follows


class Contacts(NamedTuple):
    """Whom the ranks of an attempt talk to."""

    endpoint: Endpoint  # of the coordinator
    coordinator: Any  # its actor, which hands out the agents once the driver has started them
    attempt: int
    nodes: tuple[str, ...]  # of each rank
    home: str  # the driver's node
    agents: Agents | None  # those of earlier attempts
    raylets: Mapping[Node, HostPort]  # of the ranks' nodes
    workers: Groups = NO_WORKERS  # as in `World`

    def context_of(self, rank: int) -> RankContext:
        agents = AgentService(self.attempt, self.home, self.agents, self._request, free_memory)
        link = Link.to(self.endpoint, rank)
        return RankContext(
            rank,
            self.nodes,
            link,
            mount_nodes,
            writers=WritersOnHead(),
            workers=self.workers,
            agents=agents,
            is_supervised=not self.workers,
        )

    def watch_nodes(self) -> None:
        """Wait until this node cannot reach the head or another node of the job, and act on it."""
        here, head = Node.here(), head_server()
        others = {node: raylet for node, raylet in self.raylets.items() if node != here}
        failed = wait_for_loss([head, *others.values()], node_timeout())
        if head in failed:  # this node's agent will soon commit what the ranks have left
            abort(format_lost_head())
        lost = {node: raylet for node, raylet in others.items() if raylet in failed}
        partition = Partition(here, lost, self.raylets.keys() - lost.keys())
        self.coordinator.note_partition.remote(self.attempt, partition)

    def _request(self) -> Any:
        return self.coordinator.agents.remote(self.attempt).future()


class Rank:
    """Trains on the main thread, as scripts that handle signals expect.

    Meanwhile, the Checkpointer's own threads keep in touch with the coordinator.
    """

    def __init__(self, name: str, driver: DriverContext, logs_imports: bool) -> None:
        self._name = name
        driver.apply()
        self._imports = ImportLog() if logs_imports else None

    def __repr__(self) -> str:
        return self._name

    @hidden_task
    def prepare(self, variables: Variables, predecessors: Iterable[Process]) -> Prepared:
        """`predecessors` were ranks on this node, and may still hold its accelerators."""
        self._set(variables.over(os.environ))
        from orchestrator.actors import process_group  # torch reads the variables on import

        for process in predecessors:
            process.end()
        self._rank = int(os.environ["RANK"])
        ports = None
        if self._rank == 0:
            self._store = process_group.host_store(int(variables.fixed.get("MASTER_PORT", 0)))
            self._reserved = process_group.reserve_port()
            ports = self._store.port, self._reserved.getsockname()[1]
        return Prepared(
            Process(os.getpid(), psutil.Process().create_time()),
            ports,
            self._imports.reference if self._imports else None,
        )

    @hidden_task
    def join(
        self, port: int, resources: Collection[str], forms_group: bool, contacts: Contacts
    ) -> None:
        from orchestrator.actors import process_group

        self._set({"MASTER_PORT": str(port)})
        self._context = contacts.context_of(self._rank)
        spawn(partial(_end_with, self._context.link), is_endless=True)
        if os.environ["LOCAL_RANK"] == "0":
            spawn(contacts.watch_nodes, is_endless=True)
        process_group.select_interface(Node.here().address)
        backend = process_group.select_device(resources)
        if forms_group:
            process_group.form(backend)
        self._add_next_step = partial(process_group.add_next_step, is_formed=forms_group)

    def run(self, call: bytes) -> Returned:
        context, value = self._context, None
        try:
            with context.activate():
                try:
                    function, arguments, keywords = cloudpickle.loads(call)
                    value = function(*arguments, **keywords)
                except SystemExit as exit:
                    # This is how Ray ends a worker on a SIGTERM that nothing has handled.
                    context.has_stopped |= "SIGTERM" in getattr(exit, "ray_terminate_msg", "")
                    if exit.code:
                        raise
        except Restarting as restarting:
            return Returned(None, True, is_cut_short=True, is_resized=restarting.is_resize)
        except BaseException as error:
            self._add_next_step(error)
            raise RankFailed(RemoteError.of(error, context.has_stopped)) from None
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
        return Returned(value, context.has_stopped)

    def _set(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        if self._imports:
            self._imports.given |= variables


def _end_with(link: Link) -> None:
    """End a rank that has lost its job. Ray would let it hold its accelerator for minutes."""
    endings: list[Future[Any]] = [link.cut_off, link.client.ended]
    wait(endings, return_when=FIRST_COMPLETED)
    time.sleep(_GRACE_SECONDS)
    abort(link.cut_off.result() if link.cut_off.done() else f"{link.who} is gone")


RankActor: Any = ray.remote(Rank)
