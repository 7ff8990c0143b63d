"""What formats 1 and 2 lack: state dicts in the first, and the values of buffers in both."""

import shutil

import pytest
import torch
from helpers import ROOT, assert_same, value_of
from safetensors.torch import load_file
from torch import nn
from training import Setup, Training

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning

FIXTURES = ROOT / "tests/fixtures"


class Counting(nn.Linear):
    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def refuse(*_):
    raise AssertionError("format 1 holds nothing that a load hook should see")


def test_a_models_hooks_are_bypassed_and_what_they_add_is_named(run):
    shutil.copytree(FIXTURES / "format-1/extra-state", run)
    model = nn.Sequential(Counting(1, 1), Counting(1, 1))
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(added=torch.ones(1)))
    model.register_load_state_dict_pre_hook(refuse)
    with Checkpointer(run, model) as checkpoints:
        with pytest.warns(CheckpointWarning, match="the checkpoint lacks: 'added'\\."):
            assert checkpoints.restore() == 2
    assert [layer.calls for layer in model] == [5, 6]
    assert value_of(model.parameters()) == 3


def test_extra_state_that_no_layer_takes_is_left_out(run):
    shutil.copytree(FIXTURES / "format-1/extra-state", run)
    model = nn.Sequential(nn.Linear(1, 1), Counting(1, 1))
    with Checkpointer(run, model) as checkpoints:
        assert checkpoints.restore() == 2
    assert model[1].calls == 6


@pytest.mark.filterwarnings("ignore:.*number of ranks has changed")
def test_an_optimizer_with_a_state_dict_of_its_own_loads_only_if_not_strict(run):
    shutil.copytree(FIXTURES / "format-1/zero3", run)
    training = Training(Setup("plain", 1), seed=5)
    training.optimizer.register_load_state_dict_pre_hook(refuse)
    fault = "format 1, which did not store what 'optimizer' adds to its state_dict"
    with training.checkpointer(run) as checkpoints:
        with pytest.raises(CheckpointError, match=f"{fault}.*skip=\\['optimizer'\\]"):
            checkpoints.restore()
        with pytest.warns(CheckpointWarning, match=fault):
            assert checkpoints.restore(strict=False) == 2
    state = training.full_state()
    assert_same(state.weights | state.optimizer, load_file(run / "expected.safetensors"))


def with_table(values):
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].register_buffer("table", values, persistent=False)
    return model


def test_format_2_knows_a_wiped_buffer_by_its_sample(run):
    shutil.copytree(FIXTURES / "format-2/buffers", run)
    with Checkpointer(run, with_table(torch.arange(40.0))) as checkpoints:
        assert checkpoints.restore() == 2
    with Checkpointer(run, with_table(torch.zeros(40))) as checkpoints:
        with pytest.raises(CheckpointError, match="'0.table'.*was not stored"):
            checkpoints.restore()
        assert checkpoints.restore(skip="buffers") == 2
