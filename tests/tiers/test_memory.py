"""The memory tier of one node."""

import pytest

from orchestrator import CheckpointError
from orchestrator.tiers.memory import MemoryTier, SnapshotId

OLD, NEW = SnapshotId("run", 0, 0, 1), SnapshotId("run", 0, 0, 2)


def with_room_for(size):
    memory = MemoryTier(lambda: size - memory.size(0, 0))
    memory.file(OLD, "rank-0").write([bytes(100)])
    return memory


def test_a_copy_arrives_beside_the_last_if_there_is_room():
    memory = with_room_for(200)
    memory.file(NEW, "rank-0").write([b"x" * 100])
    assert memory.file(OLD, "rank-0").read() == bytes(100)
    memory.trim(NEW)
    assert memory.holdings() == {NEW: ["rank-0"]} and memory.size(0, 0) == 100


@pytest.mark.parametrize("name", ["rank-0", "rank-1"])
def test_without_room_for_both_it_takes_the_place_of_the_last(name):
    memory = with_room_for(150)
    memory.file(NEW, name).write([b"x" * 100])
    assert memory.file(NEW, name).read() == b"x" * 100
    assert memory.holdings() == {NEW: [name]}


def test_memory_that_is_being_filled_is_not_promised_twice():
    memory = MemoryTier(lambda: 150)
    with memory.filling(NEW, "rank-0", 100):
        assert not memory.holdings()
        with pytest.raises(CheckpointError, match="needs 100 B of memory, but 50 B is free"):
            memory.file(NEW, "rank-1").write([bytes(100)])
