"""Trainings in which ranks hold different parts of a model, and the round trip that all must make.

Every rank takes the same batch, so that losses compare across shapes.
"""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from training import VOCABULARY

from orchestrator import Checkpointer

SAVED_AT, LAST = 2, 5


def tokens(step):
    return torch.randint(3, VOCABULARY, (4, 6), generator=torch.Generator().manual_seed(step))


def cross_entropy(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


class Summed(torch.autograd.Function):
    """Over the ranks, going forward or going back."""

    @staticmethod
    def forward(context, x, is_forward, group):
        context.is_forward, context.group, x = is_forward, group, x.clone()
        if is_forward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        if not context.is_forward:
            dist.all_reduce(gradient, group=context.group)
        return gradient, None, None


class Split:
    """A subclass sets `model` and `optimizer`, from a seed and its own arguments."""

    optimizer = None

    def loss(self, batch):
        return cross_entropy(self.model(batch), batch)

    def step(self, batch):
        optimizers = self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]
        loss = self.backward(batch)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def backward(self, batch):
        (loss := self.loss(batch)).backward()
        return loss.item()

    def steps(self, first, last):
        return [self.step(tokens(step)) for step in range(first, last + 1)]


def save_and_go_on(kind, shape, folder, export):
    training = kind(1, *shape)
    with Checkpointer(folder / "run", training.model, training.optimizer) as checkpoints:
        training.steps(1, SAVED_AT)
        checkpoints.save(SAVED_AT, export=folder / "export" if export else None)
        unbroken = training.steps(SAVED_AT + 1, LAST)
        assert checkpoints.restore() == SAVED_AT  # over state that exists
        assert training.steps(SAVED_AT + 1, LAST) == unbroken
    return unbroken


def resume(kind, shape, folder):
    training = kind(2, *shape)
    with Checkpointer(folder / "run", training.model, training.optimizer) as checkpoints:
        assert checkpoints.restore() == SAVED_AT
    return training.steps(SAVED_AT + 1, LAST)


def check_resumes(on_ranks, folder, saved, *others, tolerance=1e-5, export=True):
    """Each is (ranks, a Split, its arguments...). Returns the first loss after the save."""
    ranks, kind, *shape = saved
    unbroken = on_ranks(ranks, save_and_go_on, kind, shape, folder, export)[-1]
    assert on_ranks(ranks, resume, kind, shape, folder)[-1] == unbroken
    for ranks, kind, *shape in others:
        resumed = on_ranks(ranks, resume, kind, shape, folder)[-1]
        assert resumed == pytest.approx(unbroken, rel=tolerance), (ranks, kind, shape)
    return unbroken[0]


def check_outputs(model, loss, tolerance=1e-5):
    """The whole model computes what the split one did in the step after the save."""
    batch = tokens(SAVED_AT + 1)
    output = model(batch)
    own = cross_entropy(getattr(output, "logits", output), batch).item()
    assert own == pytest.approx(loss, rel=tolerance)


def check_export(folder, whole, loss, tolerance=1e-5):
    whole.load_state_dict(load_file(folder / "export/model.safetensors"))
    check_outputs(whole, loss, tolerance)
