"""Snapshots in a `snapshot_path`. Real launchers and hosts are in launchers/ and hosts/."""

import errno
import math
import shutil
import stat
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from disks import Nodes, no_space, writes_under
from helpers import (
    Box,
    assert_refused,
    command,
    consolidate,
    contents,
    eventually,
    exported,
    fill,
    filled,
    flip_byte,
    listed,
    on_a_store,
    save_steps,
    steps_of,
    value_of,
)
from training import Setup, Training

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning, list_checkpoints
from orchestrator.control.sync_point import RestartReason, Stop
from orchestrator.run.policy import Restarting
from orchestrator.storage.local import LocalPath

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*number of ranks has changed")]


@pytest.fixture
def nodes(tmp_path):
    return Nodes(tmp_path)


@contextmanager
def held(folder, name=""):
    """Hold up those writes until the event is set."""
    release = threading.Event()
    with writes_under(folder, lambda: release.wait(60), name):
        yield release
        release.set()


def large():
    return fill(torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(2))), 0)


# Resuming.


@pytest.mark.parametrize("again", ["aabc", "cba", "bc", "xbbc"])
def test_a_new_job_resumes_on_those_nodes_in_any_order_and_at_any_size(nodes, again):
    nodes.train("aabc", ("save", 1), 2, 3)
    assert nodes.restored(again) == (3, "local") == nodes.restored("aabc")
    assert steps_of(nodes.run) == [1]


@pytest.mark.parametrize("lost", "abc")
def test_one_lost_node_loses_nothing_even_before_the_first_save(nodes, lost):
    nodes.train("abc", 1, 2)
    nodes.lose(lost)
    assert nodes.restored("abc") == (2, "local")


def test_two_neighbours_that_are_lost_mean_storage(nodes):
    nodes.train("abc", ("save", 1), 2, 3)
    with pytest.warns(CheckpointWarning, match="snapshot of step 3.* that a wrote"):
        assert nodes.restored("c") == (1, "storage")
    assert nodes.restored("abc") == (3, "local")  # the job on one node has deleted nothing


def test_the_newest_state_wins_whichever_tier_and_nodes_have_it(nodes):
    nodes.train("ab", ("save", 1), 2, 3)
    nodes.train("xy", 2, 3, 4)
    assert nodes.restored("abxy") == (4, "local")
    nodes.train("xy", ("save", 5))
    assert nodes.restored("ab") == (5, "storage") and not nodes.steps_on("a")


def test_a_step_can_be_named(nodes):
    nodes.train("ab", ("save", 1), 2, 3)
    assert nodes.restored("ab", step=2) == (2, "local")
    assert nodes.restored("ab", step=1) == (1, "storage")
    assert nodes.restored("ab") == (3, "local")


def test_a_snapshot_goes_before_a_warm_start(nodes, tmp_path):
    nodes.train("a", ("save", 1), run=tmp_path / "base", crash=False)
    nodes.job("ab", lambda job: (job.restore(source=tmp_path / "base"), job.call("snapshot", 4)))
    with pytest.warns(CheckpointWarning, match="passed over the source"):
        assert nodes.restored("ab", source=tmp_path / "base") == (4, "local")


@pytest.mark.parametrize("file", ["rank-00000-model.safetensors", "tensors.json", "manifest.json"])
def test_a_damaged_file_gives_way_to_its_copy_and_then_to_the_snapshot_before(nodes, file):
    nodes.train("ab", ("save", 1), 2, 3)
    for node, expected in zip("ab", (3, 2), strict=True):
        flip_byte(next(nodes.disk(node).glob(f"*/step-00000003*/{file}")), -30)
        with warnings.catch_warnings(action="ignore"):
            assert nodes.restored("ab") == (expected, "local")


