"""Ids, parents, and the current line."""

import shutil
import warnings
from pathlib import Path

import pytest
import torch
from helpers import (
    NODES,
    ROOT,
    command,
    exported,
    fill,
    filled,
    flip_byte,
    listed,
    on_threads,
    restored_value,
    save_steps,
    steps_of,
    value_of,
)
from training import Setup, Training

import orchestrator
from orchestrator import Checkpointer, CheckpointError, CheckpointWarning, list_checkpoints
from orchestrator.storage import locate

FROZEN = "rank-00000-frozen.safetensors"


def roll_back(run, to, steps, **options):
    """The new commits hold the negative of their steps."""
    with Checkpointer(run, model := filled(0), **options) as checkpoints:
        checkpoints.restore(step=to)
        for step in steps:
            fill(model, -step)
            checkpoints.save(step)


def test_each_commit_names_its_parent_and_a_rollback_abandons_the_rest(run):
    save_steps(run, [1, 2, 3])
    roll_back(run, 1, [2])
    first, second, third, fork = commits = list_checkpoints(run)
    assert len({commit.id for commit in commits}) == 4
    assert [c.parent for c in commits] == [None, first.id, second.id, first.id]
    assert [c.is_abandoned for c in commits] == [False, True, True, False]
    assert [(e["id"], e["parent"], e["abandoned"]) for e in listed(run)] == [
        (c.id, c.parent, c.is_abandoned) for c in commits
    ]
    assert "3 (abandoned)" in command("list", run).stdout
    assert restored_value(run, step=2) == (2, -2) and restored_value(run, step=3) == (3, 3)
    assert restored_value(run, source=fork.path) != restored_value(run, source=third.path)


def test_retention_gives_up_what_was_abandoned_first(run):
    save_steps(run, [1, 2, 3], keep_last=3)
    roll_back(run, 1, [11], keep_last=3)
    assert steps_of(run) == [1, 3, 11]
    save_steps(run, [12], resume=True, keep_last=3)
    assert steps_of(run) == [1, 11, 12]


def test_readers_and_fallbacks_stay_on_the_line(run, tmp_path):
    save_steps(run, [1, 2, 3])
    roll_back(run, 1, [5])
    assert command("average", run, tmp_path / "mean", "--last", 2).exit_code == 0
    assert value_of(exported(tmp_path / "mean").values()) == (1 - 5) / 2
    assert orchestrator.read(run).step == 5
    flip_byte(Path(list_checkpoints(run)[-1].path, "rank-00000-model.safetensors"), -9)
    with pytest.warns(CheckpointWarning, match="passed over a damaged"):
        assert restored_value(run) == (1, 1)


def test_a_job_that_never_restored_deletes_nothing_older(run):
    save_steps(run, [2000, 3000], keep_last=2)
    with pytest.warns(CheckpointWarning, match=r"begins a new line.*restore\('.*step-00003000"):
        save_steps(run, [1, 2, 3], keep_last=1)
    save_steps(run, [4], resume=True, keep_last=1)
    assert steps_of(run) == [2000, 3000, 4]
    assert not any(commit.is_abandoned for commit in list_checkpoints(run))
    with warnings.catch_warnings(action="error", category=CheckpointWarning):
        roll_back(run, 3000, [3001], keep_last=1)
    assert steps_of(run) == [4, 3001]


def test_commits_that_are_uploaded_from_one_fresh_disk_after_another_keep_their_order(tmp_path):
    bucket = tmp_path / "bucket"

    def upload(commit):
        shutil.copytree(commit.path, bucket / Path(commit.path).name)

    for disk, steps in enumerate([range(1, 6), range(6, 8), [8]]):
        model = filled(0)
        with Checkpointer(tmp_path / f"disk{disk}", model, on_commit=upload) as checkpoints:
            assert checkpoints.restore(bucket if disk else None) == steps[0] - 1
            for step in steps:
                fill(model, step)
                checkpoints.save(step)
    assert restored_value(tmp_path / "disk0", source=bucket) == (8, 8), "an old disk came back"
    assert all(commit.is_current for commit in list_checkpoints(bucket))


def restore_on_two_nodes(paths, sources=(None, None), **options):
    def restore(rank):
        with Checkpointer(paths[rank], model := filled(0), **options) as checkpoints:
            return checkpoints.restore(sources[rank], weights_only=True), value_of(
                model.parameters()
            )

    return on_threads(2, restore, NODES[:2])


