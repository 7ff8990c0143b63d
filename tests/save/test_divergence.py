"""A checkpoint that is not finite is marked, displaces nothing, and is loaded only on request."""

import math

import pytest
import torch
from helpers import command, exported, fill, filled, listed, restored_value, steps_of, value_of
from training import Setup

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning


def save_all(run, values, **options):
    model = filled(0)
    with pytest.warns(CheckpointWarning, match="has diverged: 'model/0.bias'"):
        with Checkpointer(run, model, **options) as checkpoints:
            for step, value in enumerate(values, 1):
                fill(model, value)
                checkpoints.save(step, {"loss": -step})


def test_the_last_finite_checkpoint_stays_and_is_restored(run, tmp_path):
    save_all(run, [1, 2, math.nan, math.inf], keep_last=1, keep_best=("loss", "min"))
    assert [(entry["step"], entry["finite"]) for entry in listed(run)] == [(2, True), (4, False)]
    assert "4 (not finite)" in command("list", run).stdout
    assert command("prune", run, "--keep-last", 1).stdout == "nothing to delete\n"
    with pytest.warns(CheckpointWarning, match="passed over .* not finite, of step 4"):
        assert restored_value(run) == (2, 2)
    with pytest.warns(CheckpointWarning, match="it has diverged"):
        assert restored_value(run, step=4) == (4, math.inf)
    assert "passed over" in command("consolidate", run, tmp_path / "out").stderr
    assert value_of(exported(tmp_path / "out").values()) == 2


def test_it_ages_out_once_the_run_has_recovered(run):
    save_all(run, [1, math.nan, 3, 4], keep_last=2)
    assert steps_of(run) == [3, 4]


def test_a_run_with_no_finite_checkpoint_does_not_start_over(run):
    save_all(run, [math.nan] * 3, keep_last=1)
    assert steps_of(run) == [3]
    with pytest.raises(CheckpointError, match="found only .* not finite.*step=3"):
        restored_value(run)


@pytest.mark.filterwarnings("ignore:.*has diverged")
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"memory_budget": 1}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64], ids=str)
def test_trained_weights_and_moments_count_and_nothing_else(run, dtype, options):
    model = torch.nn.Linear(64, 64, dtype=dtype)
    model.register_buffer("mask", torch.tensor(-math.inf))
    model.bias.requires_grad_(False).fill_(math.nan)
    model.weight.data.fill_(60_000)  # whose sum is beyond float16
    optimizer = torch.optim.SGD([model.weight], momentum=0.9)
    state = optimizer.state[model.weight]
    state.update(momentum_buffer=torch.zeros_like(model.weight), best_loss=math.inf)
    with Checkpointer(run, model, optimizer, **options) as checkpoints:
        checkpoints.save(1).wait()
        state["momentum_buffer"][63, 63] = -math.inf
        checkpoints.save(2)
    assert [entry["finite"] for entry in listed(run)] == [True, False]


def test_with_no_finite_checkpoint_the_usual_rules_hold(run):
    save_all(run, [-math.inf] * 5, keep_every=2)
    assert steps_of(run) == [2, 4, 5]


def test_a_weight_counts_under_the_name_that_the_state_dict_gives_it(run):
    model = torch.nn.Linear(2, 3)
    model.register_state_dict_post_hook(
        lambda _, state, *rest: state.update(k=-state.pop("weight"))
    )
    model.weight.data[0, 0] = math.nan
    with Checkpointer(run, model) as checkpoints, pytest.warns(CheckpointWarning, match="model/k"):
        checkpoints.save(1).wait()


def test_an_adapter_counts(run):
    model = Setup("plain", model="llama", peft="lora").plain_model(1)
    next(p for p in model.parameters() if p.requires_grad).data[0, 0] = math.nan
    with Checkpointer(run, model) as checkpoints, pytest.warns(CheckpointWarning, match="lora_A"):
        checkpoints.save(1).wait()
