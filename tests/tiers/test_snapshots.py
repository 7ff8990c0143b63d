"""`snapshot`, and a restore from the agents' memory. Recoveries on Ray are in hosts/."""

import gc
import math
import shutil
import threading
import warnings
import weakref
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from agents import HOME, JobWithAgents, flip_byte_in
from helpers import Box, command, eventually, fill, filled, on_write, save_steps, steps_of, value_of

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning
from orchestrator.storage.local import LocalPath
from orchestrator.tiers.emergency import commit_newest
from orchestrator.tiers.inventory import Inventory
from orchestrator.tiers.memory import MemoryPath

pytestmark = pytest.mark.filterwarnings("ignore:.*number of ranks has changed")


@pytest.fixture
def job():
    return JobWithAgents()


def training(run, *calls, **options):
    """Each call is a step to snapshot, or `("save", step)`. All state then has that value."""

    def train(rank):
        model, note = filled(0), Box(0)
        with Checkpointer(run, model, state={"note": note}, **options) as checkpoints:
            checkpoints.restore()
            for call in calls:
                name, step = call if isinstance(call, tuple) else ("snapshot", call)
                fill(model, step)
                note.value = step
                getattr(checkpoints, name)(step)

    return train


def restored(job, nodes, run, **arguments):
    def restore(rank):
        model, note = filled(0), Box(0)
        with Checkpointer(run, model, state={"note": note}) as checkpoints:
            step = checkpoints.restore(**arguments)
            assert step == note.value == value_of(model.parameters())
            return step, checkpoints.restored and checkpoints.restored.tier

    (result,) = set(job.attempt(nodes, restore))
    return result


@pytest.mark.parametrize("nodes", ["aabb", "a", "bba", "xyz"])
@pytest.mark.parametrize("overlap", [False, True])
def test_the_newest_snapshot_comes_back_on_any_ranks_and_nodes(job, run, nodes, overlap):
    job.attempt("aabb", training(run, ("save", 1), 2, 3, overlap=overlap))
    read = LocalPath.read_into
    with patch.object(LocalPath, "read_into", autospec=True, side_effect=read) as reads:
        assert restored(job, nodes, run) == (3, "memory")
    assert not [call for call in reads.call_args_list if "rank-" in call.args[0].name]
    assert steps_of(run) == [1]


def test_a_snapshot_needs_no_storage_and_does_not_wait_for_a_save(job, run):
    disk_is_back = threading.Event()

    def hang(chunks):
        assert disk_is_back.wait(60)
        return chunks

    def train(rank):
        model = filled(0)
        with Checkpointer(run, model) as checkpoints:
            checkpoints.snapshot(0).wait()
            opened.wait()
            saving = fill(model, 1) and checkpoints.save(1)
            for step in (2, 3, 4):
                fill(model, step)
                checkpoints.snapshot(step).wait()
            assert not saving.done()
            opened.wait()
            disk_is_back.set()
        with Checkpointer(run, model) as checkpoints:
            assert (checkpoints.restore(), value_of(model.parameters())) == (4, 4)
            assert (checkpoints.restore(step=1), value_of(model.parameters())) == (1, 1)

    opened = threading.Barrier(2)
    with on_write("rank-", hang):
        job.attempt("ab", train)


def test_the_newest_state_wins_even_if_its_step_is_lower(job, run):
    job.attempt("ab", training(run, 5, 6, ("save", 2)))
    assert restored(job, "ab", run) == (2, "memory")
    job.attempt("ab", training(run, 0, 1))
    assert restored(job, "ab", run) == (1, "memory")
    assert restored(job, "ab", run, step=2) == (2, "storage")


def test_a_later_jobs_commit_wins_and_another_job_sees_nothing(job, run):
    job.attempt("ab", training(run, ("save", 1), 9))
    assert restored(JobWithAgents(), "ab", run) == (1, "storage")
    assert restored(job, "ab", run / "other") == (0, None)
    JobWithAgents().attempt("a", training(run, ("save", 2)))
    assert restored(job, "ab", run) == (2, "storage")
    assert job.emergency_save() == [None] and steps_of(run) == [1, 2]


def test_a_run_that_is_deleted_and_opened_again_is_new(job, run):
    def sweep(rank):
        training(run, 5)(rank)
        with Checkpointer(run, filled(0), state={"note": Box()}) as checkpoints:
            assert checkpoints.restore() == 5
        shutil.rmtree(run)
        with Checkpointer(run, filled(0)) as checkpoints, warnings.catch_warnings(action="error"):
            assert checkpoints.restore() == 0

    job.attempt("a", sweep)
    assert job.emergency_save() == []


