"""Times saves, snapshots and restores on one GPU, beside a pinned copy and DCP. Needs no Ray."""

# ruff: noqa: E402
import os
import shutil
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import simulated_gpu

simulated_gpu.install()
if simulated_gpu.is_installed():
    os.environ["BENCH_TINY"] = "1"
os.environ.setdefault("ROUNDS", "1" if os.getenv("BENCH_TINY") else "3")

import torch
import torch.distributed.checkpoint as dcp
from agents import JobWithAgents
from measuring import (
    MIB,
    ROUNDS,
    Report,
    Stopwatch,
    llama,
    local_tensors,
    scratch,
    sized,
    train_step,
    warm,
)
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from orchestrator import Checkpointer
from orchestrator.tensors.fingerprints import fingerprints, sketches
from orchestrator.tensors.host_memory import HostBuffer

GPU = torch.device("cuda", 0)


class Workload:
    """A model with 4.8 GiB of state, and the times of what is done to it."""

    def __init__(self):
        with GPU:
            self.model = llama(width=2048)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.step()
        self.watch = Stopwatch()
        self.size = sum(tensor.nbytes for tensor in self.tensors())

    def step(self):
        train_step(self.model, self.optimizer, tokens=sized(2048, 16))

    def tensors(self):
        return local_tensors(self.model, self.optimizer)

    def state(self):
        return {"model": self.model.state_dict(), "optim": self.optimizer.state_dict()}

    def checkpointer(self, path, **options):
        return Checkpointer(path, self.model, self.optimizer, keep_last=1, **options)

    def time(self, name, work, waits_for_gpu=True):
        torch.cuda.synchronize()
        self.watch.start()
        result = work()
        if waits_for_gpu:
            torch.cuda.synchronize()
        self.watch.lap(name)
        return result


def time_basics(load):
    tensors = load.tensors()
    copies = [torch.empty(tensor.shape, pin_memory=True) for tensor in tensors]

    def copy():
        for target, tensor in zip(copies, tensors, strict=True):
            target.copy_(tensor, non_blocking=True)

    for _ in range(ROUNDS + 1):
        load.time("copy", copy)
        load.time("step", load.step)
        load.time("fingerprints", partial(fingerprints, tensors))
        load.time("sketches", partial(sketches, tensors))


def time_pinning(load):
    def pin(is_shared):
        (buffer := HostBuffer(load.size, is_shared)).prepare_in_background(GPU)
        buffer.pin(GPU)
        return buffer  # so that unpinning is not timed

    for _ in range(2):
        load.time("pin", partial(pin, False))
        load.time("pin shared", partial(pin, True))


def time_saves(load, folder):
    stager = DefaultStager(StagingOptions(use_async_staging=False))
    options = {"checkpoint_id": folder / "dcp", "async_stager": stager, "no_dist": True}
    with load.checkpointer(folder / "ours") as checkpoints:
        # A job trains for a while before its first save, and pinning needs that time.
        until = time.monotonic() + 2 * load.watch.first("pin")
        while time.monotonic() < until:
            load.step()
        for step in range(1, ROUNDS + 2):
            load.step()
            load.time("save", partial(checkpoints.save, step)).wait()
            shutil.rmtree(folder / "dcp", ignore_errors=True)
            load.time("dcp save", lambda: dcp.async_save(load.state(), **options)).result()
    stager.close()


def time_overlap(load, folder):
    with load.checkpointer(folder, overlap=True) as checkpoints:
        for step in range(1, ROUNDS + 2):
            load.step()
            saving = load.time("overlap", partial(checkpoints.save, step), waits_for_gpu=False)
            load.step()
            torch.cuda.synchronize()
            load.watch.lap("overlap and step")
            saving.wait()
    shutil.rmtree(folder)


def time_restores(load, folder):
    for _ in range(ROUNDS + 1):
        warm(folder)
        with load.checkpointer(folder / "ours") as checkpoints:
            assert load.time("restore", checkpoints.restore) == ROUNDS + 1
        load.time(
            "dcp load", lambda: dcp.load(load.state(), checkpoint_id=folder / "dcp", no_dist=True)
        )


def time_snapshots(load, folder):
    def train(rank):
        with load.checkpointer(folder) as checkpoints:
            for step in range(1, ROUNDS + 5):  # the first few each take new memory
                load.step()
                name = "snapshot" if step > 3 else "first snapshots"
                load.time(name, partial(checkpoints.snapshot, step)).wait()

    def recover(rank):
        with load.checkpointer(folder) as checkpoints:
            load.time("recover", checkpoints.restore)
            assert checkpoints.restored.tier == "memory"

    job = JobWithAgents()
    job.attempt("a", train)
    for _ in range(ROUNDS + 1):
        job.attempt("a", recover)


def open_context():
    """Print what a process that has imported torch pays for its first kernel and first product."""
    began = time.perf_counter()
    ones = torch.ones(64, 64, device=GPU)
    torch.cuda.synchronize()
    opened = time.perf_counter()
    (ones @ ones).sum().item()
    free, total = torch.cuda.mem_get_info(GPU)
    print(
        f"{opened - began:9.3f} s   and {time.perf_counter() - opened:.3f} s for a first product, "
        f"with {(total - free) / MIB:.0f} MiB of the GPU in use"
    )


def print_table(load, context):
    took, report = load.watch.medians(), Report()
    copy = "a pinned copy", took["copy"]
    name = torch.cuda.get_device_name(GPU)
    print(f"\n{name}, torch {torch.__version__}, {load.size / MIB:,.0f} MiB of state")
    if simulated_gpu.is_installed():
        print("This is no real GPU. The table shows that the benchmark runs, and nothing else.")
    report.ratio("Stall of a save", took["save"], *copy, 1.1)
    report.ratio("Stall of a save", took["save"], "dcp.async_save", took["dcp save"])
    report.ratio("Stall of the first save", load.watch.first("save"), "a later one", took["save"])
    report.ratio("Stall with overlap", took["overlap"], *copy)
    report.ratio(
        "A step after a save with overlap", took["overlap and step"], "a step", took["step"]
    )
    report.ratio("Hashing, fingerprints", took["fingerprints"], *copy)
    report.ratio("Hashing, sketches", took["sketches"], *copy)
    report.ratio("Pinning for saves, in the background", took["pin"], *copy)
    report.ratio("Pinning for snapshots, in the background", took["pin shared"], *copy)
    report.ratio("Stall of a snapshot", took["snapshot"], *copy)
    report.ratio("Restore from a snapshot", took["recover"], *copy)
    report.ratio("Restore from cached files", took["restore"], "dcp.load", took["dcp load"], 0.5)
    report.figure("A new CUDA context", context)


def main():
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # DCP says so at each call
    # This goes first, while the GPU is still empty.
    context = subprocess.check_output([sys.executable, __file__, "context"], text=True).rstrip()
    load = Workload()
    time_basics(load)
    time_pinning(load)
    with scratch() as folder:
        time_overlap(load, folder / "overlap")
        time_saves(load, folder)
        time_restores(load, folder)
        time_snapshots(load, folder / "snapshots")
    print_table(load, context)


if __name__ == "__main__":
    open_context() if sys.argv[1:] == ["context"] else main()
