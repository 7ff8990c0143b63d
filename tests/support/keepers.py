"""Real keepers in this process, for ranks that are threads."""

import os
import threading
from concurrent.futures import Future

from helpers import on_threads

from orchestrator.control.keepers import Keepers, KeeperService
from orchestrator.memory.finding import Survey
from orchestrator.memory.last_word import commit_newest
from orchestrator.storage.keeper import Keeper

HOME = "home"


class LocalKeeper:
    def __init__(self, job):
        self._job, self._lock = job, threading.Lock()
        self.restart()

    def restart(self):
        self.keeper = Keeper(lambda: self._job.free)

    def submit(self, question, /, *arguments):
        future = Future()
        try:
            self._job.before_question(self, question)
            with self._lock:
                future.set_result(question(self.keeper, *arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class KeptJob:
    """What a driver keeps from one attempt to the next."""

    def __init__(self):
        self.links = {}
        self.free = 1 << 40
        self.before_question = lambda link, question: None
        self._attempts = 0
        self._is_in_use = False

    def attempt(self, nodes, function):
        """`nodes` has a letter for each rank. Raises what any rank has raised."""
        self._attempts += 1
        running, lock = Keepers(dict(self.links)) if self._is_in_use else None, threading.Lock()

        def request():
            with lock:
                self._is_in_use = True
                for node in {*nodes, HOME} - self.links.keys():
                    self.links[node] = LocalKeeper(self)
            started = Future()
            started.set_result(Keepers(dict(self.links)))
            return started

        def service():
            return KeeperService(self._attempts, HOME, running, request, lambda: self.free)

        results = on_threads(len(nodes), function, tuple(nodes), service)
        for error in (result for result in results if isinstance(result, Exception)):
            raise error
        return results

    def lose(self, nodes):
        for node in nodes:
            del self.links[node]

    def last_word(self):
        survey = Survey(Keepers(self.links))
        return [commit_newest(survey, run) for run in sorted(survey.runs)]


def flip_byte_in(keeper, rank, at):
    """In each file of that rank's newest part. `at` is a share of the file's size."""
    part = keeper.parts[max(key for key in keeper.parts if key.rank == rank)]
    with open(f"/proc/self/fd/{part.memory.descriptor}", "r+b") as memory:
        for offset, size, _ in part.files.values():
            position = offset + int(at * (size - 1))
            (byte,) = os.pread(memory.fileno(), 1, position)
            os.pwrite(memory.fileno(), bytes([byte ^ 1]), position)
