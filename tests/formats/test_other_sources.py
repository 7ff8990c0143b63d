"""Files and folders as other tools write them, through `consolidate`, `verify` and `restore`."""

import argparse
import json
import os
import pickle
import zipfile

import pytest
import torch
import transformers
from foreign import Tripwire
from helpers import (
    assert_refused,
    assert_same,
    command,
    consolidate,
    exported,
    filled,
    flip_byte,
    value_of,
    warm_start,
)
from other_runs import save_with
from torch import nn
from training import Net, Setup

import orchestrator

GPT2 = Setup("plain", 1, "gpt2")


def save_bin(model, folder, shards=1, **options):
    """As transformers 4 did, through the same function of huggingface_hub."""
    from huggingface_hub import save_torch_state_dict

    model.config.save_pretrained(folder)
    if shards == 1:
        torch.save(model.state_dict(), folder / "pytorch_model.bin", **options)
    else:
        save_torch_state_dict(
            model.state_dict(), folder, safe_serialization=False, max_shard_size="8KB"
        )


@pytest.mark.parametrize(
    "options", [{}, {"shards": 4}, {"_use_new_zipfile_serialization": False}], ids=str
)
def test_a_bin_folder(tmp_path, run, options):
    save_bin(model := GPT2.plain_model(seed=1), folder := tmp_path / "theirs", **options)
    consolidate(folder, tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(loaded.state_dict(), model.state_dict())
    assert_same(warm_start(run, GPT2.plain_model(seed=2), folder).state_dict(), model.state_dict())
    file = sorted(folder.glob("*.bin"))[-1]
    os.truncate(file, file.stat().st_size - 30)
    assert_refused(command("verify", folder), file.name, "cut short")
    if "shards" in options:
        file.unlink()
        assert_refused(command("consolidate", folder, tmp_path / "out"), file.name, "missing")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net.state_dict(),
        lambda net: net,
        lambda net: {
            "state_dict": nn.DataParallel(net).state_dict(),
            "ema": filled(1).state_dict(),
        },
        lambda net: {"net": net, "args": argparse.Namespace(lr=1), "losses": [0.5] * 1000},
    ],
)
@pytest.mark.parametrize("name", ["best.pth.tar", "checkpoint"])
def test_one_file(tmp_path, run, wrap, name):
    torch.save(wrap(net := Net(0.0)), file := tmp_path / name)
    consolidate(file, tmp_path / "out")
    assert_same(exported(tmp_path / "out"), dict(net.state_dict()))
    assert_same(warm_start(run, Net(0.0), file).state_dict(), net.state_dict())
    flip_byte(file, file.read_bytes().index(net.six.detach().numpy().tobytes()))
    assert_refused(command("consolidate", file, tmp_path / "out"), name, "CRC")


@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_runs(tmp_path, is_zip):
    state = {"model": filled(1).state_dict(), "mine": Tripwire(tmp_path / "tripped")}
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    weights = orchestrator.read(tmp_path / "a.pt")
    assert value_of(weights.values()) == 1
    assert weights.state("mine").class_name.endswith("open")
    assert not (tmp_path / "tripped").exists()


def test_values_that_multiply_or_contain_themselves_are_refused(tmp_path):
    laughs, circle = [0] * 10, []
    for _ in range(30):
        laughs = [laughs] * 10
    circle.append(circle)
    for value in (laughs, circle):
        with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
            archive.writestr("a/data.pkl", pickle.dumps({"x": value}))
        assert_refused(command("inspect", tmp_path / "a.pt"), "limit")


def test_a_folder_of_files_means_the_newest_if_they_are_a_series(tmp_path):
    for step in (9, 10):
        torch.save(
            filled(step).state_dict(), tmp_path / f"epoch=0-step={step}-loss={1 / step:.2f}.ckpt"
        )
    assert value_of(orchestrator.read(tmp_path).values()) == 10
    torch.save(filled(3).state_dict(), tmp_path / "best.pt")
    assert_refused(command("inspect", tmp_path), "'best.pt'", "Name the file")


@pytest.mark.slow
def test_verl(on_ranks, tmp_path):
    setup = Setup("fsdp2", 3, "llama")
    state, _ = on_ranks(3, save_with, "verl", setup, folder := tmp_path / "theirs")[0]
    (folder / "global_step_3/actor").mkdir(parents=True)  # a save that is under way
    consolidate(folder, tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same(dict(loaded.state_dict()), state.weights)
    assert json.loads(command("inspect", folder, "--json").stdout)["step"] == 2
    first, second, _ = sorted(folder.glob("*/actor/model_*"))
    assert_refused(command("inspect", first), "one part of a checkpoint")
    next(folder.glob("*/actor/optim*rank_2.pt")).unlink()
    assert_refused(command("verify", folder), "optim_world_size_3_rank_2.pt is missing")
    second.write_bytes(first.read_bytes())
    assert_refused(command("inspect", folder), "is not whole")
    second.unlink()
    assert_refused(command("inspect", folder), second.name, "missing")