def test_two_disks_with_different_commits_under_one_name_give_all_ranks_the_same(tmp_path):
    disks = [tmp_path / "a", tmp_path / "b"]
    save_steps(disks[0], [1])
    shutil.copytree(*disks)
    (one,) = save_steps(disks[0], [2], resume=True)
    roll_back(disks[1], 1, [2])
    assert (disks[1] / one.name).exists()
    first, second = restore_on_two_nodes(disks, shared_storage=False)
    assert first == second and first in [(2, 2), (2, -2)]


def test_ranks_that_see_different_sources_load_neither(run, tmp_path, monkeypatch):
    sources = [save_steps(tmp_path / name, [1])[0] for name in "ab"]
    monkeypatch.setattr("orchestrator.storage.pooled.Disks.format_path", lambda *_: "one path")
    own = iter(sources)
    monkeypatch.setattr("orchestrator.restore.plan._folder_of", lambda *_: locate(next(own)))
    for error in restore_on_two_nodes([run, run], sources):
        assert isinstance(error, CheckpointError) and "see different checkpoints" in str(error)


@pytest.mark.filterwarnings("ignore:.*number of ranks has changed")
@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_an_older_format_goes_on_as_one_line(tmp_path, version):
    run = shutil.copytree(ROOT / f"tests/fixtures/format-{version}/zero3", tmp_path / "run")
    training = Training(Setup("plain", 1), seed=5)
    with training.checkpointer(run, keep_last=2) as checkpoints:
        checkpoints.save(checkpoints.restore() + 1).wait()
        old, new = list_checkpoints(run)
        assert new.parent == old.id and old.is_current
        checkpoints.save(4)
    assert steps_of(run) == [3, 4]


@pytest.mark.parametrize("rules", [{}, {"keep_last": 2}, {"keep_best": "loss:min"}], ids=str)
def test_damage_to_a_shared_file_never_takes_every_checkpoint(run, rules):
    model = torch.nn.Sequential(torch.nn.Embedding(9000, 8).requires_grad_(False), filled(0))
    written = set()
    with Checkpointer(run, model, **rules) as checkpoints:
        for step in range(1, 9):
            fill(model[1], step)
            frozen = Path(checkpoints.save(step, {"loss": step}).wait(), FROZEN)
            written.add(frozen.stat().st_mtime_ns)
    assert len(written) == 2, "reuse should write the frozen weights only twice"
    flip_byte(frozen, -9)
    with Checkpointer(run, model) as checkpoints, pytest.warns(CheckpointWarning, match="damaged"):
        assert checkpoints.restore() == value_of(model[1].parameters()) < 8


def test_loading_the_best_weights_before_a_last_save_is_no_rollback(run):
    with Checkpointer(run, filled(0), keep_every=10) as checkpoints:
        for step in (10, 20, 30):
            checkpoints.save(step)
        checkpoints.restore(step=10, weights_only=True)
        checkpoints.save(31)
    assert steps_of(run) == [10, 20, 30, 31]


@pytest.mark.filterwarnings("ignore::orchestrator.CheckpointWarning")
def test_another_run_of_an_older_format_is_not_taken_for_a_later_copy(tmp_path):
    fixtures, training = ROOT / "tests/fixtures", Training(Setup("plain", 1), seed=5)
    run = shutil.copytree(fixtures / "format-2/zero3", tmp_path / "run")
    source = shutil.copytree(fixtures / "format-1/fsdp2-tp", tmp_path / "source")
    with training.checkpointer(source) as checkpoints:
        checkpoints.save(checkpoints.restore() + 1)
    with training.checkpointer(run) as checkpoints:
        assert checkpoints.restore(source) == 2


def test_a_refusal_says_that_arguments_beside_a_source_are_passed_over(run, tmp_path):
    save_steps(run, [1])
    with Checkpointer(run, filled(0), state={"new": {"seen": 0}}) as checkpoints:
        with pytest.raises(CheckpointError, match="to this checkpoint, leave out the source"):
            checkpoints.restore(tmp_path / "base", skip=["new"])
        assert checkpoints.restore(skip=["new"]) == 1


def test_a_skip_that_is_ignored_with_its_source_is_named(run, tmp_path):
    optimizer = torch.optim.SGD((model := filled(1)).parameters())
    for folder in (tmp_path / "source", run):
        with Checkpointer(folder, model, optimizer) as checkpoints:
            checkpoints.save(1)
    with Checkpointer(run, model, optimizer) as checkpoints:
        with pytest.warns(CheckpointWarning, match=r"skip=\['lr'\] was ignored too"):
            checkpoints.restore(tmp_path / "source", skip=["lr"])
