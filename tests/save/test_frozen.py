"""`save_frozen=False`."""

import pytest
import torch
from helpers import assert_refused, assert_same, command, exported, filled, listed
from training import Setup, Training

from orchestrator import Checkpointer, CheckpointError

LORA = {"model": "llama", "peft": "lora"}


def save(setup, run):
    training = Training(setup, seed=1)
    with training.checkpointer(run, save_frozen=False) as checkpoints:
        training.steps(1, 2)
        checkpoints.save(2)
        return training.full_state()


def restore(setup, run, seed):
    training = Training(setup, seed)
    with training.checkpointer(run) as checkpoints:
        try:
            checkpoints.restore()
        except CheckpointError as error:
            return error
    return training.full_state()


@pytest.mark.filterwarnings("ignore::orchestrator.CheckpointWarning")
@pytest.mark.parametrize(
    "setup", [Setup("fsdp2", **LORA), Setup("zero3", **LORA), Setup("fsdp1")], ids=str
)
def test_it_resumes_on_the_same_base_under_another_engine_and_on_no_other(on_ranks, run, setup):
    saved, _ = on_ranks(2, save, setup, run)
    assert not list(run.glob("*/*-frozen.safetensors"))
    lone = Setup("plain", 1, setup.model, setup.peft)
    assert_same(restore(lone, run, seed=1).weights, saved.weights)
    assert "on a base with other values" in str(restore(lone, run, seed=2))


def partly_frozen():
    model = filled(1)
    model[:2].requires_grad_(False)
    model[0].weight.copy_(torch.arange(64).view(8, 8))
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight[7, 7].add_(1e-4),
        lambda layer: layer.weight.copy_(layer.weight.T.clone()),
        lambda layer: layer.weight.copy_(layer.weight.flip(0)),
        lambda layer: layer.bfloat16(),
    ],
)
def test_a_base_that_differs_at_all_is_named(run, change):
    with Checkpointer(run, partly_frozen(), save_frozen=False) as checkpoints:
        checkpoints.save(1)
    model = partly_frozen()
    change(model[0])
    with Checkpointer(run, model) as checkpoints:
        with pytest.raises(CheckpointError, match="save_frozen=False.*'0.weight'"):
            checkpoints.restore()


def test_a_frozen_weight_that_changes_is_saved_from_then_on(run):
    for step in (1, 2):
        model = partly_frozen()
        with Checkpointer(run, model, save_frozen=False) as checkpoints:
            checkpoints.restore()
            model[1].weight.data += 1  # as an EMA does
            checkpoints.save(step)
    model = partly_frozen()
    with Checkpointer(run, model) as checkpoints:
        checkpoints.restore()
    assert model[1].weight.unique().tolist() == [3]


def test_an_export_is_whole_or_refused(run, tmp_path):
    model = partly_frozen()
    with Checkpointer(run, model, save_frozen=False) as checkpoints:
        checkpoints.save(1)
        checkpoints.save(2, export=tmp_path / "out")
    assert_same(exported(tmp_path / "out"), model.state_dict())
    result = command("consolidate", listed(run)[0]["path"], tmp_path / "part")
    assert_refused(result, "save_frozen=False", "0.weight")
