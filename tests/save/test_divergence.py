"""A checkpoint that is not finite is marked, displaces nothing, and is loaded only on request."""

import math
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    Box,
    command,
    device,
    exported,
    fill,
    filled,
    listed,
    on_threads,
    restored_value,
    steps_of,
    value_of,
)
from training import Setup, Training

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
def test_moments_count_but_not_what_was_never_finite(run, dtype, options):
    model = torch.nn.Linear(64, 64, dtype=dtype, device=device())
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


def untrained():
    model = torch.nn.BatchNorm1d(2)
    model.bias.requires_grad_(False)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    stats = {"scale": 1.0, "array": np.ones(2), "best": math.inf, "log": [1.0]}
    return model, {"stats": stats, "ema": Box({"shadow": [torch.ones(2)]})}


SPOILS = {
    "running_var": lambda model, state, bad: model.running_var.fill_(bad),
    "bias": lambda model, state, bad: model.bias.fill_(bad),
    "mask": lambda model, state, bad: model.mask.fill_(math.nan),
    "shadow": lambda model, state, bad: state["ema"].value["shadow"][0].fill_(bad),
    "array": lambda model, state, bad: state["stats"]["array"].fill(bad),
    "scale": lambda model, state, bad: state["stats"].update(scale=math.nan),
}


@pytest.mark.parametrize(("bad", "restarts"), [(math.nan, True), (math.inf, False)])
@pytest.mark.parametrize("name", SPOILS)
def test_anything_that_was_finite_before_counts(run, name, bad, restarts):
    def open_run():
        model, state = untrained()
        return model, state, Checkpointer(run, model, state=state, keep_last=1)

    model, state, checkpoints = open_run()
    checkpoints.save(1).wait()
    if restarts:
        checkpoints.close()
        model, state, checkpoints = open_run()
        checkpoints.restore()
    SPOILS[name](model, state, bad)
    with (
        pytest.warns(CheckpointWarning, match=f"has diverged: '[^,]*{name}[^,]*' are"),
        checkpoints,
    ):
        checkpoints.save(2)
    assert [(entry["step"], entry["finite"]) for entry in listed(run)] == [(1, True), (2, False)]


@pytest.mark.filterwarnings("ignore:.*number of ranks has changed")
def test_masks_logs_and_new_entries_may_hold_anything_at_any_world_size(run):
    def train(rank):
        model, state = untrained()
        with Checkpointer(run, model, state=state) as checkpoints:
            for step in range(first := checkpoints.restore() + 1, first + 2):
                checkpoints.save(step)
                state["stats"]["log"][0] = state["stats"][f"new {step}"] = math.nan
                state["stats"]["scale"] = math.inf if step % 2 else 1.0

    assert on_threads(2, train) + on_threads(3, train) == [None] * 5
    assert [entry["finite"] for entry in listed(run)] == [True] * 4


@pytest.mark.filterwarnings("ignore::orchestrator.CheckpointWarning")
def test_what_an_older_format_had_finite_counts_too(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format-2/zero3", tmp_path / "run")
    training = Training(Setup("plain", 1), seed=5)
    with training.checkpointer(run, keep_last=1) as checkpoints:
        checkpoints.restore()
        training.scheduler.gamma = math.nan
        checkpoints.save(3)
    assert [(entry["step"], entry["finite"]) for entry in listed(run)] == [(2, True), (3, False)]