def test_a_disk_that_cannot_be_read_means_storage(nodes):
    def read_into(file, offset, out):
        if "/disk-" in file.path and "-model" in file.name:
            raise OSError(errno.EIO, "Input/output error")
        real(file, offset, out)

    nodes.train("a", ("save", 1), 2, 3)
    real = LocalPath.read_into
    with patch.object(LocalPath, "read_into", read_into), pytest.warns(CheckpointWarning):
        step = nodes.job("a", lambda job: job.restore(), snapshot_path=nodes.disk("a"))
    assert step == [(1, "storage")]


@pytest.mark.parametrize("method", ["read_into", "names"])
def test_a_passing_error_warns_and_deletes_nothing(nodes, method):
    def failing(file, *arguments):
        if "/disk-a/" in file.path and "/step-" in file.path:
            raise OSError(errno.EIO, "Input/output error")
        return real(file, *arguments)

    nodes.train("a", ("save", 1), 2, 3)
    real = getattr(LocalPath, method)
    with patch.object(LocalPath, method, failing), pytest.warns(match="could not read all"):
        assert nodes.restored("a") == (1, "storage")
    assert nodes.restored("a") == (3, "local")


def test_a_run_that_is_deleted_under_its_job_goes_on(nodes):
    def train(job):
        job.call("save", 1).wait(), shutil.rmtree(nodes.run)
        job.call("save", 2).wait(), job.call("snapshot", 3)

    with pytest.warns(CheckpointWarning, match="in a new folder at that path"):
        nodes.job("a", train)
    assert nodes.restored("a") == (3, "local")


def test_a_finite_snapshot_outlasts_a_save_that_has_diverged(nodes):
    def train(job):
        job.call("save", 1), job.call("snapshot", 2).wait()
        fill(job.model, math.nan), job.checkpoints.save(3)

    with pytest.warns(CheckpointWarning):
        nodes.job("ab", train)
    assert steps_of(nodes.run) == [1, 3] and nodes.restored("ab") == (2, "local")


def test_the_run_itself_may_lie_on_the_nodes_disks(nodes):
    def job(order, function):
        def as_rank(rank):
            own = {"snapshot_path": nodes.disk(order[rank]), "shared_storage": False}
            with Checkpointer(nodes.home / f"run-{rank}", model := filled(0), **own) as checkpoints:
                return function(model, checkpoints)

        return on_a_store(2, as_rank, tuple(order), serves_disk=True)

    def train(model, checkpoints):
        fill(model, 1), checkpoints.save(1), fill(model, 2), checkpoints.snapshot(2)

    def restore(model, checkpoints, **arguments):
        return checkpoints.restore(**arguments), value_of(model.parameters())

    assert job("ab", train) == [None] * 2
    assert job("ba", restore) == [(2, 2)] * 2
    assert job("ba", lambda *given: restore(*given, step=1)) == [(1, 1)] * 2


# What is never taken.


@pytest.mark.parametrize("saves", [(), (("save", 1),)])
def test_the_snapshots_of_a_deleted_run_are_cleared_away(nodes, saves):
    nodes.train("ab", *saves, 7, 8)
    shutil.rmtree(nodes.run)
    assert nodes.restored("ab") == (0, None)
    nodes.train("ab", 1)
    assert nodes.steps_on("a") == nodes.steps_on("b") == [1]
    assert len([*nodes.disk("a").iterdir()]) == 1


@pytest.mark.parametrize(
    ("deleted", "left"), [("step-*", (0, None)), ("step-*2_*", (1, "storage"))]
)
@pytest.mark.parametrize("later", [(), (3,), (3, 4)])
def test_so_are_those_that_follow_a_deleted_checkpoint(nodes, deleted, left, later):
    nodes.train("ab", ("save", 1), ("save", 2), *later)
    for folder in nodes.run.glob(deleted):
        shutil.rmtree(folder)
    assert nodes.restored("ab") == left and not [*nodes.disk("a").iterdir()]


def test_so_are_those_of_another_run_or_of_a_copy(nodes, tmp_path):
    nodes.train("ab", ("save", 1), 2)
    shutil.copytree(nodes.run, tmp_path / "copy")
    assert nodes.restored("ab", tmp_path / "copy") == (1, "storage")
    assert nodes.restored("ab", tmp_path / "other") == (0, None)
    assert nodes.restored("ab") == (2, "local")
    nodes.train("ab", 9, run=tmp_path / "other")
    assert nodes.steps_on("a") == [9]


