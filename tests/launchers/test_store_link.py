"""The link over torch.distributed's store. The fault tests in control/ run on it too."""

import logging
import os
import queue
from unittest.mock import patch

import pytest
import torch.distributed as dist
from helpers import NODES, exported, filled, on_a_store, restored_value, steps_of, value_of

from orchestrator import Checkpointer, CheckpointError
from orchestrator.launchers.mailboxes import Mailboxes
from orchestrator.launchers.rendezvous import Member, meet
from orchestrator.util.threads import spawn


def tcp_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


@pytest.fixture(params=["tcp", "file"])
def connect(request, tmp_path):
    server = tcp_store() if request.param == "tcp" else dist.FileStore(str(tmp_path / "store"))
    return lambda: dist.PrefixStore("group", server.clone())


def test_jobs_that_follow_one_another_on_one_store_save_and_restore(connect, run, tmp_path):
    def save(rank):
        with Checkpointer(run, filled(7)) as checkpoints:
            checkpoints.save(7, export=tmp_path / "out")

    assert on_a_store(3, save, NODES, connect=connect) == [None] * 3
    assert on_a_store(3, lambda rank: restored_value(run), connect=connect) == [(7, 7)] * 3
    assert value_of(exported(tmp_path / "out").values()) == 7


def test_the_programs_logging_is_left_alone_and_gets_each_saves_line(run, caplog):
    def save(rank):
        with Checkpointer(run, filled(7)) as checkpoints:
            checkpoints.save(7)

    with caplog.at_level("INFO"):
        assert on_a_store(2, save) == [None] * 2
    log = logging.getLogger("orchestrator")
    assert (log.level, log.handlers, log.propagate) == (logging.NOTSET, [], True)
    assert caplog.text.count("step 7: ") == 1


def test_letters_arrive_whole_and_in_order_and_leave_nothing_behind():
    store, received = tcp_store(), queue.SimpleQueue()
    ends = [Mailboxes(store, "job", rank, lambda *got: received.put(got)) for rank in range(3)]
    letters = [*range(100), os.urandom(9 << 20), "last"]  # more than a store takes as one value
    for letter in letters:
        for end in ends[1:]:
            end.post(0, letter)
    got = [received.get(timeout=30) for _ in range(2 * len(letters))]
    for end in ends:
        end.close(30)
    for rank in (1, 2):
        assert [letter for sender, letter in got if sender == rank] == letters
    assert store.num_keys() < 10


def test_a_rank_that_comes_before_rank_0_does_not_join_the_last_attempt(connect):
    def attempt():
        members = [Member.here(), Member.here()]
        early = spawn(lambda: meet(connect(), 1, 2, members[1], 30))
        with pytest.raises(TimeoutError):
            early.result(0.2)
        meeting = meet(connect(), 0, 2, members[0], 30)
        assert early.result(30) == meeting and list(meeting.members) == members
        return meeting.name

    assert attempt() != attempt()


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_opens_no_checkpointer_is_named(absent):
    store = tcp_store()
    meetings = [
        spawn(lambda rank=rank: meet(store.clone(), rank, 3, Member.here(), 0.7))
        for rank in {0, 1, 2} - {absent}
    ]
    for meeting in meetings:
        with pytest.raises(CheckpointError, match=f"^rank {absent} did not open a Checkpointer"):
            meeting.result(30)


def test_rank_0_may_leave_as_soon_as_its_own_save_has_ended(run):
    def train(rank):
        with Checkpointer(run, filled(1)) as checkpoints:
            handle = checkpoints.save(1)
            return handle.wait() if rank else None

    _, second, third = on_a_store(3, train, NODES)
    assert second == third and steps_of(run) == [1]


def test_a_rank_0_that_raises_fails_the_others_at_once(run):
    def train(rank):
        with Checkpointer(run, filled(1), timeout=1000) as checkpoints:
            assert rank, "bad batch"
            checkpoints.save(1)

    for error in map(str, on_a_store(3, train, NODES, timeout=1000)[1:]):
        assert "rank 0 (on alpha)" in error and "bad batch" in error


def test_ranks_with_no_process_group_are_told_to_make_one(run):
    with patch.dict(os.environ, WORLD_SIZE="2"):
        with pytest.raises(CheckpointError, match="one of 2 ranks.*init_process_group"):
            Checkpointer(run, filled(1))
