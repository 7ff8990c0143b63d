"""`faulty_job.py RUN FAULT`: in its first attempt, rank 0 meets the fault at step 3."""

import os
import signal
import sys

import torch
import torch.distributed as dist

from orchestrator import Checkpointer, CheckpointError

run, fault = sys.argv[1:]
attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
if attempt != "0":
    # torchrun keeps its store, where gloo may find the dead ranks' addresses. Our keys stay there.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        for key in store.list_keys():
            if key.startswith("default_pg/") and "/cpu/" in key:
                store.delete_key(key)
        store.set("addresses forgotten", "")
    store.wait(["addresses forgotten"])
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
options = {"save_every": 2, "timeout": 5 if fault.startswith("SIGSTOP") else 100}
dist.barrier()
try:
    with Checkpointer(run, model, **options) as checkpoints:
        for step in range(checkpoints.restore() + 1, 7):
            model.weight.data += step
            if step == 3 and attempt == "0":
                checkpoints.wait()
                dist.barrier()
                if rank == 0:
                    os.kill(os.getpid(), getattr(signal, fault.split()[0]))
                if "collective" in fault:
                    dist.barrier()
            checkpoints.maybe_save(step)
            if checkpoints.stopped:
                break
            if fault == "SIGTERM":
                dist.barrier()  # as training would, or rank 1 could finish before it hears of it
except CheckpointError as error:
    sys.exit(f"caught: {error}")
assert "ray" not in sys.modules
print(f"rank {rank} has {model.weight.item():g} at step {step} of attempt {attempt}")
