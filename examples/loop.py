"""A plain loop that saves by policy, under any launcher.

    torchrun --nproc-per-node 2 examples/loop.py /tmp/loop-demo
    accelerate launch --multi_gpu examples/loop.py /tmp/loop-demo
    deepspeed --no_local_rank examples/loop.py /tmp/loop-demo
    MASTER_ADDR=$(hostname) MASTER_PORT=29500 srun -n 2 python examples/loop.py /tmp/loop-demo
    orchestrator run --ranks 2 examples/loop.py /tmp/loop-demo

Run it again with more --steps, under another launcher, and it resumes.
"""

import argparse
import os

import torch
import torch.distributed as dist

import orchestrator

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("run")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-every", default="5", help="steps, a time such as 10min, or auto")
parser.add_argument("--snapshot-path", help="a folder on each node's own disk, for snapshots")
options = parser.parse_args()

if "RANK" not in os.environ:  # srun has its own names for these
    os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
    os.environ["LOCAL_RANK"] = os.environ.get("SLURM_LOCALID", "0")
if device := torch.accelerator.current_accelerator(check_available=True):
    torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
print(f"training on {device or 'cpu'}")
dist.init_process_group(dist.get_default_backend_for_device(device or "cpu"))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1, device=device))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)


def announce(commit):  # or upload it, or start an evaluation
    print(f"step {commit.step} is safe in {commit.path}, with loss {commit.metrics['loss']:.3f}")


with orchestrator.Checkpointer(
    options.run,
    model,
    optimizer,
    save_every=options.save_every,
    snapshot_every="auto" if options.snapshot_path else None,
    snapshot_path=options.snapshot_path,
    on_commit=announce,
    keep_last=2,
) as checkpoints:
    for step in range(checkpoints.restore() + 1, options.steps + 1):
        inputs = torch.randn(16, 8, device=device)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        save = checkpoints.save if step == options.steps else checkpoints.maybe_save
        save(step, {"loss": loss})
        if checkpoints.stopped:
            raise SystemExit(f"stopped at step {step}; the same command goes on from there")
dist.destroy_process_group()
