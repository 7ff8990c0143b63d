"""Score each checkpoint of a run from another process, so that its `keep_best` can go by that.

    python examples/evaluate.py /tmp/loop-demo

It scores the model of examples/loop.py. For the job to keep the best, give its Checkpointer
`keep_best="validation_loss:min"`. Start this before the job, beside it or after it.
"""

import argparse
import sys

import torch

import orchestrator

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("run")
parser.add_argument("--timeout", help="end after so long without a checkpoint, such as 1h")
options = parser.parse_args()

model = torch.nn.Linear(8, 1)
inputs = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def evaluate(checkpoint):
    try:
        weights = orchestrator.read(checkpoint)
        model.load_state_dict(weights)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        orchestrator.annotate(checkpoint, {"validation_loss": loss})
        print(f"step {checkpoint.step}: validation_loss {loss:.4f}", flush=True)
    except orchestrator.CheckpointError as error:  # the job may have pruned it meanwhile
        print(f"no score for step {checkpoint.step}: {error}", file=sys.stderr)


# The run itself says what is left to do, so this can be stopped and started at any time.
for _ in orchestrator.follow(options.run, timeout=options.timeout, newest_only=True):
    for checkpoint in orchestrator.list_checkpoints(options.run):
        if checkpoint.is_current and "validation_loss" not in checkpoint.metrics:
            evaluate(checkpoint)
