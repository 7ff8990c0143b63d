"""Other libraries' optimizers resume as they do through `torch.save`, or as if never stopped."""

import importlib
import io
import sys
from importlib.util import find_spec, module_from_spec

import pytest
import torch
from helpers import assert_same
from torch import nn

from orchestrator import Checkpointer

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")


def timm(module, name):
    """Without running timm's own `__init__` files, which import torchvision."""
    for package in ("timm", "timm.optim"):
        if package not in sys.modules:
            sys.modules[package] = module_from_spec(find_spec(package))
    return getattr(importlib.import_module(f"timm.optim.{module}"), name)


def others(name):
    return getattr(importlib.import_module("pytorch_optimizer"), name)


def schedule_free(name):
    return getattr(importlib.import_module("schedulefree"), name)


def bitsandbytes(name):
    return getattr(importlib.import_module("bitsandbytes.optim"), name)


def matrices(groups):
    return groups[:1]


def galore(groups):
    low_rank = {"rank": 2, "update_proj_gap": 4, "scale": 1.0, "projection_type": "std"}
    return others("GaLore")([groups[0] | low_rank, groups[1]], lr=0.01)


def adamw(groups):
    return torch.optim.AdamW(groups, lr=0.01)


TORCH = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop"
OTHERS = "AdaBelief Adan AdEMAMix DAdaptAdam Lion MADGRAD NovoGrad Prodigy Ranger SM3 SOAP Shampoo"
OPTIMIZERS = {
    **{name: lambda g, name=name: getattr(torch.optim, name)(g) for name in TORCH.split()},
    "SGD": lambda g: torch.optim.SGD(g, lr=0.01, momentum=0.9),
    "LBFGS": lambda g: torch.optim.LBFGS(matrices(g), lr=0.01, max_iter=2, history_size=3),
    "Muon": lambda g: torch.optim.Muon(matrices(g)),
    "timm-Lookahead": lambda g: timm("lookahead", "Lookahead")(adamw(g), k=2),
    "timm-MADGRAD": lambda g: timm("madgrad", "MADGRAD")(g),
    "timm-Lamb": lambda g: timm("lamb", "Lamb")(g),
    "timm-Adafactor": lambda g: timm("adafactor", "Adafactor")(g, lr=0.01),
    "timm-AdaBelief": lambda g: timm("adabelief", "AdaBelief")(g),
    "timm-NvNovoGrad": lambda g: timm("nvnovograd", "NvNovoGrad")(g),
    **{f"others-{name}": lambda g, name=name: others(name)(g) for name in OTHERS.split()},
    "others-GaLore": galore,
    "others-Lookahead": lambda g: others("Lookahead")(adamw(g), k=2),
    "others-OrthoGrad": lambda g: others("OrthoGrad")(adamw(g)),
    "others-ScheduleFreeWrapper": lambda g: others("ScheduleFreeWrapper")(adamw(g)),
    "AdamWScheduleFree": lambda g: schedule_free("AdamWScheduleFree")(g),
    "ScheduleFreeWrapper": lambda g: schedule_free("ScheduleFreeWrapper")(torch.optim.SGD(g)),
    "bnb-Adam8bit": lambda g: bitsandbytes("Adam8bit")(g, min_8bit_size=16),
    "bnb-AdamW": lambda g: bitsandbytes("AdamW")(g),
    "bnb-Lion8bit": lambda g: bitsandbytes("Lion8bit")(g, min_8bit_size=16),
}


def build(name, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
    groups = [{"params": [p for p in model.parameters() if p.ndim == ndim]} for ndim in (2, 1)]
    optimizer = OPTIMIZERS[name](groups)
    if "ScheduleFree" in name:
        optimizer.train()
    return model, optimizer


def train(model, optimizer, steps):
    for step in steps:
        batch = torch.randn(5, 6, generator=torch.Generator().manual_seed(step))

        def closure(batch=batch):
            model.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def through_torch_save(name, saved):
    model, optimizer = build(name, seed=2)
    weights, state = torch.load(io.BytesIO(saved), weights_only=False)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    return train(model, optimizer, range(3, 8))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_steps_after_a_resume(run, name):
    model, optimizer = build(name, seed=1)
    train(model, optimizer, range(3))
    torch.save((model.state_dict(), optimizer.state_dict()), saved := io.BytesIO())
    with Checkpointer(run, model, optimizer, overlap=True) as checkpoints:
        checkpoints.save(3)
        unbroken = train(model, optimizer, range(3, 8))

    with Checkpointer(run, *(fresh := build(name, seed=2))) as checkpoints:
        assert checkpoints.restore() == 3
    resumed = train(*fresh, range(3, 8))
    # Some optimizers keep state that not even their own state dict has.
    if not all(map(torch.equal, resumed.values(), unbroken.values())):
        assert_same(resumed, through_torch_save(name, saved.getvalue()))
    else:
        with Checkpointer(run, *fresh) as checkpoints:  # and back again, over state that exists
            checkpoints.restore()
        again = train(*fresh, range(3, 8))
        assert_same(again, unbroken)
