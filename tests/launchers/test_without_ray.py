"""Ranks that meet on their group's store. The fault tests in control/ run this way too."""

import logging
import os
import socket
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import (
    NODES,
    eventually,
    exported,
    fill,
    filled,
    flip_byte,
    on_a_store,
    restored_value,
    steps_of,
    value_of,
)

import orchestrator
from orchestrator import Checkpointer, CheckpointError
from orchestrator.control.rendezvous import Member, Rendezvous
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


def test_the_store_carries_only_addresses_and_the_agents_serve_the_disks(tmp_path):
    store, model = tcp_store(), lambda: torch.nn.Linear(600, 600).apply(lambda m: fill(m, 7))

    def train(rank):
        options = {"shared_storage": False, "replicate": True}
        with Checkpointer(tmp_path / NODES[rank], model(), **options) as checkpoints:
            checkpoints.save(7)

    assert on_a_store(2, train, NODES[:2], connect=store.clone, serves_disk=True) == [None] * 2
    for node in NODES[:2]:
        assert value_of(orchestrator.read(tmp_path / node).values()) == 7
    assert store.num_keys() < 10


def test_the_ports_can_be_named(run, monkeypatch):
    def train(rank):
        with Checkpointer(run, filled(1)):
            return {each.laddr.port for each in psutil.Process().net_connections("tcp")}

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("ORCHESTRATOR_PORTS", str(port))
        for error in on_a_store(2, train):
            assert f"every port of ORCHESTRATOR_PORTS={port} is in use on 127.0.0.1" in str(error)
    for _ in range(2):  # a closed Checkpointer has given its port back
        assert port in on_a_store(2, train)[0]


def meet(store, rank, size, own, timeout):
    rendezvous = Rendezvous(store, rank, size, own, timeout)
    return SimpleNamespace(name=rendezvous.name, members=rendezvous.members)


def test_a_rank_that_comes_before_rank_0_does_not_join_the_last_attempt(connect):
    def attempt():
        members = [Member.here(connect()), Member.here(connect())]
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
        spawn(lambda rank=rank: meet(store.clone(), rank, 3, Member.here(store), 0.7))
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


def test_a_death_is_logged_before_any_call_raises(run, caplog):
    def train(rank):
        with Checkpointer(run, filled(0)) as checkpoints:
            if rank == 1:
                checkpoints._rank.session.link.client.close()  # as when a process is killed
            eventually(lambda: "rank 1 (on here) died" in caplog.text, 20)

    assert on_a_store(2, train) == [None, None]
    assert caplog.text.count("died") == 1


def test_mistyped_ports_are_refused_on_every_rank(run, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_PORTS", "abc")
    for error in on_a_store(2, lambda rank: Checkpointer(run, filled(0))):
        assert "must be a port, or a range" in str(error)


def test_a_mistyped_node_timeout_is_refused_on_every_rank(run, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_NODE_TIMEOUT", "soon")
    for error in on_a_store(2, lambda rank: Checkpointer(run, filled(0))):
        assert "ORCHESTRATOR_NODE_TIMEOUT must be a number of seconds" in str(error)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("position", [10, 4100, -1])
@pytest.mark.parametrize("name", ["manifest.json", "tensors.json", "rank-*"])
def test_a_damaged_file_is_read_from_another_nodes_copy(tmp_path, caplog, name, position):
    def train(rank):
        model, options = filled(0), {"shared_storage": False, "replicate": True}
        with Checkpointer(tmp_path / NODES[rank], model, **options) as checkpoints:
            found = checkpoints.restore(), value_of(model.parameters())
            if found == (0, 0):
                fill(model, 7), checkpoints.save(7)
            return found

    assert on_a_store(2, train, NODES[:2], serves_disk=True) == [(0, 0)] * 2
    for node, expected in zip(NODES, ["(7, 7.0)", "found no checkpoint that loads"], strict=False):
        for file in (tmp_path / node).glob(f"step-*/{name}"):
            flip_byte(file, min(position, file.stat().st_size - 2))
        for result in on_a_store(2, train, NODES[:2], serves_disk=True):
            assert expected in str(result)
    assert " instead" in caplog.text
