"""A Checkpointer inside Ray Train's workers. The loop is the same as under `launch`.

python examples/ray_train.py --run /tmp/ray-train-demo
"""

import argparse
import tempfile

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device, prepare_model

import orchestrator


def train(config):
    model = prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    options = {"save_every": 1, "keep_last": 2}
    with orchestrator.Checkpointer(config["run"], model, optimizer, **options) as checkpoints:
        for step in range(checkpoints.restore() + 1, config["steps"] + 1):
            inputs = torch.randn(16, 8, device=get_device())
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            checkpoints.maybe_save(step, metrics={"loss": loss})
            if checkpoints.stopped:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run", required=True)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    ray.init()
    use_gpu = "GPU" in ray.cluster_resources()  # the driver's own node may have none
    print(f"training on {'GPUs' if use_gpu else 'CPUs'}")
    with tempfile.TemporaryDirectory() as scratch:
        TorchTrainer(
            train,
            train_loop_config=vars(options),
            scaling_config=ScalingConfig(num_workers=options.workers, use_gpu=use_gpu),
            run_config=RunConfig(storage_path=scratch),  # Ray Train's own bookkeeping
        ).fit()
