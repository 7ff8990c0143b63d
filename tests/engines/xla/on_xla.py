"""The tiny runs of `training`, on XLA. Weights are read back by torch_xla's own `.cpu()`."""

from types import SimpleNamespace

import numpy as np
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from training import OPTIMIZERS, Block, Training


def mesh(shape=(2, 2), names=("fsdp", "model")):
    return xs.Mesh(np.arange(4), shape, names)


def to_device(model):
    """Moving to XLA undoes ties."""
    model = model.to(torch_xla.device())
    if hasattr(model, "head"):
        model.head.weight = model.embed.weight
    elif hasattr(model, "tie_weights"):
        model.tie_weights()
    return model


def shard(model, engine):
    if engine == "spmd":
        # Uneven (23 rows), empty (2 rows on 4), partly replicated and explicitly replicated.
        specs = {
            "embed.weight": (("fsdp", "model"), None),
            "six": (("fsdp", "model"), None),
            "frozen.weight": ("fsdp", "model"),
            "up.weight": ("model", None),
            "down.weight": (None, "fsdp"),
            "norm.weight": (None,),
            "embedding.weight": (None, "model"),
            "q_proj.base_layer.weight": ("fsdp", None),
            "lora_B.default.weight": ("fsdp", None),
        }
        for name, parameter in model.named_parameters():
            for ending in filter(name.endswith, specs):
                xs.mark_sharding(parameter, mesh(), specs[ending])
    elif engine == "spmd-fsdp":
        from torch_xla.experimental.spmd_fully_sharded_data_parallel import (
            SpmdFullyShardedDataParallel,
        )

        return SpmdFullyShardedDataParallel(
            model, mesh=mesh((4, 1)), shard_output=lambda output, mesh: None
        )
    return model


def fsdp(model, engine, rank=0, size=1):
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    options = {
        "flatten_parameters": "flattened" in engine,
        "shard_param_on_dim_0": "dim0" in engine,
        "sharding_rank": rank,
        "sharding_world_size": size,
        "sharding_groups": [list(range(size))],
    }
    if "flattened" in engine:
        model.frozen.requires_grad_(True)  # a flat parameter cannot be partly frozen
    for index, block in enumerate(model.blocks):
        assert isinstance(block, Block)
        model.blocks[index] = XlaFullyShardedDataParallel(block, **options)
    return XlaFullyShardedDataParallel(model, **options)


class XlaTraining(Training):
    def __init__(self, setup, seed):
        if setup.engine.startswith("spmd"):
            xr.use_spmd()
        self.setup, self.is_deepspeed = setup, False
        self.module = to_device(setup.plain_model(seed).train())
        wrap = fsdp if setup.engine.startswith("fsdp") else shard
        self.model = wrap(self.module, setup.engine)
        self.make_optimizer(OPTIMIZERS[setup.optimizer])
        torch_xla.sync()
        xm.set_rng_state(seed)

    def batch(self, step):
        return super().batch(step).to(torch_xla.device())

    def step(self, step, sync=True):
        loss = self.loss(step)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        if not sync:
            return loss
        torch_xla.sync(wait=True)
        return loss.item()

    def full_state(self):
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        return SimpleNamespace(
            weights={name: t.detach().cpu() for name, t in self.module.state_dict().items()},
            optimizer={
                f"{names[parameter]}/{slot}": value.detach().cpu().clone()
                for parameter, state in self.optimizer.state.items()
                for slot, value in state.items()
            },
        )

    def shardings(self):
        spec = torch_xla._XLAC._get_xla_sharding_spec
        found = {}
        for name, parameter in self.module.named_parameters():
            found[name] = spec(parameter)
            if state := self.optimizer.state.get(parameter):
                found[f"{name}/exp_avg"] = spec(state["exp_avg"])
        return found
