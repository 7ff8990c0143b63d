"""Optimizers whose state has a layout of its own, under sharding."""

from unittest.mock import patch

import pytest
import torch
from splits import Split, check_resumes, resume
from torch import nn

from orchestrator import Checkpointer, CheckpointError

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")


def muon_with_adamw(model):
    hidden = [p for p in model[1:-1].parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if all(p is not each for each in hidden)]
    return [torch.optim.Muon(hidden, lr=0.02), torch.optim.AdamW(rest, lr=0.02)]


def zero_redundancy(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.02)


def torchao(name):
    def make(model):
        import torchao.optim

        # Its step is compiled, which takes a minute.
        torch.compiler.set_stance("force_eager")
        return type("Subclass", (getattr(torchao.optim, name),), {})(model.parameters(), lr=0.02)

    return make


def bitsandbytes(model):
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(model.parameters(), lr=0.02)


class Adafactor(torch.optim.Adafactor):
    def step(self):
        from torch.distributed.tensor import DTensor

        # It squares a sharded norm in place, which torch refuses after 2.9, and scales its step by
        # the norm of this rank's shard, which would make the losses depend on the size.
        with patch.object(torch.Tensor, "square_", torch.Tensor.square):
            with patch.object(DTensor, "item", lambda norm: norm.full_tensor().item()):
                super().step()


class Normed(torch.optim.SGD):
    """Its state is a partial result, and a list of DTensors."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state, gradient = self.state[parameter], parameter.grad.clone()
            if state:
                parameter.grad += state["last"][0] / (1 + state["norm"].full_tensor())
            state.update(last=[gradient], norm=gradient.norm())
        super().step()


OPTIMIZERS = {
    "normed": lambda model: Normed(model.parameters(), lr=0.1),
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), lr=0.02),
    "adafactor": lambda model: Adafactor(model.parameters()),
    "muon": muon_with_adamw,
    "zero": zero_redundancy,
    "torchao-8": torchao("AdamW8bit"),
    "torchao-4": torchao("AdamW4bit"),
    "torchao-fp8": torchao("AdamWFp8"),
    "bitsandbytes": bitsandbytes,
}


class Trained(Split):
    def __init__(self, seed, engine, optimizer):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(seed)
        layers = [nn.Linear(128, 192), nn.Tanh(), nn.Linear(192, 128), nn.Linear(128, 24)]
        self.model = module = nn.Sequential(nn.Embedding(24, 128), *layers)
        if engine == "fsdp2":
            fully_shard(module, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
        elif engine == "ddp":
            self.model = nn.parallel.DistributedDataParallel(module)
        self.optimizer = OPTIMIZERS[optimizer](module)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adafactor", "muon", "torchao-8", "torchao-fp8"])
def test_under_fsdp2_and_at_other_sizes(on_ranks, tmp_path, name):
    shapes = (2, Trained, "fsdp2", name), (4, Trained, "fsdp2", name), (1, Trained, "plain", name)
    check_resumes(on_ranks, tmp_path / "there", *shapes, tolerance=1e-3, export=False)
    check_resumes(on_ranks, tmp_path / "back", shapes[2], shapes[0], tolerance=1e-3, export=False)


@pytest.mark.slow
def test_bitsandbytes_under_ddp(on_ranks, tmp_path):
    shapes = [(ranks, Trained, "ddp", "bitsandbytes") for ranks in (2, 4)]
    check_resumes(on_ranks, tmp_path, *shapes, export=False)


def test_zero_redundancy_crosses_with_plain_adamw(on_ranks, tmp_path):
    zero, plain = (2, Trained, "ddp", "zero"), (1, Trained, "plain", "adamw")
    check_resumes(on_ranks, tmp_path / "there", zero, plain, (4, *zero[1:]), export=False)
    check_resumes(on_ranks, tmp_path / "back", plain, zero, export=False)


def refusal(*arguments):
    with pytest.raises(CheckpointError) as refused:
        resume(*arguments)
    return str(refused.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torchao-4", "normed"])
def test_state_that_cannot_be_resharded_resumes_on_its_own_layout_alone(on_ranks, tmp_path, name):
    check_resumes(on_ranks, tmp_path, (2, Trained, "fsdp2", name), export=False)
    for message in on_ranks(4, refusal, Trained, ("fsdp2", name), tmp_path):
        assert ".weight'" in message and "cannot be mapped" in message


def test_two_optimizers_of_a_list_may_not_share_a_parameter(run):
    model = nn.Linear(2, 2)
    optimizers = [torch.optim.SGD(model.parameters()), torch.optim.Adam([model.bias])]
    with pytest.raises(CheckpointError, match="two optimizers of the list train 'bias'"):
        Checkpointer(run, model, optimizers)
