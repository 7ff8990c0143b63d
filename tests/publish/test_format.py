"""Published weights are as docs/format.md says, and those of the fixture stay readable."""

import json
import struct
from urllib.parse import quote

import numpy as np
import safetensors.torch
import zstandard
from helpers import ROOT, assert_same, command, exported
from publishing import nudge, policy, read, weights_of

from orchestrator import Checkpointer, follow

FIXTURE = ROOT / "tests/fixtures/published-3"


def file_of(version, name):
    """Read a file by the manual's words alone."""
    stored = json.loads((version / "published.json").read_text())["published"]
    path = str(version / quote(name, safe=""))
    if stored["is_full"] or name in stored["replaced"]:
        return bytearray(open(f"{path}.whole", "rb").read())
    data = file_of(version.with_name(stored["base"]), name)
    if name in stored["patches"]:
        with open(f"{path}.zpatch", "rb") as patch:
            (count,) = struct.unpack("<Q", patch.read(8))
            for offset, length, words, size in struct.iter_unpack("<QIII", patch.read(20 * count)):
                change = patch.read(size)
                if not words:
                    data[offset : offset + length] = change
                    continue
                planes = np.frombuffer(zstandard.decompress(change), "u1").reshape(5, words)
                at = offset - 2
                for low, middle, high, first, second in planes.T.tolist():
                    at += 2 * (1 + low + (middle << 8) + (high << 16))
                    zigzag = first + (second << 8)
                    difference = -(zigzag + 1) // 2 if zigzag % 2 else zigzag // 2
                    (word,) = struct.unpack_from("<H", data, at)
                    struct.pack_into("<H", data, at, (word + difference) % 65536)
    return data


def test_a_version_can_be_read_without_this_package(run, dst):
    with Checkpointer(run, model := policy()) as checkpoints:
        for step in range(3):
            nudge(model, step)
            checkpoints.publish(step, dst)
    data = file_of(max(dst.glob("version-*")), "rank-00000-model.safetensors")
    shard = safetensors.torch.load(bytes(data))
    assert_same({name: shard[f"model/{name}"] for name in model.state_dict()}, weights_of(model))


def test_the_fixture_opens():
    expected = exported(FIXTURE / "exported")
    assert_same(read(FIXTURE / "weights"), expected)
    assert_same(dict(next(follow(FIXTURE / "weights"))), expected)
    assert "_patch is whole" in command("verify", FIXTURE / "weights").stdout
