"""How a save's memory and time grow: over 200 saves, with 10 times the tensors, and the bytes."""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
from measuring import (
    MIB,
    Report,
    Stopwatch,
    change,
    load_with_safetensors,
    memory,
    quietly,
    scratch,
    sized,
)

from orchestrator import Checkpointer


def own_layers(tensors, mebibytes):
    """This rank's half of a state of so many tensors and bytes."""
    size = mebibytes * sized(MIB, 1024) // 4 // tensors
    names = (f"rank{dist.get_rank()}_{index}" for index in range(tensors // 2))
    return torch.nn.ParameterDict({name: torch.ones(size) for name in names})


def measure(folder, tensors, mebibytes, saves):
    model, watch, levels = own_layers(tensors, mebibytes), Stopwatch(), []
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory()
    with Checkpointer(folder, model, keep_last=1) as checkpoints:
        for step in range(saves):
            change(parameter.data for parameter in model.parameters())
            watch.start()
            handle = checkpoints.save(step)
            watch.lap("stall")
            handle.wait()
            watch.lap("commit")
            levels.append(memory() - before)
        return watch.medians() | {
            "peak": memory("VmHWM") - before,
            "levels": levels,
        }


def beside_many(folder, kept):
    """The median save of a tiny model, once the run keeps so many checkpoints."""
    watch = Stopwatch()
    with Checkpointer(folder, torch.nn.Linear(2, 2), keep_last=kept) as checkpoints:
        for step in range(kept):
            checkpoints.save(step)
        for step in range(kept, kept + sized(50, 2)):
            checkpoints.wait()
            watch.start()
            checkpoints.save(step).wait()
            watch.lap("commit")
    return watch.medians()["commit"]


def beside_peers(report, title, folder, given, save, load, peer, target=None):
    """On one rank. `given` is for the Checkpointer."""
    watch = Stopwatch()
    with Checkpointer(folder, keep_last=1, **given) as checkpoints:
        calls = {"save": lambda: checkpoints.save(1), "wait": checkpoints.wait}
        calls |= {"restore": checkpoints.restore, "peer's save": save, "peer's restore": load}
        for _ in range(4):
            for name, call in calls.items():
                watch.start()
                call()
                watch.lap(name)
    took = watch.medians()
    report.ratio(f"{title}, stall", took["save"], peer, took["peer's save"])
    report.ratio(f"{title}, restore", took["restore"], peer, took["peer's restore"], target)


def many_tensors(report, folder):
    layers = ({f"w{n}": torch.ones(32, 32) for n in range(100)} for _ in range(sized(1000, 2)))
    model, file = torch.nn.Sequential(*map(torch.nn.ParameterDict, layers)), folder / "peer"
    peer = (
        lambda: safetensors.torch.save_file(model.state_dict(), file),
        lambda: load_with_safetensors(file, model.state_dict()),
    )
    beside_peers(
        report, "100,000 tensors", folder / "run", {"model": model}, *peer, "safetensors", 3
    )


def many_groups(report, folder):
    model, file = (
        torch.nn.ParameterList(torch.ones(sized(10_000, 10), 16).unbind()),
        folder / "peer",
    )
    optimizer = torch.optim.AdamW([{"params": [each]} for each in model])
    sum(each.sum() for each in model).backward()
    optimizer.step()
    given = {"model": model, "optimizer": optimizer}
    peer = (
        lambda: torch.save({name: each.state_dict() for name, each in given.items()}, file),
        lambda: torch.load(file),
    )
    beside_peers(report, "10,000 parameter groups", folder / "run", given, *peer, "torch's")


def many_scalars(report, folder):
    state, file = (
        {"history": {"losses": list(np.arange(sized(100_000, 10), dtype="f4"))}},
        folder / "peer",
    )
    peer = lambda: torch.save(state, file), lambda: torch.load(file, weights_only=False)
    given = {"model": torch.nn.Linear(1, 1), "state": state}
    beside_peers(report, "100,000 NumPy scalars", folder / "run", given, *peer, "torch's")


def run(*workload):
    with scratch() as folder:
        return quietly(measure, folder, *workload)


if __name__ == "__main__":
    report = Report()
    for part in (many_tensors, many_groups, many_scalars):
        with scratch() as folder:
            part(report, folder)
    base, many, large = run(220, 650, 6), run(2200, 650, 6), run(220, 6500, 4)
    for name, grown in (("tensors", many), ("bytes", large)):
        for lap in ("stall", "commit"):
            report.ratio(
                f"{lap.title()}, 10 x the {name}", grown[lap], "650 MiB in 220", base[lap], 10
            )
    for size, result in ((325, base), (3250, large)):
        report.ratio(
            "Extra memory per rank", result["peak"], "its state", size, 1 + 128 / size, "MiB"
        )
    with scratch() as folder:
        few, most = (beside_many(folder / str(kept), kept) for kept in sized((100, 3000), (2, 4)))
    report.ratio("A save with 3,000 checkpoints kept", most, "one with 100", few, 3)
    saves = sized((10, 100, 200), (1, 2, 3))
    levels = run(220, 130, saves[-1])["levels"]
    report.figure(
        "Extra memory at saves 10, 100, 200",
        ", ".join(f"{levels[n - 1]:.1f} MiB" for n in saves),
    )