@pytest.mark.parametrize("where", ["ab", "xy"])
@pytest.mark.parametrize("call", ["save", "snapshot"])
def test_so_are_those_from_before_a_rollback(nodes, where, call):
    nodes.train("ab", ("save", 1), ("save", 5), 6, 7)
    nodes.train(where, ("restore", 1), (call, 2))
    assert nodes.restored("abxy") == (2, "local")
    nodes.train("abxy", 3, 4)
    assert nodes.steps_on("a") == nodes.steps_on("x") == [3, 4]


def test_a_rollback_without_the_tier_beats_a_snapshot_with_the_same_numbers(nodes):
    nodes.train("a", ("save", 1), ("save", 2), crash=False)

    def save_in_vain(job):  # it never claims its generation
        job.restore(), job.call("save", 3)
        with suppress(CheckpointError):
            job.checkpoints.wait()
        job.call("snapshot", 4).wait()

    with patch("orchestrator.formats.ours.run.Run.claim_generation", lambda *_: no_space()):
        nodes.job("a", save_in_vain)
    nodes.train("a", ("restore", 1), ("save", 2), snapshot_path=None)
    assert nodes.restored("a") == (2, "storage")


def test_a_live_job_of_another_run_keeps_its_snapshots(nodes, tmp_path):
    def first(job):
        job.call("snapshot", 5).wait()
        with ThreadPoolExecutor() as other:
            other.submit(
                nodes.train, "a", ("save", 1), run=tmp_path / "other", crash=False
            ).result()
            assert other.submit(nodes.restored, "a").result() == (5, "local")

    nodes.job("a", first)
    assert nodes.steps_on("a") == [5] and nodes.restored("a") == (5, "local")


def test_files_of_others_stay_and_others_cannot_read_ours(nodes, tmp_path):
    nodes.train("a", 1)
    (snapshot,) = nodes.disk("a").glob("*/step-*")
    assert stat.S_IMODE(snapshot.parent.stat().st_mode) == 0o700
    save_steps(nodes.disk("a") / "a-run", [1])
    notes = [folder / "notes.txt" for folder in (snapshot, snapshot.parent, nodes.disk("a"))]
    for file in notes:
        file.write_text("mine")
    nodes.train("a", ("save", 2), run=tmp_path / "other", crash=False)
    assert {*snapshot.parent.rglob("*")} == {snapshot, *notes[:2]} and notes[2].exists()
    assert steps_of(nodes.disk("a") / "a-run") == [1]


# Room.


def test_a_job_that_ends_well_after_a_save_leaves_nothing(nodes):
    nodes.train("aab", 1, 2, ("save", 3), crash=False)
    assert not [*nodes.disk("a").iterdir(), *nodes.disk("b").iterdir()]
    nodes.train("aab", ("save", 4), 5, crash=False)
    assert nodes.restored("aab") == (5, "local")


def test_a_slow_bucket_holds_neither_memory_nor_snapshots_and_three_are_on_a_disk(nodes):
    def train(job):
        job.call("snapshot", 1)
        saving = job.call("save", 2)
        for step in range(3, 8):
            job.call("snapshot", step).wait()
            assert len(nodes.steps_on("ab"[job.rank])) <= 3
        assert len(job.checkpoints._rank.saver.workspace.buffers._buffers) == 1
        assert not saving.done() and not list_checkpoints(nodes.run)
        both.wait(), release.set()
        return saving.wait()

    both = threading.Barrier(2)
    with held(nodes.run) as release:
        path, _ = nodes.job("ab", train)
    assert path.startswith(str(nodes.run)) and nodes.steps_on("a") == [2, 6, 7]
    assert nodes.restored("xy") == (2, "storage") and nodes.restored("ab") == (7, "local")


