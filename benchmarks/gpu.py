"""The stall of a save from one GPU, beside a copy into pinned memory and DCP. Needs no Ray."""

import shutil
import sys

import torch
import torch.distributed.checkpoint as dcp
from measuring import ROUNDS, Report, Stopwatch, change, llama, local_tensors, scratch, train_step
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from orchestrator import Checkpointer


def time_saves(folder, device):
    model = llama().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    train_step(model, optimizer)
    tensors, watch, on_gpu = local_tensors(model, optimizer), Stopwatch(), device == "cuda"
    copies = [torch.empty(tensor.shape, pin_memory=on_gpu) for tensor in tensors]
    state = {"model": model.state_dict(), "optim": optimizer.state_dict()}
    stager = DefaultStager(StagingOptions(on_gpu, on_gpu, False, on_gpu))
    synchronize = torch.get_device_module(device).synchronize
    with Checkpointer(folder / "ours", model, optimizer, keep_last=1) as checkpoints:
        savers = {
            "ours": lambda: checkpoints.save(1).wait,
            "overlap": lambda: checkpoints.save(1, overlap=True).wait,
            "dcp": lambda: (
                dcp.async_save(
                    state, checkpoint_id=folder / "dcp", async_stager=stager, no_dist=True
                ).result
            ),
        }
        for _ in range(ROUNDS + 1):
            watch.start()
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
            synchronize()
            watch.lap("copy")
            for name, save in savers.items():
                change(tensors)
                synchronize()
                watch.start()
                wait = save()
                watch.lap(name)
                wait()
            shutil.rmtree(folder / "dcp")
    return watch.medians()


if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        print("no GPU: nothing to measure")
        sys.exit()
    with scratch() as home:
        took, report = time_saves(home, device), Report("gpu")
    report.ratio("GPU stall", took["ours"], "a pinned copy", took["copy"], 1.05)
    report.ratio("GPU stall", took["ours"], "dcp.async_save", took["dcp"])
    report.ratio("GPU stall with overlap", took["overlap"], "dcp.async_save", took["dcp"], 0.05)
