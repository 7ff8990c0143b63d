"""Real node agents in this process, for ranks that are threads."""

import os
import threading
import weakref
from concurrent.futures import Future
from dataclasses import dataclass

from helpers import on_threads

from orchestrator.formats.ours.catalog import writer_of
from orchestrator.tiers.agent import Agent, AgentHandle, Agents, AgentService
from orchestrator.tiers.emergency import commit_newest
from orchestrator.tiers.inventory import Inventory

HOME = "home"
_jobs = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class LocalAgent(AgentHandle):
    job: str
    is_here = False

    def endpoint(self):
        return _jobs[self.job].endpoints[self.node]

    def submit(self, request, /, *arguments):
        try:
            _jobs[self.job].before_request(self.node, request.__name__)
        except AssertionError as error:
            refused = Future()
            refused.set_exception(error)
            return refused
        return super().submit(request, *arguments)


class JobWithAgents:
    """What a driver keeps from one attempt to the next."""

    def __init__(self):
        self.agents, self.endpoints = {}, {}
        self.free, self.free_for_copies = [1 << 40], None
        self.before_request = lambda node, name: None
        self._attempts, self._id = 0, os.urandom(8).hex()
        _jobs[self._id] = self
        weakref.finalize(self, close_all, self.agents).atexit = False

    def attempt(self, nodes, function):
        """`nodes` has a letter for each rank. Raises what any rank has raised."""
        self._attempts += 1
        running, lock = self.handles() if self.endpoints else None, threading.Lock()

        def request():
            with lock:
                for node in {*nodes, HOME} - self.agents.keys():
                    self.start(node)
            started = Future()
            started.set_result(self.handles())
            return started

        def service():
            return AgentService(self._attempts, HOME, running, request, lambda: self.free[0])

        results = on_threads(len(nodes), function, tuple(nodes), service)
        for error in (result for result in results if isinstance(result, Exception)):
            raise error
        return results

    def start(self, node):
        free, for_copies = self.free, self.free_for_copies
        self.agents[node] = Agent(lambda: for_copies(node) if for_copies else free[0])
        self.endpoints[node] = self.agents[node].rpc.listen("127.0.0.1")

    def lose(self, nodes):
        for node in nodes:
            self.agents.pop(node).rpc.close().result()

    def emergency_save(self):
        inventory = Inventory(self.handles())
        return [commit_newest(inventory, run) for run in sorted(inventory.runs)]

    def handles(self):
        return Agents({node: LocalAgent(node, self._id) for node in self.agents})


def close_all(agents):
    for agent in agents.values():
        agent.rpc.close()


def flip_byte_in(memory, rank, at):
    """In that rank's newest files, or with None in the others. `at` is a share of their size."""
    held = memory.holdings()
    snapshot = max(key for key in held if rank in map(writer_of, held[key]))
    for name, file in memory.files(snapshot).items():
        if writer_of(name) == rank:
            position = file.offset + int(at * (file.size - 1))
            if file.is_copy:
                file.memory[position] ^= 1
                continue
            with open(f"/proc/self/fd/{file.memory.descriptor}", "r+b") as opened:
                (byte,) = os.pread(opened.fileno(), 1, position)
                os.pwrite(opened.fileno(), bytes([byte ^ 1]), position)
