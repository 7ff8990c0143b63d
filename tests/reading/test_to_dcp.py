"""`consolidate --format dcp`. What it writes is loaded by torch alone."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from helpers import (
    assert_refused,
    assert_same,
    command,
    consolidate,
    contents,
    filled,
    save_steps,
    value_of,
)
from other_runs import LAST, SAVED_AT, save_with
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from trainers import make_trainer
from training import Setup, Training, train_and_save

from orchestrator import Checkpointer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def load(folder, model, optimizer, **others):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state := state | others, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return state


def go_on(setup, folder):
    training = Training(setup, seed=2)
    state = load(folder, training.model, training.optimizer, step=0, scheduler=training.scheduler)
    return training.steps(state["step"] + 1, LAST)


@pytest.mark.parametrize(
    ("tool", "saved", "resumed"),
    [
        (None, Setup("fsdp2"), Setup("fsdp2", 3)),
        (None, Setup("zero3", optimizer="sgd"), Setup("ddp", optimizer="sgd")),
        ("deepspeed", Setup("zero2"), Setup("fsdp2")),
    ],
    ids=str,
)
def test_plain_dcp_resumes(on_ranks, run, tmp_path, tool, saved, resumed):
    save = (
        (save_with, tool, saved, run)
        if tool
        else (train_and_save, saved, run, SAVED_AT, LAST - SAVED_AT)
    )
    _, unbroken = on_ranks(saved.ranks, *save)[0]
    consolidate(run, tmp_path / "out", "--format", "dcp")
    losses = on_ranks(resumed.ranks, go_on, resumed, tmp_path / "out")[0]
    assert losses == pytest.approx(unbroken, rel=1e-5)


def test_a_trainers_folder_gets_the_names_that_the_model_has_in_memory(run, tmp_path):
    setup = Setup("plain", 1, "mixtral")
    trainers = [
        make_trainer(transformers.Trainer, setup, run, seed, max_steps=2) for seed in (1, 2)
    ]
    with patch.dict("os.environ"):
        trainers[0].train()
    consolidate(run, tmp_path / "out", "--format", "dcp")
    load(tmp_path / "out", trainers[1].model, optimizer := trainers[1].create_optimizer())
    assert_same(trainers[1].model.state_dict(), trainers[0].model.state_dict())
    assert_same(optimizer.state_dict()["state"], trainers[0].optimizer.state_dict()["state"])


def test_a_large_tensor_and_one_that_never_had_a_gradient(run, tmp_path):
    def build():
        model = nn.ModuleDict({"large": nn.Embedding(5000, 1024), "unused": nn.Linear(2, 2)})
        return model, torch.optim.AdamW(model.parameters())

    (model, optimizer), (other, its_optimizer) = build(), build()
    model.large.weight.square().sum().backward()
    optimizer.step()
    with Checkpointer(run, model, optimizer, state={"ema": filled(1)}) as checkpoints:
        checkpoints.save(1)
    consolidate(run, tmp_path / "out", "--format", "dcp")
    load(tmp_path / "out", other, its_optimizer, ema=(ema := filled(2)))
    assert value_of(ema.parameters()) == 1
    assert_same(other.state_dict(), model.state_dict())
    assert_same(its_optimizer.state[other.large.weight], optimizer.state[model.large.weight])
    assert not any(each.any() for each in its_optimizer.state[other.unused.bias].values())


def test_it_replaces_its_own_output_and_nothing_else(run, tmp_path):
    save_steps(run, [1])
    for _ in range(2):
        assert "holds no optimizer" in consolidate(run, tmp_path / "out", "--format", "dcp")
    dcp.save({"x": torch.ones(2)}, checkpoint_id=(theirs := tmp_path / "theirs"), no_dist=True)
    before = contents(theirs)
    assert_refused(command("consolidate", run, theirs, "--format", "dcp"), "name an empty folder")
    assert contents(theirs) == before
