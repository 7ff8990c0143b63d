"""Jobs whose ranks are threads, on nodes that each have a `snapshot_path` of their own."""

import errno
import shutil
from contextlib import suppress
from unittest.mock import patch

from helpers import Box, fill, filled, on_a_store, value_of

from orchestrator import Checkpointer
from orchestrator.storage.local import LocalPath


def writes_under(folder, effect, name=""):
    """Call `effect()` before each write of a snapshot's or checkpoint's file below `folder`."""
    write = LocalPath.write

    def patched(file, chunks):
        if (
            file.path.startswith(f"{folder}/")
            and "/step-" in file.path
            and name in file.path.rpartition("/step-")[2]
        ):
            effect()
        write(file, chunks)

    return patch.object(LocalPath, "write", patched)


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


class Crash(Exception):
    pass


class Nodes:
    """A job's nodes are a text with a letter for each rank. They are linked as under torchrun."""

    def __init__(self, home):
        self.home, self.run = home, home / "run"

    def disk(self, node):
        return self.home / f"disk-{node}"

    def steps_on(self, node):
        return sorted(int(each.name[5:13]) for each in self.disk(node).glob("*/step-*"))

    def lose(self, nodes):
        for node in nodes:
            shutil.rmtree(self.disk(node))

    def job(self, nodes, function, run=None, build=lambda: filled(0), **options):
        """Call `function(job)` on each rank. It may raise `Crash`, for a job that ends badly."""

        def as_rank(rank):
            model, note = build(), Box(0)
            own = {"snapshot_path": self.disk(nodes[rank]), "state": {"note": note}} | options
            with suppress(Crash), Checkpointer(run or self.run, model, **own) as checkpoints:
                return function(Job(rank, model, note, checkpoints))

        results = on_a_store(len(nodes), as_rank, tuple(nodes), serves_disk=True)
        for error in (result for result in results if isinstance(result, Exception)):
            raise error
        return results

    def train(self, nodes, *calls, restore=True, crash=True, **options):
        """Each call is a step to snapshot, or such as `("save", step)` or `("restore", step)`."""

        def train(job):
            if restore:
                job.restore()
            for call in calls:
                name, step = call if isinstance(call, tuple) else ("snapshot", call)
                job.restore(step=step) if name == "restore" else job.call(name, step).wait()
            if crash:
                raise Crash

        self.job(nodes, train, **options)

    def restored(self, nodes, run=None, **arguments):
        (result,) = {*self.job(nodes, lambda job: job.restore(**arguments), run)}
        return result


class Job:
    """One rank's part. At each step, all state has the step as its value."""

    def __init__(self, rank, model, note, checkpoints):
        self.rank, self.model, self.note, self.checkpoints = rank, model, note, checkpoints

    def call(self, name, step):
        self.note.value = fill(self.model, step) and step
        return getattr(self.checkpoints, name)(step)

    def restore(self, **arguments):
        step, restored = self.checkpoints.restore(**arguments), self.checkpoints.restored
        assert step == self.note.value == value_of(self.model.parameters())
        return step, restored and restored.tier
