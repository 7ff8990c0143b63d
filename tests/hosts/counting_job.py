"""`counting_job.py FOLDER save|snapshot [SNAPSHOT_PATH]`: every weight is the step."""

import sys
import time
from pathlib import Path

import torch.distributed as dist
from helpers import fill, filled, value_of

import orchestrator

folder, call = Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo")
model = filled(0)
options = {"keep_last": 2, "snapshot_path": sys.argv[3] if sys.argv[3:] else None}
with orchestrator.Checkpointer(folder / "run", model, **options) as checkpoints:
    if (step := checkpoints.restore()) and dist.get_rank() == 0:
        print(f"resumed at {step} from {checkpoints.restored.tier}:", value_of(model.parameters()))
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