def test_a_lack_of_room_is_found_at_the_first_snapshot(nodes):
    size = 2 * 4 * 301 * 300

    def train(free):
        with patch("shutil.disk_usage", lambda _: SimpleNamespace(free=free)):
            nodes.train("ab", 1, build=large)

    with pytest.raises(
        CheckpointError, match=r"snapshots need .* in .*disk-. on ., but .* is free"
    ):
        train(3 * size - 1)
    assert not nodes.steps_on("a")
    train(3 * size)
    train(2 * size)  # what the run has there counts as room


def test_a_disk_that_fills_up_costs_snapshots_but_no_save(nodes):
    def train(job):
        job.call("snapshot", 2), job.call("save", 3), job.call("snapshot", 4)
        assert len(job.checkpoints._rank.saver.workspace.buffers._buffers) == 1

    nodes.train("ab", 1)
    with writes_under(nodes.disk("b"), no_space), pytest.warns(CheckpointWarning, match="No space"):
        nodes.job("ab", lambda job: (job.restore(), train(job)))
    assert nodes.restored("ab") == (3, "storage")


def test_a_snapshot_without_a_copy_stands_and_its_wait_raises(nodes):
    with (
        writes_under(nodes.disk("b"), no_space, "rank-00000"),
        pytest.warns(CheckpointWarning, match="would not survive"),
        pytest.raises(CheckpointError, match="would not survive its node: b could not.*No space"),
    ):
        nodes.train("ab", 1)
    assert nodes.restored("ab") == (1, "local")


def test_nodes_that_share_the_folder_make_no_copies(nodes):
    nodes.train("abc", 1, 2, ("save", 3), 4, snapshot_path=nodes.disk("a"))
    assert nodes.restored("a") == (4, "local")


def test_frozen_weights_are_written_and_sent_once(nodes):
    def build():
        return torch.nn.Sequential(large().requires_grad_(False), filled(0))

    def train(job):
        for step in (1, 2):
            fill(job.model[1], step), job.checkpoints.snapshot(step).wait()

    nodes.job("ab", train, build=build)
    files = [*nodes.home.glob("disk-*/*/step-*/*-frozen.safetensors")]
    assert len(files) == 8 and len({file.stat().st_ino for file in files}) == 4


@pytest.mark.parametrize("options", [{"memory_budget": 100}, {"overlap": True}])
def test_a_memory_budget_and_overlap_work_too(nodes, options):
    with held(nodes.run, "rank-") as release:

        def train(job):
            job.call("save", 1), job.call("snapshot", 2).wait(), release.set()

        nodes.job("ab", train, **options)
    assert nodes.restored("ab") == (2, "local") and nodes.restored("x") == (1, "storage")


def test_a_memory_budget_makes_no_fourth_snapshot(nodes):
    def train(job):
        job.call("save", 1), job.call("snapshot", 2), job.call("snapshot", 3).wait()
        release.set(), job.call("save", 4)

    seen = []
    with (
        held(nodes.run, "rank-") as release,
        writes_under(nodes.disk("a"), lambda: seen.append(len(nodes.steps_on("a")))),
    ):
        nodes.job("a", train, memory_budget=100)
    assert max(seen) == 3


def test_an_export_takes_no_second_buffer(nodes):
    def train(job):
        exporting = job.checkpoints.export(nodes.home / "out")
        assert job.call("maybe_save", 1) is None
        release.set(), job.call("snapshot", 2)
        assert exporting.done() and len(job.checkpoints._rank.saver.workspace.buffers._buffers) == 1

    with held(nodes.home, "rank-") as release:
        nodes.job("a", train, snapshot_every=1)


# Uploads.


@pytest.mark.parametrize("peft", [None, "lora", "prompt"])
def test_the_uploaded_files_and_their_export_are_those_of_a_direct_save(tmp_path, peft):
    def files_of(name, **options):
        training = Training(Setup("plain", 1, "gpt2", peft), seed=1)
        with training.checkpointer(tmp_path / name, **options) as checkpoints:
            training.step(1)
            folder = checkpoints.save(1, export=tmp_path / f"{name}-model").wait()
        saved = {path: data for path, data in contents(folder).items() if path.suffix != ".json"}
        saved.pop(Path(".orchestrator-attempt"))
        return saved, contents(tmp_path / f"{name}-model")

    assert files_of("direct") == files_of("uploaded", snapshot_path=tmp_path / "disk")


