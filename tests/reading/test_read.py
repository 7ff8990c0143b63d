"""`orchestrator.read`. The oracle is the live state, by each library's own means."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from helpers import assert_same, filled, flip_byte, save_steps, value_of
from hypothesis import given
from hypothesis import strategies as st
from other_runs import SAVED_AT, save_with
from torch import nn
from trainers import make_trainer
from training import Setup, train_and_save

import orchestrator
from orchestrator import CheckpointError
from orchestrator.storage.local import LocalPath


def check_state(weights, state):
    assert_same(dict(weights.items()), state.weights)
    for key, expected in state.optimizer.items():
        name, _, slot = key.rpartition("/")
        assert_same(weights.optimizer_state(name)[slot], expected)
    assert weights.step == SAVED_AT


def test_our_own_checkpoint(on_ranks, run):
    state, _ = on_ranks(3, train_and_save, Setup("zero3", 3), run)[0]
    check_state(weights := orchestrator.read(run), state)
    assert weights.state("scheduler")["last_epoch"] == SAVED_AT
    assert weights.optimizer_state("frozen.weight") == {}
    assert_same(weights.optimizer_state("head.weight"), weights.optimizer_state("embed.weight"))
    for ask in (weights.__getitem__, weights.get_slice, weights.optimizer_state, weights.state):
        with pytest.raises(KeyError, match="has no (weight|state) 'other'; it has"):
            ask("other")


@pytest.mark.parametrize(
    ("tool", "setup", "scheduler"),
    [
        ("torch.save", Setup("ddp", model="llama"), "scheduler"),
        ("dcp", Setup("fsdp2"), "sched"),
        ("deepspeed", Setup("zero2"), "lr_scheduler"),
        pytest.param("verl", Setup("fsdp1", 3, "llama"), "lr_scheduler", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_another_tools(on_ranks, tmp_path, tool, setup, scheduler):
    state, _ = on_ranks(setup.ranks, save_with, tool, setup, tmp_path / "theirs")[0]
    check_state(weights := orchestrator.read(tmp_path / "theirs"), state)
    assert weights.state(scheduler)["_last_lr"] == [rate for rate, _ in state.rates]
    assert not (tmp_path / "theirs.tripped").exists()


def test_the_trainers_optimizer_is_named_by_the_config(run):
    trainer = make_trainer(transformers.Trainer, Setup("plain", 1, "gpt2"), run, max_steps=2)
    with patch.dict("os.environ"):
        trainer.train()
    weights = orchestrator.read(run)
    for name, parameter in trainer.model.named_parameters():
        assert_same(weights.optimizer_state(name), trainer.optimizer.state[parameter])
    assert weights.step == weights.state("trainer_state")["global_step"] == 2


@pytest.mark.parametrize(
    "trained",
    [lambda model: model[1].parameters(), lambda model: sorted(model.named_parameters())],
)
def test_state_by_position_is_not_guessed(tmp_path, trained):
    model = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(12)))
    optimizer = torch.optim.Adam(
        each[-1] if type(each) is tuple else each for each in trained(model)
    )
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="has no names.*fits (them )?both"):
        orchestrator.read(tmp_path / "a.pt").optimizer_state("1.weight")


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    model, run = nn.Module(), tmp_path_factory.mktemp("run")
    model.cube = nn.Parameter(torch.arange(60.0).view(3, 4, 5))
    with orchestrator.Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
    return model.cube.detach(), orchestrator.read(run).get_slice("cube")


BOUNDS = st.none() | st.integers(-6, 6)
PARTS = st.integers(-3, 2) | st.builds(slice, BOUNDS, BOUNDS, st.none() | st.integers(1, 3))


@given(st.lists(PARTS, max_size=3), st.none() | st.integers(0, 3))
def test_a_slice_is_that_of_the_tensor(cube, parts, dots):
    whole, slices = cube
    index = (*parts,) if dots is None else (*parts[:dots], ..., *parts[dots:])
    assert_same(slices[index], whole[index])


def test_only_what_is_asked_for_is_read_and_all_of_that_is_verified(run):
    with orchestrator.Checkpointer(run, model := nn.Embedding(4096, 1024)) as checkpoints:
        checkpoints.save(1)
    sizes, real = [], LocalPath.read_into
    with patch.object(LocalPath, "read_into", lambda *a: (sizes.append(len(a[2])), real(*a))):
        assert_same(orchestrator.read(run).get_slice("weight")[5:7], model.weight[5:7].detach())
    assert sum(sizes) < model.weight.nbytes / 10
    flip_byte(file := max(run.glob("*/*.safetensors"), key=lambda f: f.stat().st_size), 9 << 20)
    weights = orchestrator.read(run)
    assert_same(weights.get_slice("weight")[0], model.weight[0].detach())
    for read in (lambda: weights["weight"], lambda: dict(weights.items())):
        with pytest.raises(CheckpointError, match=f"{file.name} is damaged"):
            read()


def test_a_slice_of_a_torch_save_is_verified_too(tmp_path):
    torch.save({"weight": torch.ones(100, 100)}, file := tmp_path / "model.pt")
    flip_byte(file, 20_000)
    with pytest.raises(CheckpointError, match="fails its CRC"):
        orchestrator.read(file).get_slice("weight")[0]


@pytest.mark.parametrize("file", ["optimizer.pt", "common.pt"])
def test_the_state_beside_the_weights_is_verified_as_it_is_read(tmp_path, file):
    dcp.save(filled(1).state_dict(), checkpoint_id=tmp_path, no_dist=True)
    state, name = {"extra": (values := torch.arange(99.0))}, "optimizer"
    if file == "common.pt":
        (tmp_path / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
        state = {(name := "args"): state, "iteration": 7}
    torch.save(state, tmp_path / file)
    assert orchestrator.read(tmp_path).step == state.get("iteration")
    assert_same(orchestrator.read(tmp_path).state(name), {"extra": values})
    flip_byte(tmp_path / file, (tmp_path / file).read_bytes().index(values.numpy().tobytes()))
    with pytest.raises(CheckpointError, match=f"{file} is damaged"):
        orchestrator.read(tmp_path).state(name)


def test_a_prune_takes_nothing_from_an_open_checkpoint(run):
    save_steps(run, [1])
    weights = orchestrator.read(run)
    save_steps(run, [2], resume=True, keep_last=1)
    assert [each.step for each in orchestrator.list_checkpoints(run)] == [2]
    assert value_of(weights.values()) == 1


def test_one_of_several_models(run):
    with orchestrator.Checkpointer(run, {"actor": filled(1), "critic": filled(2)}) as checkpoints:
        checkpoints.save(1)
    assert value_of(orchestrator.read(run, "critic").values()) == 2
    with pytest.raises(CheckpointError, match="choose with model=: 'actor', 'critic'"):
        orchestrator.read(run)


def test_it_needs_neither_ray_nor_a_process_group(run):
    save_steps(run, [1])
    script = (
        "import sys, orchestrator, torch; dict(orchestrator.read(sys.argv[1]).items());"
        "assert 'ray' not in sys.modules and not torch.distributed.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", script, run], check=True)


def test_a_file_that_is_saved_over_is_not_read_as_the_old_one(tmp_path):
    torch.save({"a": torch.ones(9), "b": torch.ones(9)}, file := tmp_path / "last.ckpt")
    weights = orchestrator.read(file)
    assert weights["a"].sum() == 9
    torch.save({"a": torch.zeros(9), "b": torch.zeros(9)}, file)
    os.utime(file, (0, 0))  # the clock may be too coarse
    for name, fault in (("a", "has changed since"), ("b", "fails its CRC")):
        with pytest.raises(CheckpointError, match=fault):
            weights[name]
