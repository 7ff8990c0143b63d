"""Watch a killed job recover.

    python examples/recovery.py --run /tmp/recovery-demo

Rank 1 is killed at step 60. A standby takes over, and the job goes on from its last snapshot,
although it has saved nothing yet. With --kill-at 0, kill a rank yourself, or press Ctrl-C.
"""

import argparse
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import orchestrator


def train(options):
    rank, is_first_attempt = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    print(f"my process id is {os.getpid()}", flush=True)
    torch.manual_seed(0)
    points = torch.randn(4096, 8)
    dataset = TensorDataset(points, points.sin().sum(1, keepdim=True))
    layers = (torch.nn.Linear(8, 256), torch.nn.GELU(), torch.nn.Linear(256, 1))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    with orchestrator.Checkpointer(options.run, model, optimizer, keep_last=2) as checkpoints:
        done = checkpoints.restore()
        batches = orchestrator.ElasticSampler(dataset, 64, start=done, stop=options.steps)
        loader = DataLoader(dataset, batch_sampler=batches)
        for step, (inputs, targets) in enumerate(loader, done + 1):
            loss = (model(inputs) - targets).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.2)  # so that there is time to watch
            if rank == 0 and (step % 10 == 0 or step == done + 1):
                print(f"step {step}: loss {loss.item():.4f}", flush=True)
            if step == options.kill_at and rank == 1 and is_first_attempt:
                print(f"SIGKILL in step {step}", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            if checkpoints.should_stop() or step % 100 == 0 or step == options.steps:
                checkpoints.save(step, {"loss": loss})
            else:
                checkpoints.snapshot(step, {"loss": loss})
            if checkpoints.stopped:
                sys.exit(f"stopped at step {step}; the same command goes on from there")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run", required=True, help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--kill-at", type=int, default=60, help="a step, or 0 for none")
    try:
        orchestrator.launch(
            train, parser.parse_args(), ranks=2, accelerator="cpu", max_restarts=3, standby=True
        )
    except orchestrator.CheckpointError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
