"""watched_job.py FOLDER: a job worth watching. Rank 1's disk is slow, fills up, and later hangs."""

import errno
import os
import sys
import time
from pathlib import Path

import torch

import orchestrator
from orchestrator.storage.local import LocalPath

folder, write = Path(sys.argv[1]), LocalPath.write


def troubled_write(file, chunks):
    if file.name == "rank-00001-state.safetensors":
        time.sleep(0.5)
        if step == 300 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            raise OSError(errno.ENOSPC, "No space left on device", str(file))
        while step > 500 and (folder / "hang").exists():
            time.sleep(0.1)
    write(file, chunks)


LocalPath.write = troubled_write
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(512, 512).requires_grad_(False), torch.nn.Linear(8, 8))
with orchestrator.Checkpointer(folder / "run", model, keep_last=2) as checkpoints:
    step = checkpoints.restore()
    while not checkpoints.should_stop():
        checkpoints.snapshot(step + 50)
        step += 100
        checkpoints.save(step).wait()
        time.sleep(0.5)
        while os.environ["RANK"] == "1" and (folder / "sleep").exists():
            time.sleep(0.1)
    checkpoints.save(step + 1)