def test_a_disk_that_hangs_costs_no_save(nodes):
    with held(nodes.disk("b")), pytest.warns(CheckpointWarning, match="timed out"):
        nodes.train("ab", ("save", 1), timeout=1.5, crash=False)
    assert nodes.restored("x") == (1, "storage")


def test_an_upload_that_cannot_be_resumed_is_made_up_for(nodes):
    def go_on(job):
        assert job.restore() == (2, "local") and job.call("maybe_save", 3)

    die_while_uploading(nodes)
    (nodes.run / ".orchestrator/epoch-2").touch()  # by a job that then died
    nodes.job("ab", go_on, save_every=2)
    assert steps_of(nodes.run) == [3]


def test_a_stop_on_ray_takes_the_snapshot_to_storage(nodes):
    def train(job):
        with pytest.raises(Restarting):
            job.call("snapshot", 1)

    with patch.object(Stop, "ends_attempt", lambda *_: RestartReason.STOP):
        nodes.job("ab", train)
    assert nodes.restored("x") == (1, "storage")


def test_damage_on_the_disk_is_not_uploaded(nodes):
    def train(job):
        saving = job.call("save", 1)
        eventually(lambda: [*nodes.disk("a").glob("*/*/manifest.json")])
        flip_byte(next(nodes.disk("a").glob("*/*/*-model.safetensors")), 4200)
        release.set(), saving.wait()

    with held(nodes.run) as release, pytest.raises(CheckpointError, match="fails its checksum"):
        nodes.job("a", train, build=large)
    assert not list_checkpoints(nodes.run)


def die_while_uploading(nodes, **options):
    with writes_under(nodes.run, no_space, "rank-00001"), pytest.raises(CheckpointError):
        nodes.train("ab", ("save", 2), **options)


@pytest.mark.parametrize("again", ["ab", "b", "bba"])
def test_the_next_job_finishes_a_save_that_was_being_uploaded(nodes, again):
    commits = []
    nodes.train("ab", ("save", 1))
    die_while_uploading(nodes)
    flip_byte(next(nodes.disk("a").glob("*/step-00000002*/rank-00000-model*")), 4200)
    options = {"on_commit": commits.append, "keep_last": 2}
    assert {*nodes.job(again, lambda job: job.restore(), **options)} == {(2, "local")}
    first, second = listed(nodes.run)
    assert [commit.id for commit in commits] == [second["id"]] and second["parent"] == first["id"]
    assert not nodes.steps_on("b") and nodes.restored("x") == (2, "storage")


def test_training_goes_on_from_such_a_save(nodes):
    die_while_uploading(nodes)
    nodes.train("ab", 3, 4, ("save", 5), 6)
    first, second = listed(nodes.run)
    assert (first["step"], first["current"], second["parent"]) == (2, True, first["id"])
    assert nodes.restored("ab") == (6, "local")


def test_a_job_that_only_looks_leaves_a_live_jobs_upload_alone(nodes):
    def train(job):
        saving = job.call("save", 1)
        eventually(lambda: [*nodes.disk("a").glob("*/*/manifest.json")])
        with ThreadPoolExecutor() as other:
            assert other.submit(nodes.restored, "a").result() == (1, "local")
        release.set(), saving.wait()

    with held(nodes.run, "rank-") as release:
        nodes.job("a", train)
    assert steps_of(nodes.run) == [1]


# Skipping.


def test_a_snapshot_that_is_due_during_another_is_skipped_on_all_ranks(nodes):
    def train(job):
        handles = [job.call("maybe_save", step) for step in range(1, 8)]
        both.wait(), release.set(), handles[1].wait(), both.wait()
        handles += [job.call("maybe_save", step) for step in (8, 9, 10)][:2]
        return [step for step, handle in enumerate(handles, 1) if handle]

    both = threading.Barrier(2)
    with held(nodes.disk("b"), "rank-00001") as release:
        assert nodes.job("ab", train, snapshot_every=2) == [[2, 8]] * 2


