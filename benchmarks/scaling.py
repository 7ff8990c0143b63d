"""How a save's memory and time grow: over 200 saves, with 10 times the tensors, and the bytes."""

from pathlib import Path

import torch
import torch.distributed as dist
from measuring import MIB, Report, Stopwatch, change, memory, quietly, scratch

from orchestrator import Checkpointer


def own_layers(tensors, mebibytes):
    """This rank's half of a state of so many tensors and bytes."""
    size = mebibytes * MIB // 4 // tensors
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
        return watch.medians() | {"peak": memory("VmHWM") - before, "levels": levels}


def beside_many(folder, kept):
    """The median save of a tiny model, once the run keeps so many checkpoints."""
    watch = Stopwatch()
    with Checkpointer(folder, torch.nn.Linear(2, 2), keep_last=kept) as checkpoints:
        for step in range(kept):
            checkpoints.save(step)
        for step in range(kept, kept + 50):
            checkpoints.wait()
            watch.start()
            checkpoints.save(step).wait()
            watch.lap("commit")
    return watch.medians()["commit"]


def run(*workload):
    with scratch() as folder:
        return quietly(measure, folder, *workload)


if __name__ == "__main__":
    report = Report("scaling")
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
        few, most = (beside_many(folder / str(kept), kept) for kept in (100, 3000))
    report.ratio("A save with 3,000 checkpoints kept", most, "one with 100", few, 3)
    levels = run(220, 130, 200)["levels"]
    report.figure(
        "Extra memory at saves 10, 100, 200",
        ", ".join(f"{levels[n - 1]:.1f} MiB" for n in (10, 100, 200)),
    )
