"""A job that can be struck at any time, and that says what it does."""

import ctypes
import json
import os
import time
from contextlib import suppress

import psutil
import ray
import torch
import torch.distributed as dist
from helpers import eventually, fill, filled, value_of

import orchestrator
from orchestrator.context import RankContext
from orchestrator.util.threads import spawn


def count_up(folder, run=None, polls=False, saves=(), **options):
    """Until the file `enough` is there. At each step, every weight is the step."""
    model, rank = filled(0), dist.get_rank()
    with orchestrator.Checkpointer(run or folder / "run", model, **options) as checkpoints:
        step = checkpoints.restore()
        assert value_of(model.parameters()) == step
        start = {
            "attempt": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
            "size": dist.get_world_size(),
            "step": step,
            "tier": checkpoints.restored and checkpoints.restored.tier,
            "node": ray.get_runtime_context().get_node_id(),
            "pid": os.getpid(),
            "born": psutil.Process().create_time(),
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        }
        with (folder / f"starts-{rank}").open("a") as log:
            log.write(json.dumps(start) + "\n")
        while True:
            is_enough = torch.tensor(int((folder / "enough").exists()))
            dist.all_reduce(is_enough)
            if is_enough or (polls and checkpoints.should_stop()):
                return step, checkpoints.stopped
            if (folder / "hold").exists() and rank == 1:
                hold_the_gil(int((folder / "hold").read_text()))
                (folder / "hold").unlink()
            if (hang := folder / f"hang-{start['node']}").exists():
                hold = hang.read_text() == "gil"
                hang.unlink()
                hold_the_gil(600) if hold else time.sleep(600)
            step += 1
            fill(model, step)
            checkpoints.save(step).wait() if step in saves else checkpoints.snapshot(step).wait()
            if rank == 0:
                (folder / "next").write_text(str(step))
                (folder / "next").replace(folder / "kept")
            time.sleep(0.05)


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


class Watched:
    def __init__(self, folder, accelerator="cpu", **options):
        """Ray may still count the GPUs of a node that an earlier test has powered off."""
        self.folder, options["accelerator"] = folder, accelerator
        self.ending = spawn(lambda: orchestrator.launch(count_up, folder, **options))

    @property
    def kept(self):
        return kept_in(self.folder)

    def starts(self, attempt):
        """Of each rank, once that attempt has kept a few steps."""

        def of(rank):
            assert not self.ending.done(), self.ending.result()
            log = self.folder / f"starts-{rank}"
            lines = log.read_text().split("\n")[:-1] if log.exists() else []
            return next((s for s in map(json.loads, lines) if s["attempt"] == attempt), None)

        first = eventually(lambda: of(0), what=f"attempt {attempt}")
        eventually(lambda: of(0) and self.kept > first["step"] + 3)
        return [of(rank) for rank in range(first["size"])]

    def hang(self, rank, how="sleep"):
        (self.folder / "how").write_text(how)
        (self.folder / "how").rename(self.folder / f"hang-{rank['node']}")

    def finish(self):
        (self.folder / "enough").touch()
        return self.ending.result(60)


def kept_in(folder):
    return int((folder / "kept").read_text()) if (folder / "kept").exists() else 0


def coordinator_actor():
    return RankContext.active().agents.request.__self__.coordinator


def our_actors():
    """The processes, by the actor's class. It is for tests that have a namespace to themselves."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, IndexError):
            kind = process.cmdline()[0].removeprefix("ray::").partition(".")[0]
            if kind in ("Rank", "Standby", "NodeAgent", "Coordinator"):
                found.setdefault(kind, []).append(process)
    return found
