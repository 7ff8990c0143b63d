"""Our format, read by other means than our reader, and damaged in every file."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from helpers import (
    ROOT,
    assert_refused,
    assert_same,
    command,
    exported,
    filled,
    flip_byte,
    save_steps,
    value_of,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from training import Setup, Training

import orchestrator
from orchestrator.errors import CheckpointError, DamageError
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.shard import BLOCK_BYTES
from orchestrator.storage import locate

FIXTURES = ROOT / "tests/fixtures"


def test_checksums_are_as_the_format_page_says(run):
    (folder,) = save_steps(run, [7])
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(text[32:])
    for name, (size, checksum) in manifest["files"].items():
        data = (folder / name).read_bytes()
        assert (len(data), xxhash.xxh3_64_hexdigest(data)) == (size, checksum)
    for name, (size, checksum) in manifest["shards"].items():
        data = (folder / name).read_bytes()
        table = load_file(folder / name)["__checksums__"].numpy().tobytes()
        header = data[: 8 + int.from_bytes(data[:8], "little")]
        assert (len(data), xxhash.xxh3_64_hexdigest(header + table)) == (size, checksum)
    shard = load_file(folder / "rank-00000-model.safetensors")
    first = xxhash.xxh3_64_digest(shard["model/0.weight"].numpy().tobytes())
    assert shard["__checksums__"][0].numpy().tobytes() == first
    assert set(os.listdir(folder)) == {
        "manifest.json",
        ".orchestrator-attempt",
        *manifest["files"],
        *manifest["shards"],
    }


def test_a_flip_of_any_byte_is_caught(run):
    (folder,) = save_steps(run, [7])
    for file in sorted(set(folder.iterdir()) - {folder / ".orchestrator-attempt"}):
        size = file.stat().st_size
        for position in {*range(0, size, 37), *range(max(size - 60, 0), size)}:
            flip_byte(file, position)
            with pytest.raises(CheckpointError, match=file.name):
                source = Checkpoint(locate(folder)).as_source()
                source.verify_rest()
                for tensor in source.tensors.values():
                    orchestrator.tensors.pieces.read_raw(
                        tensor, orchestrator.tensors.regions.Box.whole(tensor.shape)
                    )
            flip_byte(file, position)


@pytest.fixture(scope="module")
def large_shard(tmp_path_factory):
    model = torch.nn.Module()
    model.register_buffer("x", torch.randint(256, (3 * BLOCK_BYTES + 5,), dtype=torch.uint8))
    with orchestrator.Checkpointer(tmp_path_factory.mktemp("run"), model) as checkpoints:
        folder = checkpoints.save(1).wait()
    return Checkpoint(locate(folder)).shard(
        "rank-00000-model.safetensors"
    ), model.x.numpy().tobytes()


near_block_edges = st.builds(
    lambda n, d: n * BLOCK_BYTES + d, st.integers(0, 3), st.integers(-2, 5)
)


@given(near_block_edges, near_block_edges)
def test_any_range_reads_across_blocks(large_shard, one, other):
    reader, data = large_shard
    start, stop = sorted((max(one, 0), max(other, 0)))
    out = bytearray(stop - start)
    reader.read("model/x", start, memoryview(out))
    assert out == data[start:stop]


def test_a_newer_format_is_refused_and_not_passed_over(run):
    _, newest = save_steps(run, [1, 2])
    manifest = json.loads((newest / "manifest.json").read_text())
    (newest / "manifest.json").write_text(json.dumps(manifest | {"version": 4}))
    with orchestrator.Checkpointer(run, filled(0)) as checkpoints:
        with pytest.raises(CheckpointError, match="format version 4.*Upgrade"):
            checkpoints.restore()


@pytest.mark.parametrize("name", ["../x", "/etc/passwd", "a/../../x", "a\\b", "", "a\0"])
def test_a_file_name_cannot_lead_out_of_its_folder(tmp_path, name):
    with pytest.raises(DamageError, match="leads out"):
        locate(tmp_path) / name


@pytest.mark.filterwarnings("ignore:.*number of ranks has changed")
@pytest.mark.parametrize(
    "name", ["format-1/zero3", "format-1/fsdp2-tp", "format-2/zero3", "format-3/fsdp2"]
)
def test_each_version_still_opens(tmp_path, name):
    """Never write these again. The expected tensors came from the live model."""
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    expected = load_file(Path(run) / "expected.safetensors")
    training = Training(Setup("plain", 1), seed=5)
    with training.checkpointer(run) as checkpoints:
        assert checkpoints.restore() == 2
    state = training.full_state()
    assert_same(state.weights | state.optimizer, expected)
    assert training.scheduler.last_epoch == 2
    assert command("consolidate", run, tmp_path / "out").exit_code == 0
    assert_same(exported(tmp_path / "out"), state.weights)


def test_version_1_with_weights_in_its_adapter_still_opens(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1/lora", tmp_path / "run")
    training = Training(Setup("plain", 1, model="llama", peft="lora"), seed=5)
    with training.checkpointer(run) as checkpoints:
        assert checkpoints.restore() == 2
    state = training.full_state()
    assert_same(state.weights | state.optimizer, load_file(run / "expected.safetensors"))


@pytest.mark.parametrize("name", ["list", "consolidate"])
def test_a_missing_empty_or_foreign_path_gives_one_line(tmp_path, name):
    rest = [tmp_path / "out"] if name == "consolidate" else []
    source = tmp_path / "source"
    assert_refused(command(name, source, *rest), source, "does not exist")
    source.mkdir()
    assert_refused(command(name, source, *rest), source, "is empty")
    (source / "notes.txt").write_text("mine")
    assert_refused(command(name, source, *rest), source, "holds no checkpoint")
    assert_refused(command(name, source / "notes.txt", *rest), "notes.txt")
    (source / "manifest.json").write_text('{"name": "a web app"}')
    assert_refused(command(name, source, *rest), source)
    assert_refused(command(name, "", *rest), "empty")
    assert not (tmp_path / "out").exists()


def test_a_uri_that_went_through_pathlib_is_still_a_uri():
    assert str(locate(Path("s3://bucket/run/") / "x")) == "s3://bucket/run/x"


class Counting(torch.nn.Linear):
    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("version", [1, 2])
def test_extra_state_of_each_version_still_opens(tmp_path, version):
    run = shutil.copytree(FIXTURES / f"format-{version}/extra-state", tmp_path / "run")
    model = torch.nn.Sequential(Counting(1, 1), Counting(1, 1))
    with orchestrator.Checkpointer(run, model) as checkpoints:
        assert checkpoints.restore(weights_only=True) == 2
    assert [layer.calls for layer in model] == [5, 6]
    assert value_of(model.parameters()) == 3