@pytest.mark.parametrize("saves_first", [False, True])
def test_a_cut_off_nodes_commit_gives_way_to_the_attempt_that_goes_on(job, run, saves_first):
    job.attempt("ab", training(run, ("save", 1), 2))
    cut_off = JobWithAgents()
    cut_off.agents["b"], cut_off.endpoints["b"] = job.agents.pop("b"), job.endpoints.pop("b")

    def commit():
        return commit_newest(Inventory(cut_off.handles()), str(run), may_have_successor=True)

    def go_on(rank):
        model, note = filled(0), Box()
        with Checkpointer(run, model, state={"note": note}) as checkpoints:
            assert checkpoints.restore() == 2
            if saves_first:
                fill(model, 3), note.load_state_dict(3), checkpoints.save(3).wait()
            assert commit() is None if saves_first else commit()[0] == 2
            assert commit() is None
            fill(model, 4), note.load_state_dict(4), checkpoints.snapshot(4).wait()

    job.attempt("a", go_on)
    assert restored(job, "a", run) == (4, "memory")
    job.attempt("a", training(run, ("save", 5)))
    assert steps_of(run) == [1, 3 if saves_first else 2, 5]


def test_a_rollback_overrules_the_snapshots_before_it_and_their_emergency_save(job, run):
    job.attempt("ab", training(run, ("save", 1), ("save", 2), 3))
    assert command("rollback", run, "--to", 1).exit_code == 0
    assert job.emergency_save() == [None] and restored(job, "ab", run) == (1, "storage")
    job.attempt("ab", training(run, 7))
    assert restored(job, "ab", run) == (7, "memory")
    assert job.emergency_save()[0][0] == 7
    assert restored(JobWithAgents(), "a", run) == (7, "storage")


def test_a_snapshot_goes_before_a_warm_start(job, run, tmp_path):
    save_steps(tmp_path / "base", [1])
    job.attempt("ab", training(run, 4))
    assert restored(job, "ab", run, source=tmp_path / "base", weights_only=True) == (4, "memory")


@pytest.mark.parametrize(("nodes", "lost"), [("aa", "a"), ("ab", "a"), ("ab", "b"), ("abcd", "ac")])
def test_the_copies_make_up_for_lost_nodes(job, run, nodes, lost):
    job.attempt(nodes, training(run, ("save", 1), 2, 3))
    job.lose(lost)
    assert restored(job, "xy", run) == (3, "memory")


def test_a_node_that_is_lost_with_its_peer_means_storage(job, run):
    job.attempt("abc", training(run, ("save", 1), 2, 3))
    job.lose("ab")
    with pytest.warns(CheckpointWarning, match="no snapshot in memory is whole"):
        assert restored(job, "cx", run) == (1, "storage")


@pytest.mark.parametrize("has_saved", [False, True])
@pytest.mark.parametrize("rank", [0, None])
@pytest.mark.parametrize("at", [0, 0.1, 0.5, 0.9, 1])
def test_a_flipped_byte_is_never_loaded(job, run, has_saved, rank, at):
    job.attempt("ab", training(run, *[("save", 1)][:has_saved], 2, 3))
    flip_byte_in(job.agents["a"].memory, rank, at)
    with warnings.catch_warnings(action="ignore"):
        assert restored(job, "ab", run) == (3, "memory")  # from the copy


def test_damage_to_a_snapshot_does_not_outlast_it(job, run):
    def train(rank):
        with Checkpointer(run, filled(4), state={"note": Box(4)}) as checkpoints:
            for step in (1, 2):
                checkpoints.snapshot(step).wait()
                flip_byte_in(job.agents["a"].memory, 0, 0.02)
            checkpoints.save(4)

    job.attempt("a", train)
    assert restored(JobWithAgents(), "a", run) == (4, "storage")


def test_with_both_copies_damaged_the_snapshot_before_is_taken(job, run):
    job.attempt("ab", training(run, ("save", 1), 2, 3))
    for node in "ab":
        flip_byte_in(job.agents[node].memory, 1, 0.5)
    with pytest.warns(CheckpointWarning, match="damaged"):
        assert restored(job, "ab", run) == (2, "memory")


@pytest.mark.parametrize("lost", ["", "a", "b"])
def test_wherever_the_ranks_die_a_whole_snapshot_is_left(run, lost):
    """The agents hear nothing more from some request on, which is all that a death is to them."""

    def cut_off(node, name):
        if name in ("adopt", "fetch", "commit"):
            asked.append(name)
            assert len(asked) <= last

    def train(rank):
        model, note = filled(0), Box(0)
        with Checkpointer(run, model, state={"note": note}) as checkpoints:
            for step in range(checkpoints.restore() + 1, 5):
                note.value = fill(model, step) and step
                with suppress(CheckpointError):
                    checkpoints.snapshot(step).wait()
                    continue
                break

    for last in count():
        job, asked = JobWithAgents(), []
        job.attempt("ab", training(run, 1))
        job.before_request = cut_off
        with warnings.catch_warnings(action="ignore"):
            job.attempt("ab", train)
            job.before_request = lambda node, name: None
            job.lose(lost)
            step, tier = restored(job, "ab", run)
        assert tier == "memory" and step >= 1 + last // 7, last  # a snapshot takes 7 requests
        if len(asked) <= last:
            break
    assert step == 4


