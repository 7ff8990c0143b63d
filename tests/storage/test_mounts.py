"""Every writer on NFS, gcsfuse and Mountpoint for S3, as `mount_clients` imitates them."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch.distributed.checkpoint as dcp
from agents import JobWithAgents
from helpers import (
    assert_same,
    command,
    consolidate,
    contents,
    exported,
    fill,
    filled,
    on_write,
    restored_value,
    save_steps,
    steps_of,
    value_of,
)
from mounts import on_hosts, only_on, see_at
from publishing import nudge, policy, weights_of
from training import Setup

import orchestrator
from orchestrator import Checkpointer, CheckpointError
from orchestrator.formats.ours.generations import Job
from orchestrator.formats.ours.run import Run
from orchestrator.storage import locate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*number of ranks has changed")]


def errno_of(call, *arguments):
    with pytest.raises(OSError) as caught:
        call(*arguments)
    return caught.value.errno


@only_on("Nfs")
def test_the_imitation_of_nfs(hosts):
    here, there = hosts[0] / "d/f", hosts[1] / "d/f"
    here.parent.mkdir()
    assert not there.exists()
    here.write_bytes(b"1")
    assert not there.exists() and os.listdir(there.parent) and there.stat().st_size == 1
    here.write_bytes(b"22")
    assert there.stat().st_size == 1 and there.read_bytes() == b"22"
    with here.open("rb") as near, there.open("rb", 0) as far:
        here.unlink()
        (hidden,) = here.parent.glob(".nfs*")
        assert errno_of(hidden.unlink) == errno.EBUSY
        assert errno_of(here.parent.rmdir) == errno.ENOTEMPTY
        assert near.read() == b"22"
        near.close()
        assert not os.listdir(here.parent) and errno_of(far.read) == errno.ESTALE


@only_on("Gcsfuse")
def test_the_imitation_of_gcsfuse(hosts):
    here, there = hosts[0] / "d/f", hosts[1] / "d/f"
    here.parent.mkdir()
    with here.open("xb", 0) as file:
        file.write(b"1")
        assert not os.listdir(there.parent)
        rival = there.open("xb")
    assert errno_of(rival.close) == errno.ESTALE
    assert errno_of(here.parent.rename, hosts[0] / "e") == errno.EMFILE
    assert errno_of(os.link, here, hosts[0] / "g") == errno.EPERM
    assert os.listdir(there.parent) and there.exists()
    here.rename(hosts[0] / "g").unlink()
    assert there.exists() and errno_of(there.read_bytes) == errno.ESTALE


@only_on("Mountpoint")
def test_the_imitation_of_mountpoint(hosts):
    here = hosts[0] / "d/f"
    here.parent.mkdir()
    with here.open("xb", 0) as file:
        assert errno_of(os.pwrite, file.fileno(), b"1", 1) == errno.EINVAL
        assert errno_of(here.read_bytes) == errno_of(here.unlink) == errno.EPERM
        assert not os.listdir(hosts[1])
        file.write(b"1")
        os.fsync(file.fileno())
        assert errno_of(file.write, b"2") == errno.EPERM
    assert errno_of(here.write_bytes, b"2") == errno_of(here.parent.rmdir) == errno.EPERM
    assert errno_of(here.rename, hosts[0] / "g") == errno.ENOSYS
    with here.open("rb", 0) as file:
        here.unlink()
        assert errno_of(file.read) == errno.EIO and not os.listdir(hosts[0])


def test_two_hosts_save_prune_export_and_restore(hosts):
    run, out = hosts[0] / "run", hosts[0] / "out"

    def train(rank):
        model, loaded = filled(0), []
        with Checkpointer(run, model, keep_last=1) as checkpoints:
            for step, size in ((1, 300), (2, 300), (3, "1GB")):
                fill(model, step)
                checkpoints.export(out, max_shard_size=size).wait()
                loaded.append(value_of(orchestrator.read(out).values()))
                checkpoints.save(step).wait()
            fill(model, 4)
            checkpoints.save(4, export=out).wait()
            return loaded, fill(model, 0) and checkpoints.restore(), value_of(model.parameters())

    assert on_hosts(hosts[:2], train) == [([1, 2, 3], 4, 4)] * 2
    assert sorted(os.listdir(hosts[2])) == ["out", "run"]
    assert sorted(os.listdir(hosts[2] / "run")) == [".orchestrator", "step-00000004_e1_s4"]
    assert os.listdir(hosts[2] / "out") == ["model.safetensors"]
    assert value_of(exported(hosts[2] / "out").values()) == 4
    assert command("verify", hosts[2] / "run").exit_code == 0


def test_another_library_finds_an_export_on_every_host_once_it_is_done(hosts):
    def train(rank):
        assert not (hosts[0] / "out").exists()
        with Checkpointer(hosts[0] / "run", filled(5)) as checkpoints:
            return value_of(exported(checkpoints.export(hosts[0] / "out").wait()).values())

    assert on_hosts(hosts[:2], train) == [5, 5]


def test_an_export_into_a_folder_that_another_host_has_just_emptied(hosts, tmp_path):
    model = Setup("plain", 1, model="gpt2").plain_model(0)
    model.save_pretrained(tmp_path / "stock")
    with Checkpointer(tmp_path / "run", model) as checkpoints:
        checkpoints.export(hosts[0] / "out").wait()
        assert contents(hosts[0] / "out")
        for file in (hosts[1] / "out").iterdir():
            file.unlink()
        checkpoints.export(hosts[0] / "out").wait()
    assert sorted(os.listdir(hosts[2] / "out")) == sorted(os.listdir(tmp_path / "stock"))
    assert_same(exported(hosts[2] / "out"), exported(tmp_path / "stock"))


def test_nodes_with_runs_of_their_own_export_to_one_mount(hosts, tmp_path):
    def train(rank):
        with Checkpointer(tmp_path / str(rank), filled(2), shared_storage=False) as checkpoints:
            checkpoints.export(hosts[0] / "out", max_shard_size=300).wait()

    on_hosts(hosts[:2], train)
    assert os.listdir(hosts[2]) == ["out"] and value_of(exported(hosts[2] / "out").values()) == 2


@only_on("Nfs")
def test_a_size_that_was_cached_while_a_shard_was_written_fails_no_commit(hosts):
    seen = []

    def watched_by_the_first_host(chunks):
        for chunk in chunks:
            seen.extend(file.stat().st_size for file in hosts[2].glob("run/step-*/rank-00001-*"))
            yield chunk

    def train(rank):
        if rank == 0:  # the watcher runs on rank 1's thread, where the first path is not rank 0's
            see_at(hosts[0], hosts[2])
        with Checkpointer(hosts[0] / "run", filled(1)) as checkpoints:
            checkpoints.save(1, export=hosts[0] / "out").wait()

    with on_write("rank-00001", watched_by_the_first_host):
        on_hosts(hosts[:2], train)
    assert 0 in seen and restored_value(hosts[0] / "run") == (1, 1)
    assert value_of(exported(hosts[0] / "out").values()) == 1


def test_a_host_that_has_seen_a_save_unfinished_neither_misses_nor_deletes_it(hosts):
    run = hosts[1] / "run"

    def watched(chunks):
        assert steps_of(run) == [1]
        assert not any((folder / "manifest.json").exists() for folder in run.glob("step-*2_*"))
        yield from chunks

    assert not run.exists()
    save_steps(hosts[0] / "run", [1])
    with on_write("tensors.json", watched):
        save_steps(hosts[0] / "run", [2], resume=True)
    save_steps(hosts[0] / "run", [3], resume=True)
    assert command("prune", run).output == "nothing to delete\n"
    assert restored_value(run, step=2) == (2, 2)


@pytest.mark.parametrize("host", [0, 1], ids=["on the same host", "on another"])
def test_pruning_and_exporting_beside_a_reader_that_has_the_files_open(hosts, host):
    run, model = hosts[0] / "run", filled(1)
    with Checkpointer(run, model, keep_last=1) as checkpoints:
        checkpoints.save(1, export=hosts[0] / "out").wait()
        with ExitStack() as held:
            for file in filter(os.path.isfile, hosts[host].rglob("*")):
                held.enter_context(file.open("rb"))
            for step in (2, 3):
                fill(model, step)
                checkpoints.save(step).wait()
                checkpoints.export(hosts[0] / "out", max_shard_size=300).wait()
            assert command("prune", run, "--keep-last", 1).exit_code == 0
            assert steps_of(hosts[host] / "run") == [3]
        checkpoints.save(4).wait()
    assert sorted(os.listdir(hosts[2] / "run")) == [".orchestrator", "step-00000004_e1_s4"]
    assert value_of(exported(hosts[2] / "out").values()) == 3


def test_a_follower_on_another_host_gets_each_commit_and_is_told_of_a_pruned_one(hosts):
    followed, model = orchestrator.follow(hosts[1] / "run", timeout=0), filled(1)
    with Checkpointer(hosts[0] / "run", model, keep_last=1) as checkpoints:
        checkpoints.save(1).wait()
        first = next(followed)
        for step in (2, 3):
            fill(model, step)
            checkpoints.save(step).wait()
            assert value_of(next(followed).values()) == step
    with pytest.raises(CheckpointError, match="was deleted while it was read"):
        first["0.weight"]


def test_ranks_on_two_hosts_publish_to_a_follower_on_a_third(hosts):
    versions, models = orchestrator.follow(hosts[2] / "weights", timeout=0), [policy(), policy()]

    def train(rank):
        with Checkpointer(hosts[0] / "run", model := models[rank]) as checkpoints:
            for step, share in enumerate([0.01, 0.01, 1, 1, 0.01]):
                nudge(model, step, share)
                checkpoints.publish(step, hosts[0] / "weights").wait()
                if rank == 0:
                    assert_same(dict(next(versions)), weights_of(model))

    on_hosts(hosts[:2], train)
    assert steps_of(hosts[2] / "weights") == [2, 3, 4]


def test_a_reader_moves_on_if_another_host_prunes_the_checkpoint_that_it_has_chosen(hosts):
    save_steps(hosts[0] / "run", [1])
    opened, steps = orchestrator.reading.weights.OpenedModel.at, [2]

    def after_a_save(*arguments):
        if steps:
            assert command("verify", hosts[1] / "run").exit_code == 0
            save_steps(hosts[0] / "run", [steps.pop()], resume=True, keep_last=1)
        return opened(*arguments)

    with patch("orchestrator.reading.weights.OpenedModel.at", after_a_save):
        assert value_of(orchestrator.read(hosts[1] / "run").values()) == 2


@only_on("Mountpoint")
def test_a_reader_waits_for_a_manifest_that_its_own_host_is_uploading(hosts):
    (folder,) = save_steps(hosts[0] / "run", [1])
    text = (manifest := folder / "manifest.json").read_bytes()
    manifest.unlink()
    with manifest.open("xb") as file, patch("time.sleep", lambda _: file.close()):
        file.write(text)
        assert steps_of(hosts[0] / "run") == [1] and file.closed


def test_a_job_on_another_host_fences_the_older_one_at_once(hosts):
    with Checkpointer(hosts[0] / "run", filled(1)) as old:
        old.save(1).wait()
        assert not (hosts[0] / "run/.orchestrator/epoch-2").exists()
        save_steps(hosts[1] / "run", [2], resume=True)
        with pytest.raises(CheckpointError, match="superseded"):
            old.save(3).wait()
    assert steps_of(hosts[2] / "run") == [1, 2]


def test_of_two_jobs_that_claim_at_the_same_moment_the_older_gives_way(hosts):
    older_is_in, newer_is_done, fsync = threading.Event(), threading.Event(), os.fsync

    def hold_up_the_older(file):
        if os.readlink(f"/proc/self/fd/{file}") == f"{hosts[0]}/.orchestrator/epoch-1":
            older_is_in.set()
            assert newer_is_done.wait(60)
        fsync(file)

    with patch("os.fsync", hold_up_the_older), ThreadPoolExecutor(1) as pool:
        older = pool.submit(Run(locate(hosts[0])).claim_generation, Job(0, 1))
        assert older_is_in.wait(60)
        generation = Run(locate(hosts[1])).claim_generation(Job(0, 2))
        newer_is_done.set()
        with pytest.raises(CheckpointError, match="superseded"):
            older.result()
    Run(locate(hosts[1])).check_not_superseded(generation)


def test_the_emergency_save(hosts):
    def train(rank):
        model = filled(0)
        with Checkpointer(hosts[0] / "run", model, keep_last=1) as checkpoints:
            for step in (1, 2):
                checkpoints.save(step).wait()
            fill(model, 3)
            checkpoints.snapshot(3).wait()

    (job := JobWithAgents()).attempt("ab", train)
    assert [step for step, _ in job.emergency_save()] == [3]
    assert restored_value(hosts[1] / "run") == (3, 3)


def test_the_commands_write_what_they_write_to_a_disk(hosts, tmp_path):
    def write(*homes):
        """Each command runs on the other host than the one before."""
        first, second = homes
        save_steps(first / "run", [1, 2, 4])
        consolidate(second / "run", second / "out", "--max-shard-size", 300)
        assert command("average", first / "run", first / "out", "--last", 2).exit_code == 0
        assert command("prune", second / "run", "--keep-last", 1).exit_code == 0
        consolidate(second / "out", second / "again")
        for home in homes:
            consolidate(home / "run", home / "dcp", "--format", "dcp")

    write(disk := tmp_path / "disk", disk)
    write(*hosts[:2])
    assert sorted(os.listdir(hosts[2])) == sorted(os.listdir(disk))
    assert steps_of(hosts[2] / "run") == [4]
    for name in ("out", "again"):
        assert contents(hosts[2] / name) == contents(disk / name)
        assert value_of(exported(hosts[2] / name).values()) == 3
    state = {"model": filled(0).state_dict()}
    dcp.load(state, checkpoint_id=hosts[2] / "dcp", no_dist=True)
    assert_same(state["model"], filled(4).state_dict())


@only_on("LateNfs")
def test_files_that_show_late_are_waited_for(hosts):
    def train(rank):
        assert not (hosts[0] / "run").exists()
        with Checkpointer(hosts[0] / "run", filled(4)) as checkpoints:
            checkpoints.save(4, export=hosts[0] / "out").wait()
            checkpoints.export(hosts[0] / "out", max_shard_size=300).wait()

    on_hosts(hosts[:2], train)
    assert value_of(exported(hosts[2] / "out").values()) == 4
    assert restored_value(hosts[2] / "run") == (4, 4)


@only_on("MountpointWithoutDelete")
def test_a_mount_that_cannot_delete_is_refused_on_opening(hosts):
    with pytest.raises(CheckpointError, match="cannot be deleted.*--allow-delete"):
        Checkpointer(hosts[0] / "run", filled(0))


def test_lightning_resumes_on_another_host(hosts):
    from test_lightning import Diary, ManagedCheckpoint, fit

    options = {"save_every": 1, "keep_last": 1}
    with pytest.raises(AssertionError, match="a failure"):
        fit(ManagedCheckpoint(hosts[0] / "run", **options), diary=Diary(3), max_epochs=1)
    resumed = fit(ManagedCheckpoint(hosts[1] / "run", **options), seed=2, max_epochs=1)
    assert resumed == fit(max_epochs=1) and steps_of(hosts[2] / "run") == [4]
