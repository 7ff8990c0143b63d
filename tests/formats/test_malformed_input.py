"""A malformed checkpoint is refused quickly, or gives the right tensors. Seeds are fixed."""

import json
import os
import pickle
import random
import shutil
import zipfile
import zlib
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import ROOT, assert_refused, assert_same, command
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, load_file, save_file

from orchestrator import Checkpointer
from orchestrator.errors import CheckpointError, DamageError, parsing
from orchestrator.export.layout import ExportOptions, lay_out
from orchestrator.export.opening import open_source
from orchestrator.formats.containers import pickles
from orchestrator.formats.containers.crc import ZipRecord
from orchestrator.formats.containers.torch_zip import Archive
from orchestrator.formats.ours.shard import checksum
from orchestrator.formats.source import select
from orchestrator.storage import locate
from orchestrator.tensors import devices
from orchestrator.tensors.regions import Box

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
    record = ZipRecord(locate(file), "x", lambda: 3, len(data), zlib.crc32(data) ^ damaged, set())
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


def damage(file, rng):
    """As a disk would. Half of the time in the first bytes, where the headers are."""
    data = file.read_bytes()
    head = rng.choice([400, len(data)])
    file.write_bytes(mutate(data[:head], rng) + data[head:])


def forge(file, rng):
    """Checksums are made to fit again, or the parsers behind them would never be reached."""
    if file.suffix in (".pt", ".pth"):
        with zipfile.ZipFile(file) as archive:
            records = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in records.items():
                archive.writestr(name, mutate(data, rng) if name.endswith("data.pkl") else data)
        return
    damage(file, rng)
    manifest = file.with_name("manifest.json")
    if manifest.exists():
        data, text = file.read_bytes(), manifest.read_bytes()
        if file.name == "tensors.json":
            old = json.dumps(json.loads(text)["files"][file.name])
            text = text.replace(old.encode(), json.dumps([len(data), checksum(data)]).encode())
        manifest.write_bytes(text[:14] + checksum(text[32:]).encode() + text[30:])


def small_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))


def make_source(kind, folder):
    if kind == "ours":
        with Checkpointer(folder, small_model()) as checkpoints:
            return Path(checkpoints.save(1).wait())
    if kind == "dcp":
        dcp.save({"model": small_model().state_dict(), "step": 3}, checkpoint_id=folder)
        return folder
    if kind == "dcp-hf":
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        dcp.save(small_model().state_dict(), storage_writer=writer)
        return folder
    if kind == "safetensors":
        folder.mkdir()
        save_file(
            {"a": torch.arange(6.0).view(2, 3), "b": torch.tensor(7.0)},
            folder / "model-00001-of-00001.safetensors",
        )
        index = {"weight_map": dict.fromkeys("ab", "model-00001-of-00001.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder
    return shutil.copytree(ROOT / "tests/fixtures/foreign" / kind, folder)


def consolidated(folder):
    """The tensors that `consolidate` would write, as the safetensors library reads them."""
    source, tensors = open_source(locate(folder)), {}
    export = lay_out(select(source, None), ExportOptions())
    for name, chunks in export.share(0, 1, workers=1).items():
        data = b"".join(map(bytes, chunks))
        tensors |= load(data) if name.endswith(".safetensors") else {}
    source.verify_reads()
    source.verify_rest()
    return tensors


def survivors(folder, change, read=consolidated):
    """Changes one file in each round. Yields what is read in those that are not refused."""
    originals = {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}
    refused = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        change(file := rng.choice(list(originals)), rng)
        try:
            tensors = read(folder)
        except CheckpointError:
            refused += 1
        else:
            print(f"seed {seed} changed {file.name}")
            yield file, tensors
        for file, data in originals.items():
            file.write_bytes(data)
    assert ROUNDS / 4 < refused < ROUNDS, "the rounds should have both endings"


@pytest.mark.parametrize(
    ("kind", "change"),
    [("ours", forge), *((kind, damage) for kind in ("ours", "dcp", "zero2", "zero3", "xla-fsdp"))],
)
def test_a_format_with_checksums_is_refused_or_gives_what_was_saved(tmp_path, kind, change):
    folder = make_source(kind, tmp_path / "source")
    saved = dict(small_model().state_dict()) if kind in ("ours", "dcp") else consolidated(folder)
    for _, tensors in survivors(folder, change):
        assert_same(tensors, saved)


@pytest.mark.parametrize("kind", ["safetensors", "dcp-hf"])
def test_a_format_without_them_is_refused_or_gives_what_its_library_reads(tmp_path, kind):
    folder = make_source(kind, tmp_path / "source")
    (file,) = folder.glob("*.safetensors")
    for _, tensors in survivors(folder, damage):
        assert_same(tensors, load_file(file))


def read_archive(folder):
    archive = Archive(locate(folder / "state.pt"), set())
    with parsing("the file"):
        found = {name: archive.tensor(node) for name, node in archive.root.items()}
        stored = {name: tensor.stored(name) for name, tensor in found.items() if tensor}
    return {name: devices.load(tensor, Box.whole(tensor.shape)) for name, tensor in stored.items()}


def test_a_forged_pickle_is_refused_or_gives_what_torch_reads(tmp_path):
    """With its CRC made to fit, it may well describe other tensors than were saved."""
    grid, compared = torch.arange(24.0).view(4, 6), 0
    views = {"whole": grid, "turned": grid.t(), "part": grid[1:, ::2], "count": torch.arange(5)}
    torch.save(views, tmp_path / "state.pt")
    for file, tensors in survivors(tmp_path, forge, read_archive):
        try:
            expected = torch.load(file, weights_only=True)
        except Exception:
            continue  # torch minds more than tensors, such as the names of devices
        assert_same(tensors, {n: t for n, t in expected.items() if isinstance(t, torch.Tensor)})
        compared += 1
    assert compared


@pytest.mark.parametrize("kind", ["zero2", "zero3", "xla-fsdp"])
def test_forged_descriptions_of_shards_never_give_values_that_were_not_saved(tmp_path, kind):
    folder = make_source(kind, tmp_path / "source")
    stored = set()
    for file in folder.rglob("*.pt*"):
        with zipfile.ZipFile(file) as archive:
            records = [archive.read(name) for name in archive.namelist() if "/data/" in name]
        stored.update(*map(words_of, records))
    for _, tensors in survivors(folder, forge):
        for name, tensor in tensors.items():
            assert words_of(tensor.numpy().tobytes()) <= stored, name


def words_of(data):
    return {data[at : at + 4] for at in range(0, len(data), 4)}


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
