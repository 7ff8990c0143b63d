"""A small mixture of experts, split into pipeline stages and over expert-parallel ranks.

    torchrun --nproc-per-node 4 examples/moe.py /tmp/moe-demo --stages 2 --steps 4
    torchrun --nproc-per-node 2 examples/moe.py /tmp/moe-demo --stages 1 --steps 8

The first command runs 2 stages with 2 experts on each rank. The second resumes it in one stage.
Each stage's ranks share its experts, and all take the same batch, to keep the example short.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import all_reduce
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import orchestrator

LAYERS, EXPERTS, WIDTH = 4, 4, 16


class Layer(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.group = mesh.get_group()
        self.router = nn.Linear(WIDTH, EXPERTS)
        experts = torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH
        count = EXPERTS // mesh.size()
        self.own = slice(first := mesh.get_local_rank() * count, first + count)
        self.experts = nn.Parameter(experts[self.own].clone())
        # The one thing that a checkpoint cannot see: which of the experts these are.
        orchestrator.declare(self.experts, shape=experts.shape, offset=(first, 0, 0))

    def forward(self, x):
        shares = self.router(x).softmax(-1)[:, self.own]
        outputs = torch.einsum("bi,eio->beo", x, self.experts).tanh()
        return x + all_reduce((shares[..., None] * outputs).sum(1), group=self.group)


class Stage(nn.ModuleDict):
    """Its layers keep the numbers that they have in the whole model."""

    def forward(self, x):
        for layer in self.values():
            x = layer(x)
        return x


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("run")
parser.add_argument("--stages", type=int, choices=(1, 2, 4), default=2)
parser.add_argument("--steps", type=int, default=4)
options = parser.parse_args()

dist.init_process_group("gloo")
shape = (options.stages, dist.get_world_size() // options.stages)
mesh = init_device_mesh("cpu", shape, mesh_dim_names=("stage", "expert"))
index, group = mesh["stage"].get_local_rank(), mesh["expert"].get_group()

torch.manual_seed(0)
layers = {str(n): Layer(mesh["expert"]) for n in range(LAYERS)}
model = Stage({n: layer for n, layer in layers.items() if int(n) * shape[0] // LAYERS == index})
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
stage = PipelineStage(model, index, options.stages, "cpu", group=mesh["stage"].get_group())
schedule = ScheduleGPipe(stage, 4, nn.functional.mse_loss)

with orchestrator.Checkpointer(options.run, model, optimizer) as checkpoints:
    for step in range(checkpoints.restore() + 1, options.steps + 1):
        inputs, losses = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(step)), []
        ends = {"target": inputs.roll(1, 1), "losses": losses} if stage.is_last else {}
        optimizer.zero_grad()
        schedule.step(*[inputs] if stage.is_first else [], **ends)
        for name, parameter in model.named_parameters():
            if "router" in name:  # every rank has a copy
                dist.all_reduce(parameter.grad, group=group)
            parameter.grad /= shape[1]
        optimizer.step()
        checkpoints.save(step)
        if dist.get_rank() == dist.get_world_size() - 1:
            print(f"step {step}: loss {torch.stack(losses).mean():.4f}")
dist.destroy_process_group()
