"""`verify` never calls whole what it could not check, or damaged what is valid."""

import json
import os
import shutil

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    assert_refused,
    assert_same,
    command,
    consolidate,
    exported,
    filled,
    flip_byte,
    value_of,
)
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.serialization import config
from training import Setup, Training

from orchestrator import Checkpointer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def unchecked(source):
    report = json.loads(command("verify", source, "--json").stdout)
    assert report["ok"], report
    assert ("is whole" in command("verify", source).stdout) == (not report["unchecked"])
    return " ".join(report["unchecked"])


def test_torch_save_without_crcs_is_unchecked(tmp_path):
    dcp.save(filled(1).state_dict(), checkpoint_id=tmp_path / "with", no_dist=True)
    with config.patch({"save.compute_crc32": False}):
        dcp.save(filled(1).state_dict(), checkpoint_id=tmp_path / "without", no_dist=True)
        torch.save(filled(1).state_dict(), tmp_path / "optimizer.pt")
    assert not unchecked(tmp_path / "with")
    assert "CRCs turned off" in unchecked(tmp_path / "without")
    assert "CRCs turned off" in consolidate(tmp_path / "without", tmp_path / "out")
    (tmp_path / "optimizer.pt").rename(tmp_path / "with/optimizer.pt")
    assert "'optimizer.pt'" in unchecked(tmp_path / "with")


@pytest.fixture(scope="module")
def accelerates_state(tmp_path_factory):
    accelerator, models = accelerate.Accelerator(cpu=True), [filled(1), filled(2)]
    accelerator.prepare(*models, torch.optim.SGD(models[0].parameters()))
    accelerator.save_state(folder := tmp_path_factory.mktemp("state"))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return folder


@pytest.mark.parametrize("file", ["model_1.safetensors", "optimizer.bin", "random_states_0.pkl"])
def test_every_file_of_accelerates_state_is_checked(accelerates_state, tmp_path, file):
    state = shutil.copytree(accelerates_state, tmp_path / "state")
    assert unchecked(state) == "flipped bytes, or shards from another step"
    assert "'model_1'" in consolidate(state, tmp_path / "first")
    consolidate(state, tmp_path / "second", "--select", "model_1")
    assert [value_of(exported(tmp_path / n).values()) for n in ("first", "second")] == [1, 2]
    if file == "optimizer.bin":
        flip_byte(state / file, 100)
    else:
        os.truncate(state / file, 100)
    assert_refused(command("verify", state), file)


def save_dcp(setup, folder, use_collectives, serialization):
    training = Training(setup, seed=1)
    training.step(1)
    model, optimizer = get_state_dict(training.model, training.optimizer)
    model = {name: tensor.clone() for name, tensor in model.items()}
    writer = dcp.FileSystemWriter(folder, serialization_format=serialization)
    state = {"model": model, "optimizer": optimizer}
    dcp.save(state, storage_writer=writer, use_collectives=use_collectives)
    return training.full_state().weights


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    "how",
    [
        (False, SerializationFormat.TORCH_SAVE),
        (True, SerializationFormat.SAFETENSORS),
        (False, SerializationFormat.SAFETENSORS),
    ],
    ids=str,
)
def test_dcp_in_its_other_forms(on_ranks, tmp_path, engine, how):
    weights, _ = on_ranks(2, save_dcp, Setup(engine), source := tmp_path / "source", *how)
    assert ("flipped bytes" in unchecked(source)) == (how[1] is SerializationFormat.SAFETENSORS)
    consolidate(source, tmp_path / "out")
    assert_same(exported(tmp_path / "out"), weights)
    os.truncate(file := source / "__1_0.distcp", file.stat().st_size - 3)
    assert_refused(command("verify", source), file.name)
    if not how[0]:
        (source / "__1.metadata").unlink()
        assert_refused(command("verify", source), "__1.metadata is missing")


NARROW = [
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
]


@pytest.mark.parametrize("dtype", NARROW)
def test_fp8_and_fp4(run, tmp_path, dtype):
    raw = torch.arange(256, dtype=torch.uint8).view(4, 64)
    (model := filled(1)).register_buffer("packed", raw.view(getattr(torch, dtype)))
    save_file(model.state_dict(), tmp_path / "in.safetensors")
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp", no_dist=True)
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
    for source in (tmp_path / "in.safetensors", tmp_path / "dcp", run):
        assert command("verify", source).exit_code == 0
        assert command("diff", source, run).exit_code == 0
        consolidate(source, tmp_path / "out", "--dtype", "bf16")
        packed = load_file(tmp_path / "out/model.safetensors")["packed"]
        assert packed.dtype == model.packed.dtype
        assert_same(packed.view(torch.uint8), raw)
