"""Saves and restores of 1.27 GiB on 2 ranks, beside DCP, DeepSpeed and the hardware's floors.

Name parts to run only those: `python benchmarks/saving.py saves restores`.
"""

import os
import shutil
import statistics
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measuring import (
    MIB,
    ROUNDS,
    Report,
    Stopwatch,
    change,
    llama,
    local_tensors,
    quietly,
    scratch,
    sharded,
    train_step,
    warm,
)
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from orchestrator import Checkpointer


class ForDcp:
    """The wrapper that DCP's users write. Like us, it builds the state anew within each call."""

    def __init__(self, *trained):
        self._trained = trained

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(*self._trained), strict=True))

    def load_state_dict(self, state):
        set_state_dict(
            *self._trained, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )


def build():
    model = sharded(llama())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    train_step(model, optimizer)
    return model, optimizer, {"app": ForDcp(model, optimizer)}


def async_saver(state):
    stager = DefaultStager(StagingOptions(False, False, False, False))
    group = dist.new_group(backend="gloo")
    return lambda folder: dcp.async_save(
        state, checkpoint_id=folder, async_stager=stager, process_group=group
    )


def clear(*folders):
    dist.barrier()
    for folder in folders if dist.get_rank() == 0 else ():
        shutil.rmtree(folder, ignore_errors=True)


def time_saves(folder):
    model, optimizer, state = build()
    tensors, watch, save_async = local_tensors(model, optimizer), Stopwatch(), async_saver(state)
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

            watch.start()
            written = save_async(folder / "async")
            watch.lap("async stall")
            written.result()

            watch.start()
            dcp.save(state, checkpoint_id=folder / "dcp")
            watch.lap("dcp")

            watch.start()
            with (folder / f"plain-{dist.get_rank()}").open("wb", buffering=0) as file:
                for copy in copies:
                    file.write(copy.numpy().data)
                os.fsync(file.fileno())
            watch.lap("write")
            os.unlink(file.name)
            clear(folder / "async", folder / "dcp")
    return watch.medians()


def saves(report, folder):
    took = quietly(time_saves, folder)
    report.ratio("Stall", took["ours stall"], "a warm copy", took["copy"], 1.2)
    report.ratio("Stall", took["ours stall"], "dcp.async_save", took["async stall"], 0.5)
    report.ratio(
        "Stall with overlap", took["overlap stall"], "dcp.async_save", took["async stall"], 0.1
    )
    report.ratio("Call to commit", took["ours commit"], "dcp.save", took["dcp"], 0.75)
    report.ratio("Call to commit", took["ours commit"], "a buffered write", took["write"])


def time_snapshots(folder):
    model, optimizer, _ = build()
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


def time_restores(folder):
    model, optimizer, state = build()
    watch = Stopwatch()
    with (
        warnings.catch_warnings(action="ignore"),
        Checkpointer(folder / "ours", model, optimizer) as ours,
    ):
        if not (folder / "dcp").exists():
            ours.save(1).wait()
            dcp.save(state, checkpoint_id=folder / "dcp")
        for _ in range(ROUNDS + 1):
            warm(folder)
            watch.start()
            ours.restore()
            watch.lap("ours")
            watch.start()
            dcp.load(state, checkpoint_id=folder / "dcp")
            watch.lap("dcp")
            ready_made = {"app": state["app"].state_dict()}
            watch.start()
            dcp.load(ready_made, checkpoint_id=folder / "dcp")
            watch.lap("dcp alone")
            tensors = local_tensors(model, optimizer)
            watch.start()
            with (folder / f"dcp/__{dist.get_rank() % 2}_0.distcp").open("rb", buffering=0) as file:
                for tensor in tensors:
                    file.readinto(tensor.numpy())
            watch.lap("read")
    return watch.medians()


def restores(report, folder):
    for ranks in (2, 3):
        took = quietly(time_restores, folder, ranks=ranks)
        title = f"Verified restore on {ranks} ranks"
        report.ratio(title, took["ours"], "dcp.load", took["dcp"], 0.4)
        report.ratio(title, took["ours"], "dcp.load into a ready dict", took["dcp alone"])
        report.ratio(title, took["ours"], "a plain read", took["read"])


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
        for step in (1, 2):
            train_step(model, optimizer)
            path = Path(checkpoints.save(step).wait())
    files = [file.stat() for file in path.iterdir()]
    sizes = [sum(f.st_size for f in files if f.st_nlink == links) for links in (1, 2)]
    return *sizes, 3 * 4 * sum(parameter.numel() for parameter in trained)


def lora(report, folder):
    written, linked, needed = (size / MIB for size in quietly(count_lora_bytes, folder))
    allowed = 1 + 1e6 / MIB / needed
    report.ratio("Later LoRA save", written, "trainable and optimizer", needed, allowed, "MiB")
    report.figure("  linked, and not written", f"{linked:9.0f} MiB")


def time_loops(folder, steps=8):
    """Each rank trains half of the state on its own: gloo's jitter would drown what is measured."""
    half = llama(layers=4)
    model = torch.nn.ModuleDict({f"rank{dist.get_rank()}": half})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    train_step(half, optimizer)
    watch, save_async = Stopwatch(), async_saver({"app": ForDcp(model, optimizer)})
    with Checkpointer(folder / "ours", model, optimizer) as checkpoints:
        savers = {
            "none": lambda: lambda: None,
            "ours": lambda: checkpoints.save(1).wait,
            "dcp": lambda: save_async(folder / "dcp").result,
        }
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
    lost = {n: [a - b for a, b in zip(laps[n], laps["none"], strict=True)] for n in ("ours", "dcp")}
    return {name: statistics.median(times) for name, times in lost.items()}


def loop(report, folder):
    lost = quietly(time_loops, folder)
    report.ratio("Training time lost per save", lost["ours"], "dcp.async_save", lost["dcp"], 0.5)


if __name__ == "__main__":
    for part in (saves, snapshots, restores, zero3, lora, loop):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with scratch() as home:
                part(Report(f"saving-{part.__name__}"), home)
