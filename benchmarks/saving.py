"""Saves and restores on 2 ranks, beside DCP, DeepSpeed and the hardware's floors.

Name parts to run only those: `python benchmarks/saving.py saves restores`.
"""

import os
import shutil
import statistics
import sys
import time
import warnings
from pathlib import Path

import psutil
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fastsafetensors import fastsafe_open
from measuring import (
    MIB,
    ROUNDS,
    Report,
    Stopwatch,
    change,
    llama,
    load_with_safetensors,
    local_tensors,
    quietly,
    scratch,
    sharded,
    sized,
    train_step,
    warm,
)
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from orchestrator import Checkpointer
from orchestrator.tensors.host_memory import HostBuffer


def ready_for_dcp(model, optimizer):
    """Made once, so that DCP's calls do not pay for it. We list the state anew within each."""
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def rows():
    """A Llama with AdamW under FSDP2: 1.27 GiB in 300 tensors, sharded by rows."""
    model = sharded(llama())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    train_step(model, optimizer)
    return model, optimizer


def columns():
    """128 tensors that are sharded by columns, as under tensor parallelism: 3 MiB on each of 2."""
    mesh, shape = init_device_mesh("cpu", (dist.get_world_size(),)), sized((1024, 1536), (8, 12))
    wholes = (torch.randn(shape) for _ in range(128))
    shards = (distribute_tensor(each, mesh, [Shard(1)], src_data_rank=None) for each in wholes)
    model = torch.nn.ParameterList(shards)
    return model, torch.optim.SGD(model.parameters())


SHAPES = (rows, columns)


def async_savers(state):
    """DCP's two modes, each with a stager that it reuses and with plans that it caches."""

    def saver(mode):
        is_shared = mode is AsyncCheckpointerType.PROCESS
        options = {
            "async_stager": DefaultStager(StagingOptions(False, is_shared, False, False)),
            "process_group": dist.new_group(backend="gloo"),
            "async_checkpointer_type": mode,
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
        }
        return lambda folder: dcp.async_save(state, checkpoint_id=folder, **options)

    return {f"dcp {mode.value}": saver(mode) for mode in AsyncCheckpointerType}


def best_of_dcp(took):
    return min(took[f"dcp {mode.value}"] for mode in AsyncCheckpointerType)