def test_an_agent_that_dies_is_filled_again(job, run):
    def train(rank):
        with Checkpointer(run, model := filled(1)) as checkpoints:
            checkpoints.snapshot(1).wait()
            if both.wait() == 0:
                job.lose("b")
                job.start("b")
            both.wait()
            fill(model, 2)
            checkpoints.snapshot(2).wait()

    both = threading.Barrier(2)
    job.attempt("ab", train)
    job.lose("a")
    assert job.emergency_save()[0][0] == 2


def test_memory_is_bounded_and_a_job_without_snapshots_pays_nothing(job, run):
    job.attempt("ab", training(run, ("save", 1), ("save", 2)))
    assert not job.agents and restored(job, "ab", run) == (2, "storage")
    seen = set()

    def look(node, name):
        memory = job.agents[node].memory
        held = memory.holdings()
        assert len(held) <= 3
        files = (each for snapshot in held for each in memory.files(snapshot).items())
        seen.update(
            file.memory if file.is_copy else file.memory.reference.inode
            for name, file in files
            if "-model." in name
        )

    job.before_request = look
    calls = [("save", step) if step % 5 == 0 else step for step in range(3, 40)]
    with warnings.catch_warnings(action="error"):
        job.attempt("ab", training(run, *calls))
    assert len(seen) <= 2 * (2 + 2)
    for _ in range(3):
        job.attempt("ab", training(run, 50, 51))
    assert {snapshot.attempt for snapshot in job.agents["a"].memory.holdings()} == {6}


@pytest.mark.parametrize("has_room", [True, False])
def test_a_node_holds_three_times_its_state_even_during_a_slow_save(job, run, has_room, caplog):
    size, disk_is_back, both = 4 * 500 * 500, threading.Event(), threading.Barrier(2)

    def held_on(node):
        memory = job.agents[node].memory if node in job.agents else None
        files = [f for s in memory.holdings() for f in memory.files(s).values()] if memory else []
        return sum({file.memory: file.size for file in files if file.is_copy}.values())

    def train(rank):
        model = torch.nn.Sequential(*(torch.nn.Linear(500, 500, bias=False) for _ in range(2)))
        with Checkpointer(run, fill(model, 0), state={"note": (note := Box(0))}) as checkpoints:
            for step in range(1, 8):
                note.value = fill(model, step) and step
                checkpoints.save(step) if step == 2 else checkpoints.snapshot(step).wait()
                if step > 2:
                    assert checkpoints._rank.saver.workspace.buffers.size < 2.1 * size
                    assert size < held_on("ab"[rank]) < 1.1 * size
                both.wait()
            disk_is_back.set()

    if not has_room:
        job.free_for_copies = lambda node: 1.5 * size - held_on(node)
    with on_write("rank-", lambda chunks: disk_is_back.wait(60) and chunks):
        job.attempt("ab", train)
    assert ("no memory to spare" in caplog.text) != has_room
    job.lose("a")
    assert job.emergency_save()[0][0] == 7


def test_three_times_the_state_is_enough_to_begin(job, run):
    def train(rank):
        model = torch.nn.Sequential(*(torch.nn.Linear(500, 500, bias=False) for _ in range(2)))
        with Checkpointer(run, fill(model, 0)) as checkpoints:
            return checkpoints.snapshot(1).wait()

    job.free[0] = 3 * 4 * 500 * 500 - 1
    with pytest.raises(CheckpointError, match="snapshots need"):
        job.attempt("ab", train)
    job.free[0] += 1
    assert job.attempt("ab", train) == [f"memory:{run}/step-1"] * 2


def test_too_little_memory_is_refused_beforehand(job, run):
    job.free[0] = 200
    with pytest.raises(CheckpointError, match="snapshots need .* on a, .* is free"):
        job.attempt("ab", training(run, 1))
    job.free[0] = 1 << 40
    with pytest.raises(CheckpointError, match="Raise memory_budget"):
        job.attempt("ab", training(run, 1, memory_budget=100))
    assert not job.agents


@pytest.mark.parametrize(("nodes", "peer"), [("ab", "b"), ("a", HOME)])
def test_a_snapshot_without_a_copy_warns(job, run, nodes, peer):
    def refuse(node, name):
        assert not (node == peer and name == "fetch"), "full"

    def wait(rank):
        with Checkpointer(run, filled(1)) as checkpoints:
            checkpoints.snapshot(3).wait()

    job.before_request = refuse
    with pytest.warns(CheckpointWarning, match="would not survive its node.*full") as caught:
        job.attempt(nodes, training(run, 1, 2))
    assert len(caught) == 1 and restored(job, nodes, run) == (2, "memory")
    with pytest.raises(CheckpointError, match="would not"), pytest.warns(CheckpointWarning):
        job.attempt(nodes, wait)


