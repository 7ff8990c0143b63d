"""SPMD on a TPU slice: one rank on each host, and the weights sharded over all chips.

    orchestrator run --topology v6e:4x4 examples/tpu_spmd.py gs://BUCKET/demo
    PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 python examples/tpu_spmd.py /tmp/tpu-demo

The second needs no TPU. Run it again with more --steps, on any number of chips, and it resumes.
"""

import argparse
import os

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

import orchestrator

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("run")
parser.add_argument("--steps", type=int, default=20)
options = parser.parse_args()

xr.use_spmd()
if "WORLD_SIZE" in os.environ:  # for the Checkpointer: XLA has collectives of its own
    torch.distributed.init_process_group("gloo")
elif xr.process_count() > 1:  # the same command was started on each host, with no launcher
    torch.distributed.init_process_group("gloo", init_method="xla://")
chips = xr.global_runtime_device_count()
print(f"training on {chips} {xr.device_type()} devices")
mesh = xs.Mesh(range(chips), (chips,), ("fsdp",))

torch.manual_seed(0)  # every host builds the same model
layers = torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64)
model = torch.nn.Sequential(*layers).to(torch_xla.device())
for layer in model[::2]:
    xs.mark_sharding(layer.weight, mesh, ("fsdp", None))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

with orchestrator.Checkpointer(
    options.run, model, optimizer, save_every=5, keep_last=2
) as checkpoints:
    for step in range(checkpoints.restore() + 1, options.steps + 1):
        # Every host makes the whole batch, and each chip takes its rows.
        inputs = torch.randn(64, 64, generator=torch.Generator().manual_seed(step))
        inputs = inputs.to(torch_xla.device())
        xs.mark_sharding(inputs, mesh, ("fsdp", None))
        loss = (model(inputs) - inputs).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch_xla.sync()  # before the save, so that the step compiles in one piece
        print(f"step {step}: loss {loss.item():.6f}")
        save = checkpoints.save if step == options.steps else checkpoints.maybe_save
        save(step)
        if checkpoints.stopped:
            raise SystemExit(f"stopped at step {step}; the same command goes on from there")
