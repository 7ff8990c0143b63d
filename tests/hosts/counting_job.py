"""`counting_job.py FOLDER save|snapshot`: at each step, every weight is the step."""

import sys
import time
from pathlib import Path

import torch.distributed as dist
from helpers import fill, filled

import orchestrator

folder, call = Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo")
model = filled(0)
with orchestrator.Checkpointer(folder / "run", model, keep_last=2) as checkpoints:
    step = checkpoints.restore()
    while not checkpoints.should_stop():
        step += 1
        fill(model, step)
        getattr(checkpoints, call)(step).wait()
        if dist.get_rank() == 0:
            (folder / "next").write_text(str(step))
            (folder / "next").replace(folder / "kept")
        elif (folder / "stick").exists():
            (folder / "stuck").touch()
            time.sleep(9999)
        time.sleep(0.05)
        dist.barrier()
