"""Malformed checkpoints end in a CheckpointError, quickly. Fuzzed with fixed seeds."""

import json
import os
import pickle
import random
import shutil
import zipfile
import zlib
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import ROOT, assert_refused, command, filled, save_steps
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from orchestrator.errors import CheckpointError, DamageError
from orchestrator.export.layout import ExportOptions, lay_out
from orchestrator.formats.containers import pickles
from orchestrator.formats.containers.crc import Record
from orchestrator.formats.detect import open_source
from orchestrator.formats.ours.shard import checksum
from orchestrator.storage import locate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 250))

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=12,
)


@given(values, st.sampled_from([1, 2, 4, 5]))
def test_plain_data_parses_as_pickle_does(value, protocol):
    assert pickles.parse(pickle.dumps(value, protocol)) == value


@given(
    st.binary(max_size=300),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 99))),
    st.booleans(),
)
def test_a_crc_is_checked_from_reads_in_any_order(tmp_path_factory, data, reads, damaged):
    file = tmp_path_factory.getbasetemp() / "record"
    file.write_bytes(b"pad" + data)
    record = Record(locate(file), "x", 3, len(data), zlib.crc32(data) ^ damaged)
    for start, length in reads:
        if start + length <= len(data):
            record.read(start, memoryview(bytearray(length)))
    with pytest.raises(DamageError) if damaged else nullcontext():
        record.verify_reads()


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 0, 4])] = rng.choice(
            [
                bytes([rng.randrange(256)]),
                bytes([data[at] ^ 1]),
                data[other : other + 3],
                b"\xff" * 4,
                b"9",
                b"0",
            ]
        )
    return bytes(data)


def mutate_file(file, rng):
    """Checksums are made to fit again, or the parsers behind them would never be reached."""
    if file.suffix in (".pt", ".pth") and rng.random() < 0.8:
        with zipfile.ZipFile(file) as archive:
            records = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in records.items():
                archive.writestr(name, mutate(data, rng) if name.endswith("data.pkl") else data)
        return
    data = file.read_bytes()
    head = 400 if file.suffix == ".safetensors" else len(data)
    file.write_bytes(data := mutate(data[:head], rng) + data[head:])
    manifest = file.with_name("manifest.json")
    if manifest.exists():
        text = manifest.read_bytes()
        if file.name == "tensors.json":
            old = json.dumps(json.loads(text)["files"][file.name])
            text = text.replace(old.encode(), json.dumps([len(data), checksum(data)]).encode())
        manifest.write_bytes(text[:14] + checksum(text[32:]).encode() + text[30:])


def make_source(kind, folder):
    if kind == "ours":
        return save_steps(folder, [1])[0]
    if kind == "dcp":
        dcp.save({"model": filled(1, layers=1).state_dict(), "step": 3}, checkpoint_id=folder)
        return folder
    if kind == "dcp-hf":
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(filled(1).state_dict(), storage_writer=writer)
        return folder
    if kind == "safetensors":
        folder.mkdir()
        save_file(
            {"a": torch.ones(2, 3), "b": torch.ones(())},
            folder / "model-00001-of-00001.safetensors",
        )
        index = {"weight_map": dict.fromkeys("ab", "model-00001-of-00001.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder
    return shutil.copytree(ROOT / "tests/fixtures/foreign" / kind, folder)


@pytest.mark.parametrize(
    "kind", ["ours", "dcp", "dcp-hf", "safetensors", "zero2", "zero3", "xla-fsdp"]
)
def test_fuzzed_files_are_read_or_refused(tmp_path, kind):
    folder = make_source(kind, tmp_path / "source")
    originals = {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}
    refused = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        mutate_file(rng.choice(list(originals)), rng)
        try:
            source = open_source(locate(folder))
            for model in source.models.values():
                for chunks in lay_out(model, ExportOptions()).share(0, 1, workers=1).values():
                    sum(map(len, chunks))
            source.verify_rest()
        except CheckpointError:
            refused += 1
        for file, data in originals.items():
            file.write_bytes(data)
    assert refused > ROUNDS / 4


def safetensors_with(folder, header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)


def test_limits(tmp_path):
    (tmp_path / "model.safetensors").write_bytes((1 << 40).to_bytes(8, "little") + b"{}")
    assert_refused(command("inspect", tmp_path), "model.safetensors", "claims")
    safetensors_with(tmp_path, b"[" * 1_000_000)
    assert_refused(command("inspect", tmp_path), "RecursionError")
    safetensors_with(tmp_path, {"x": {"dtype": "U8", "shape": [0] * 17, "data_offsets": [0, 0]}})
    assert_refused(command("inspect", tmp_path), "16 dimensions")


def test_a_pickle_of_nested_keys_is_neither_hashed_nor_walked(tmp_path):
    bomb = b"\x80\x02})" + b"2\x86" * 200_000 + b"Ns."  # a key that doubles 200,000 times
    (tmp_path / ".metadata").write_bytes(bomb)
    assert_refused(command("inspect", tmp_path), ".metadata is malformed")


def test_file_names_cannot_lead_out_of_the_folder(tmp_path):
    folder = make_source("dcp", tmp_path / "dcp")
    metadata = (folder / ".metadata").read_bytes()
    (folder / "__0_0.distcp").rename(tmp_path / "_0.distcp")
    (folder / ".metadata").write_bytes(metadata.replace(b"__0_0.distcp", b"../_0.distcp"))
    assert_refused(command("consolidate", folder, tmp_path / "out"), "leads out")
    (folder / "latest").write_text("../dcp")
    assert_refused(command("consolidate", folder, tmp_path / "out"), "leads out")
    index = make_source("safetensors", tmp_path / "hf") / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"weight_map": {"a": str(index.with_name("model-00001-of-00001.safetensors"))}})
    )
    assert_refused(command("consolidate", index.parent, tmp_path / "out"), "leads out")
