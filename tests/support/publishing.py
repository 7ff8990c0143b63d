"""A model whose weights change as in RL, and ways to look at what was published of it."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from helpers import on_device
from torch import nn

import orchestrator
from orchestrator.storage.local import LocalPath


def policy(seed=0, width=128, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    return on_device(nn.Sequential(*(nn.Linear(width, width) for _ in range(3))).to(dtype))


@torch.no_grad()
def nudge(model, seed, share=0.01, only=""):
    """Move a share of the values by a few units in bfloat16's last place."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if name.startswith(only):
            chosen = torch.rand(weight.shape, generator=generator) < share
            signs = torch.randint(2, weight.shape, generator=generator) * 2 - 1
            weight.mul_((1 + chosen * signs / 64).to(weight))
    return model


@torch.no_grad()
def redraw(model, seed):
    model.load_state_dict(policy(seed, model[0].in_features, model[0].weight.dtype).state_dict())
    return model


def weights_of(model):
    return {name: tensor.detach().cpu().clone() for name, tensor in model.state_dict().items()}


def read(source, *arguments):
    return dict(orchestrator.read(source, *arguments).items())


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def kinds(dst):
    return [folder.name.rpartition("_")[2] for folder in sorted(Path(dst).glob("version-*"))]


@contextmanager
def counting_reads():
    """Give a list that gets the path and the length of each read."""
    reads, real = [], LocalPath.read_into

    def read_into(file, offset, out):
        reads.append((Path(file.path), len(out)))
        real(file, offset, out)

    with patch.object(LocalPath, "read_into", read_into):
        yield reads