def test_a_diverged_state_does_not_displace_a_sound_one(job, run):
    def train(rank):
        with Checkpointer(run, model := filled(1), state={"note": Box(1)}) as checkpoints:
            checkpoints.snapshot(1)
            fill(model, math.nan)
            for step in (2, 3, 4):
                checkpoints.snapshot(step)

    with pytest.warns(CheckpointWarning, match="not finite") as caught:
        job.attempt("ab", train)
    assert len(caught) == 1 and restored(job, "ab", run) == (1, "memory")


def test_without_agents_it_says_so_once(run):
    with Checkpointer(run, filled(1)) as checkpoints:
        with pytest.warns(CheckpointWarning, match="no place that outlives") as caught:
            for step in (1, 2):
                checkpoints.snapshot(step)
        assert len(caught) == 1 and caught[0].filename == __file__
        assert checkpoints.restore() == 0


def test_two_runs_of_one_job_keep_their_own(job, run):
    def train(rank):
        first, second = filled(3), filled(7)
        with (
            Checkpointer(run / "a", first, state={"note": Box(3)}) as one,
            Checkpointer(run / "b", second, state={"note": Box(7)}) as other,
        ):
            for _ in range(3):
                one.snapshot(3), other.snapshot(7)

    job.attempt("ab", train)
    assert [restored(job, "ab", run / name)[0] for name in "ab"] == [3, 7]


def test_the_emergency_save_is_a_checkpoint_like_any_other(job, run):
    job.attempt("aab", training(run, ("save", 1), ("save", 2), 3, 4, keep_last=2))
    job.lose("a")
    ((step, folder),) = job.emergency_save()
    assert step == 4 and Path(folder).parent == run and steps_of(run) == [2, 4]
    assert job.emergency_save() == [None]
    assert restored(JobWithAgents(), "x", run) == (4, "storage")


def test_the_emergency_save_has_nothing_to_add_to_a_save(job, run):
    job.attempt("ab", training(run, 1, ("save", 2)))
    assert job.emergency_save() == [None] and steps_of(run) == [2]


def test_the_emergency_save_makes_up_for_a_save_that_failed(job, run):
    def full(chunks):
        raise OSError("No space left on device")

    with on_write("rank-", full), pytest.raises(CheckpointError, match="No space"):
        job.attempt("ab", training(run, 1, ("save", 2)))
    assert job.emergency_save()[0][0] == 2 and restored(JobWithAgents(), "a", run) == (2, "storage")


def test_the_emergency_save_commits_nothing_damaged(job, run):
    job.attempt("ab", training(run, 1))
    for node in "ab":
        flip_byte_in(job.agents[node].memory, 0, 0.5)
    with pytest.raises(CheckpointError, match="no snapshot is whole"):
        job.emergency_save()
    assert not list(run.glob("*/manifest.json"))


def test_frozen_weights_travel_to_the_peer_only_once(job, run):
    def train(rank):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(600, 600).requires_grad_(False), filled(0))
        with Checkpointer(run, model) as checkpoints:
            for step in range(1, 6):
                fill(model[1], step)
                checkpoints.snapshot(step).wait()
                totals.append(sum(call.args[3] for call in sent.call_args_list))

    totals = []
    with patch.object(MemoryPath, "send_to", autospec=True, side_effect=MemoryPath.send_to) as sent:
        job.attempt("a", train)
    assert totals[0] > 4 * 600 * 600 and totals[-1] - totals[0] < 100_000


def test_a_closed_checkpointer_frees_the_model_without_the_cycle_collector(job, run):
    def train(rank):
        with Checkpointer(run, model := filled(1)) as checkpoints:
            checkpoints.snapshot(1)
            return weakref.ref(model), checkpoints.save(2)  # a handle must not hold it either

    gc.disable()
    try:
        ((model, handle),) = job.attempt("a", train)
        eventually(lambda: model() is None, 10)
    finally:
        gc.enable()
    assert handle.done()


@pytest.mark.parametrize("snapshot_every", [None, 100])
def test_saves_use_shared_memory_only_beside_snapshots(job, run, snapshot_every):
    def train(rank):
        optimizer = torch.optim.SGD((model := filled(1)).parameters())
        with Checkpointer(run, model, optimizer, snapshot_every=snapshot_every) as checkpoints:
            checkpoints.save(1)
            return checkpoints._rank.workspace.buffers._buffers[0].is_shared

    assert job.attempt("a", train) == [bool(snapshot_every)]