def test_an_explicit_snapshot_waits_for_the_last(nodes):
    def train(job):
        first = job.call("snapshot", 1)
        threading.Timer(0.2, release.set).start()
        job.call("snapshot", 2)
        assert first.done()

    with held(nodes.disk("a"), "rank-") as release:
        nodes.job("a", train)


# Arguments.


def test_snapshot_every_is_refused_where_nothing_would_hold_them(run):
    with pytest.raises(CheckpointError, match="snapshot_every needs a place.*snapshot_path="):
        Checkpointer(run, filled(0), snapshot_every=1)
    assert not run.exists()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("s3://bucket/snapshots", "is an object store"),
        ("{run}", "lies in the run's own folder"),
        ("{run}/snapshots", "lies in the run's own folder"),
        ("{run}-file", "cannot be used"),
        ("", "is not a path"),
        (True, "not a path"),
    ],
)
def test_an_unfit_snapshot_path_is_refused(run, path, message):
    run.with_name(f"{run.name}-file").touch()
    with pytest.raises(CheckpointError, match=message):
        Checkpointer(run, filled(0), snapshot_path=path is True or path.format(run=run))


@pytest.mark.parametrize("other", [None, "elsewhere"])
def test_the_ranks_of_a_node_must_agree(nodes, other):
    def open_it(rank):
        path = (other and nodes.home / other) if rank else nodes.disk("a")
        Checkpointer(nodes.run, filled(0), snapshot_path=path)

    for error in on_a_store(2, open_it):
        assert "differ in" in str(error) and "snapshot_path" in str(error)


# Rescue.


def test_the_commands_rescue_a_dead_jobs_last_step(nodes, tmp_path):
    nodes.train("ab", ("save", 1), 2, 3)
    assert steps_of(nodes.disk("b")) == [2, 3]
    assert [each.step for each in list_checkpoints(nodes.disk("b"))] == [2, 3]
    consolidate(nodes.disk("b"), tmp_path / "model")
    assert value_of(exported(tmp_path / "model").values()) == 3
    with Checkpointer(tmp_path / "new", model := filled(0), state={"note": Box()}) as checkpoints:
        assert checkpoints.restore(nodes.disk("b")) == 3 == value_of(model.parameters())


def test_a_rescue_keeps_its_source(nodes, tmp_path):
    def rescue(job):
        job.restore(source=nodes.disk("a")), job.call("snapshot", 4)

    nodes.train("a", 3)
    nodes.job("a", rescue, tmp_path / "new")
    assert nodes.steps_on("a") == [3, 4]


def test_with_more_nodes_they_say_what_to_fetch(nodes, tmp_path):
    nodes.train("abc", 3)
    assert "on other nodes" in command("list", nodes.disk("c")).stdout
    result = command("consolidate", nodes.disk("c"), tmp_path / "model")
    assert_refused(result, "rank 0 wrote it on a", "copy the snapshot_path of every node")
    shutil.copytree(nodes.disk("a"), nodes.disk("c"), dirs_exist_ok=True)
    consolidate(nodes.disk("c"), tmp_path / "model")
    assert value_of(exported(tmp_path / "model").values()) == 3


def test_they_name_the_runs_if_there_are_several(nodes, tmp_path):
    options = {"snapshot_path": nodes.disk("a")}
    with (
        Checkpointer(tmp_path / "policy", filled(1), **options) as one,
        Checkpointer(tmp_path / "critic", filled(2), **options) as other,
    ):
        assert_refused(command("list", nodes.disk("a")), "has no whole snapshot")
        one.snapshot(1), other.snapshot(2)
    assert_refused(command("list", nodes.disk("a")), "several runs", "policy.", "critic.")
    assert steps_of(next(nodes.disk("a").glob("critic.*"))) == [2]
