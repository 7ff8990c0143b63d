"""The coding of patches, and the reader of ones that are damaged or made to do harm."""

import os
import random
import struct
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from publishing import nudge, policy, read

from orchestrator import Checkpointer, CheckpointError, follow
from orchestrator.errors import DamageError
from orchestrator.formats.ours.shard import FileDigest, checksum
from orchestrator.formats.published import patch
from orchestrator.formats.published.chain import Link
from orchestrator.formats.published.patch import FRAME_BYTES, Change, Patch
from orchestrator.storage import locate

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))


def pair(size, share, seed):
    generator = np.random.default_rng(seed)
    old = generator.integers(256, size=size, dtype=np.uint8)
    noise = generator.integers(256, size=size, dtype=np.uint8)
    return old, np.where(generator.random(size) < share, noise, old)


def made(old, new, cut=0):
    copy = old.copy()
    ranges = [*patch.ranges(0, cut), *patch.ranges(cut, len(new))]
    changes = [patch.update(copy[a:b], new[a:b], a) for a, b in ranges]
    assert np.array_equal(copy, new)
    return b"".join(patch.encode([*filter(None, changes)]))


def applied(data, old):
    parsed, result = Patch("the patch", data, len(old)), old.copy()
    for index, start in enumerate(range(0, len(old), FRAME_BYTES)):
        parsed.apply(index, result[start : start + FRAME_BYTES])
    return result


@given(st.integers(1, 3000), st.sampled_from([0, 0.002, 0.05, 0.3, 1]), st.floats(0, 1))
def test_a_patch_gives_the_new_bytes(size, share, cut):
    old, new = pair(size, share, size)
    assert np.array_equal(applied(made(old, new, int(cut * size)), old), new)


def test_changes_at_the_ends_of_frames():
    old = np.zeros(2 * FRAME_BYTES + 3, np.uint8)
    new = old.copy()
    new[[FRAME_BYTES - 1, FRAME_BYTES, -2, -1]] = 0x80
    assert np.array_equal(applied(made(old, new), old), new)


def within_a_cap(read):
    """Give what `read` raised, if anything."""
    tracemalloc.start()
    try:
        read()
    except DamageError as error:
        return str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1 << 20


def test_a_mutated_patch_is_refused_or_stays_within_the_file():
    old, new = pair(20_000, 0.02, 0)
    sound, chance, refused = made(old, new, 7001), random.Random(0), 0
    for _ in range(20 * ROUNDS):
        data = bytearray(sound)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(chance.choice([100, len(data)]))
            data[at : at + 1] = chance.choice(
                [b"", b"\xff", b"\0", chance.randbytes(1), b"\xff" * 4]
            )
        fault = within_a_cap(lambda data=data: applied(bytes(data), old))
        assert fault is None or fault.startswith("the patch is")
        refused += bool(fault)
    assert refused > 10 * ROUNDS


def bomb(**options):
    return zstandard.ZstdCompressor(**options).compress(bytes(1 << 26))


def one(*change):
    return b"".join(patch.encode([Change(*change)]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"",
        lambda: struct.pack("<Q", 1 << 60),
        lambda: one(0, 1000, 10, bomb()),
        lambda: one(0, 1000, 10, bomb(write_content_size=False)),
        lambda: one(0, 1000, (1 << 26) // 5, bomb()),
        lambda: one(0, 1000, 10, zstandard.compress(b"\xff" * 50)),
        lambda: one(1 << 63, 4, 0, b"abcd"),
        lambda: one(0, 1 << 31, 0, b"abcd"),
        lambda: one(0, 4, 0, b"abcd") + b"more",
        lambda: b"".join(patch.encode([Change(0, 4, 0, b"abcd")] * 2)),
    ],
)
def test_a_patch_that_claims_too_much_is_refused(make):
    data = make()
    assert within_a_cap(lambda: applied(data, np.zeros(20_000, np.uint8)))


@pytest.fixture
def version(run, dst):
    with Checkpointer(run, model := policy()) as checkpoints:
        checkpoints.publish(1, dst)
        nudge(model, 1)
        return Path(checkpoints.publish(2, dst).wait())


def forge(version, **fields):
    """Change the manifest, and keep its own checksum right."""
    link = Link.read(locate(version))
    manifest = replace(link.manifest, published=link.published._replace(**fields))
    (version / "published.json").write_bytes(manifest.encode())


def assert_refused_by_all(dst, words):
    for reader in (lambda: read(dst), lambda: next(follow(dst))):
        with pytest.raises(CheckpointError, match=words):
            reader()


def test_an_oversized_patch_is_refused_unread(version, dst):
    os.truncate(file := next(version.glob("*.zpatch")), 1 << 40)
    forge(version, patches={file.stem: FileDigest(1 << 40, "")})
    assert_refused_by_all(dst, f"{file.name} is larger than")


def test_a_well_formed_patch_with_another_result_is_refused(version, dst):
    (file := next(version.glob("*.zpatch"))).write_bytes(data := one(5000, 4, 0, b"abcd"))
    forge(version, patches={file.stem: FileDigest(len(data), checksum(data))})
    assert_refused_by_all(dst, "fails its checksum|is not the file that was committed")


@pytest.mark.parametrize("base", ["itself", "../run", None])
def test_bases_that_lead_nowhere_are_refused(version, dst, base):
    forge(version, base=version.name if base == "itself" else base)
    assert_refused_by_all(dst, "lead to no full version|describes no published version")
