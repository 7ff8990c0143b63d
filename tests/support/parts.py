"""The resume matrix's set-ups in which a rank has only a part of the model, or of the optimizer."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from splits import Summed, cross_entropy
from torch import nn
from training import Training

from orchestrator import declare


class InParts(Training):
    """A subclass has `cut`, and `join` for the ranks' tensors of one name."""

    is_deepspeed = False

    def __init__(self, setup, seed):
        self.model = self.module = self.cut(setup.plain_model(seed).train(), dist.get_rank())
        self.make_optimizer(lambda groups: torch.optim.AdamW(groups, lr=0.02))

    def join(self, name, tensors):
        return tensors[0]

    def own_state(self):
        return self.optimizer.state

    def full_state(self):
        moments = {
            f"{name}/{slot}": value
            for name, parameter in self.module.named_parameters()
            for slot, value in self.own_state().get(parameter, {}).items()
            if name != "head.weight"  # a tie's state goes by its first name
        }
        return SimpleNamespace(
            weights=self._gathered(self.module.state_dict()),
            optimizer=self._gathered(moments),
            rates=[(group["lr"], group["weight_decay"]) for group in self.optimizer.param_groups],
        )

    def _gathered(self, own):
        dist.all_gather_object(ranks := [None] * dist.get_world_size(), own)
        names = {name for rank in ranks for name in rank}
        return {n: self.join(n, [rank[n] for rank in ranks if n in rank]) for n in names}


class Stage(nn.Module):
    def __init__(self, net, index):
        super().__init__()
        self.blocks = nn.ModuleDict({str(index): net.blocks[index]})
        if index:
            self.six, self.head = net.six, net.head
        else:
            self.embed, self.frozen = net.embed, net.frozen
            self.shift, self.count = nn.Buffer(net.shift), nn.Buffer(net.count)

    def forward(self, x):
        if "0" in self.blocks:
            return self.blocks["0"](self.frozen(self.embed(x)) + self.shift)
        return self.head(self.blocks["1"](x) * self.six.mean())


class Pipelined(InParts):
    def cut(self, net, rank):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        stage = Stage(net, rank)
        self.schedule = ScheduleGPipe(PipelineStage(stage, rank, 2, "cpu"), 2, cross_entropy)
        self.tied = net.embed.weight
        return stage

    def step(self, step):
        self.optimizer.zero_grad()
        if dist.get_rank():
            self.schedule.step(target=self.batch(step), losses=(losses := []))
            loss = torch.stack(losses).mean().detach()
        else:
            self.schedule.step(self.batch(step))
            loss = torch.zeros(())
        dist.all_reduce(self.tied.grad)
        dist.all_reduce(loss)
        self.optimizer.step()
        self.scheduler.step()
        return loss.item()


class Sliced(InParts):
    """Tensor parallelism by hand."""

    axes = (("up.weight", 0), ("up.bias", 0), ("down.weight", 1))

    def cut(self, net, rank):
        for block in net.blocks:
            for name, axis in self.axes:
                whole, (layer, kind) = block.get_parameter(name), name.split(".")
                own = nn.Parameter(whole.detach().chunk(2, axis)[rank].clone())
                offset = [rank * own.shape[axis] * (n == axis) for n in range(own.ndim)]
                setattr(getattr(block, layer), kind, declare(own, None, whole.shape, offset))
            block.up.register_forward_pre_hook(lambda _, x: Summed.apply(*x, False, None))
            block.down.forward = lambda x, own=block.down: (
                Summed.apply(x @ own.weight.T, True, None) + own.bias
            )
        return net

    def join(self, name, tensors):
        axes = [axis for part, axis in self.axes if part in name and tensors[0].ndim]
        return torch.cat(tensors, *axes) if axes else tensors[0]


class Dealt(InParts):
    def __init__(self, setup, seed):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        self.module = setup.plain_model(seed).train()
        self.model = nn.parallel.DistributedDataParallel(self.module)
        self.make_optimizer(lambda g: ZeroRedundancyOptimizer(g, torch.optim.AdamW, lr=0.02))

    def own_state(self):
        return self.optimizer.optim.state


KINDS = {"pipeline": Pipelined, "declared": Sliced, "ddp+zro": Dealt}