def write_directly(path, memory):
    """The floor for a commit: aligned memory, past the page cache."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    for start in range(0, len(memory), 32 * MIB):
        os.write(file, memory[start : start + 32 * MIB])
    os.fsync(file)
    os.close(file)


def clear(*folders):
    dist.barrier()
    for folder in folders if dist.get_rank() == 0 else ():
        shutil.rmtree(folder, ignore_errors=True)


def time_saves(folder, shape):
    model, optimizer = shape()
    state = ready_for_dcp(model, optimizer)
    tensors, watch, peers = local_tensors(model, optimizer), Stopwatch(), async_savers(state)
    aligned = HostBuffer(sum(tensor.nbytes for tensor in tensors) // 4096 * 4096)
    aligned.bytes.random_()
    copies = [torch.zeros_like(tensor) for tensor in tensors]
    with Checkpointer(folder / "ours", model, optimizer) as checkpoints:
        for step in range(ROUNDS + 1):
            watch.start()
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor)
            watch.lap("copy")

            for name, overlap in (("ours", False), ("overlap", True)):
                change(tensors)
                watch.start()
                handle = checkpoints.save(step, overlap=overlap)
                watch.lap(f"{name} stall")
                path = handle.wait()
                watch.lap(f"{name} commit")
                clear(*(old for old in (folder / "ours").glob("step-*") if old != Path(path)))

            for name, save_async in peers.items():
                watch.start()
                written = save_async(folder / "async")
                watch.lap(name)
                written.result()
                clear(folder / "async")

            watch.start()
            dcp.save(state, checkpoint_id=folder / "dcp")
            watch.lap("dcp")

            watch.start()
            write_directly(plain := folder / f"plain-{dist.get_rank()}", aligned.view)
            watch.lap("write")
            plain.unlink()
            clear(folder / "dcp")
    return watch.medians()


def saves(report, folder):
    for shape in SHAPES:
        took, of = quietly(time_saves, folder / shape.__name__, shape), shape.__name__
        stall, commit, peer = took["ours stall"], took["ours commit"], best_of_dcp(took)
        report.ratio(f"Stall, {of}", stall, "a warm copy", took["copy"], 1.05)
        report.ratio(f"Stall, {of}", stall, "dcp.async_save", peer)
        overlapped = took["overlap stall"]
        report.ratio(f"Stall with overlap, {of}", overlapped, "dcp.async_save", peer, 0.08)
        report.ratio(f"Call to commit, {of}", commit, "a direct write", took["write"], 1.1)
        report.ratio("  after the stall", commit - stall, "a direct write", took["write"])
        report.ratio(f"Call to commit, {of}", commit, "dcp.save", took["dcp"])


def time_first_saves(folder, shape):
    """In new processes, after as long as a few steps would take."""
    (model, optimizer), watch = shape(), Stopwatch()
    watch.add("first", 0)  # in place of a round that warms up
    with Checkpointer(folder / "run", model, optimizer, keep_last=1) as checkpoints:
        time.sleep(sized(5, 0))
        for step, name in enumerate(("first", *["later"] * (ROUNDS + 1))):
            change(local_tensors(model, optimizer))
            watch.start()
            handle = checkpoints.save(step)
            watch.lap(name)
            handle.wait()
    clear(folder / "run")
    return watch.medians()


def first_saves(report, folder):
    for shape in SHAPES:
        jobs = [quietly(time_first_saves, folder, shape) for _ in range(sized(3, 1))]
        first, later = (statistics.median(job[n] for job in jobs) for n in ("first", "later"))
        report.ratio(f"Stall of the first save, {shape.__name__}", first, "a later one", later, 1.5)


def time_snapshots(folder):
    model, optimizer = rows()
    tensors, watch = local_tensors(model, optimizer), Stopwatch()
    with (
        Checkpointer(folder / "saved", model, optimizer, keep_last=1) as saved,
        Checkpointer(folder / "kept", model, optimizer) as kept,
    ):
        for _ in range(2):  # each of its buffers is paid for once
            kept.snapshot(0).wait()
        for step in range(3 * ROUNDS + 1):
            for name, call in (("save", saved.save), ("snapshot", kept.snapshot)):
                change(tensors)
                watch.start()
                handle = call(step)
                watch.lap(name)
                handle.wait()
                watch.lap(f"{name} ends")
    return watch.medians()


def snapshots(report, folder):
    took = quietly(time_snapshots, folder)
    report.ratio("Stall of a snapshot", took["snapshot"], "that of a save", took["save"], 1)
    report.ratio("Call to a whole snapshot", took["snapshot ends"], "a commit", took["save ends"])


def time_restores(folder, shape):
    model, optimizer = shape()
    state, watch = ready_for_dcp(model, optimizer), Stopwatch()
    with (
        warnings.catch_warnings(action="ignore"),
        Checkpointer(folder / "ours", model, optimizer) as ours,
    ):
        if not (folder / "dcp").exists():
            ours.save(1).wait()
            dcp.save(state, checkpoint_id=folder / "dcp")
        tensors = {str(n): each for n, each in enumerate(local_tensors(model, optimizer))}
        safetensors.torch.save_file(tensors, own := folder / f"{dist.get_rank()}.safetensors")
        loaders = {
            "ours": ours.restore,
            "dcp.load": lambda: dcp.load(state, checkpoint_id=folder / "dcp"),
            "safetensors": lambda: load_with_safetensors(own, tensors),
            "fastsafetensors": lambda: load_with_fastsafetensors(own, tensors),
            "a plain read": lambda: read_plainly(own, tensors),
        }
        for _ in range(ROUNDS + 1):
            for name, load in loaders.items():
                warm(folder)
                watch.start()
                load()
                watch.lap(name)
    return watch.medians()


def load_with_fastsafetensors(path, tensors):
    with fastsafe_open(filenames=[str(path)], nogds=True, device="cpu") as file:
        for name, tensor in tensors.items():
            tensor.copy_(file.get_tensor(name))


def read_plainly(path, tensors):
    with path.open("rb", buffering=0) as file:
        for tensor in tensors.values():
            file.readinto(tensor.numpy())


def restores(report, folder):
    targets = {"dcp.load": None, "safetensors": None, "fastsafetensors": None, "a plain read": 1.5}
    for shape in SHAPES:
        measure, home = f"Verified restore, {shape.__name__}", folder / shape.__name__
        took = quietly(time_restores, home, shape)
        for peer, target in targets.items():
            report.ratio(measure, took["ours"], peer, took[peer], target)
        took = quietly(time_restores, home, shape, ranks=3)
        report.ratio(f"{measure}, on 3 ranks", took["ours"], "dcp.load", took["dcp.load"])


def time_zero3(folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model, watch = llama(), Stopwatch()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    with Checkpointer(folder / "ours", engine) as checkpoints:
        for step in range(ROUNDS + 1):
            batch = torch.randint(5000, (1, 16))
            engine.backward(engine(input_ids=batch, labels=batch).loss)
            engine.step()
            watch.start()
            checkpoints.save(step).wait()
            watch.lap("ours")
            watch.start()
            engine.save_checkpoint(folder / "deepspeed")
            watch.lap("returned")
            os.sync()  # DeepSpeed does not make its files durable
            watch.lap("durable")
            clear(folder / "deepspeed", *folder.glob("ours/step-*"))
    return watch.medians()


def zero3(report, folder):
    took = quietly(time_zero3, folder)
    for peer, lap in (("save_checkpoint and sync", "durable"), ("save_checkpoint", "returned")):
        report.ratio("Call to commit, ZeRO-3", took["ours"], peer, took[lap])


def count_lora_bytes(folder):
    from peft import LoraConfig, get_peft_model

    model = sharded(get_peft_model(llama(), LoraConfig(r=16, target_modules="all-linear")))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    with Checkpointer(folder, model, optimizer) as checkpoints:
        for step in (1, 2, 3):  # the first two share no file
            train_step(model, optimizer)
            before = psutil.Process().io_counters().read_chars
            path = Path(checkpoints.save(step).wait())
        read = (psutil.Process().io_counters().read_chars - before) * dist.get_world_size()
    files = [file.stat() for file in path.iterdir()]
    sizes = [sum(f.st_size for f in files if f.st_nlink == links) for links in (1, 2)]
    return *sizes, read, 3 * 4 * sum(parameter.numel() for parameter in trained)


def lora(report, folder):
    written, linked, read, needed = (size / MIB for size in quietly(count_lora_bytes, folder))
    allowed = 1 + 1e6 / MIB / needed
    report.ratio("Later LoRA save", written, "trainable and optimizer", needed, allowed, "MiB")
    report.ratio("Later LoRA save, read back", read, "the frozen base", linked, 0.15, "MiB")


def time_loops(folder, steps=8):
    """Each rank trains half of the state on its own: gloo's jitter would drown what is measured."""
    half = llama(layers=4)
    model = torch.nn.ModuleDict({f"rank{dist.get_rank()}": half})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    train_step(half, optimizer)
    watch, peers = Stopwatch(), async_savers(ready_for_dcp(model, optimizer))
    with Checkpointer(folder / "ours", model, optimizer) as checkpoints:
        savers = {
            "none": lambda: lambda: None,
            "ours": lambda: checkpoints.save(1).wait,
        } | {name: lambda save=save: save(folder / "dcp").result for name, save in peers.items()}
        for _ in range(ROUNDS + 1):
            for name, save in savers.items():
                watch.start()
                wait = save()
                for _ in range(steps):
                    train_step(half, optimizer)
                watch.lap(name)
                wait()
            clear(folder / "dcp", *folder.glob("ours/step-*"))
    laps = watch.rounds()
    lost = {n: [a - b for a, b in zip(laps[n], laps["none"], strict=True)] for n in laps}
    return {name: statistics.median(times) for name, times in lost.items()}


def loop(report, folder):
    lost = quietly(time_loops, folder)
    report.ratio(
        "Training time lost per save", lost["ours"], "dcp.async_save", best_of_dcp(lost), 0.5
    )


if __name__ == "__main__":
    for part in (saves, first_saves, snapshots, restores, zero3, lora, loop):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with scratch() as home:
                part(Report(), home)
