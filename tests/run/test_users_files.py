"""Nothing of the user's is deleted, and a run is never taken for a new one."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import (
    ROOT,
    command,
    contents,
    filled,
    on_write,
    restored_value,
    save_steps,
    steps_of,
)
from training import transformer

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning, list_checkpoints
from orchestrator.storage import locate


def test_pruning_follows_no_link(run, tmp_path):
    (original,) = save_steps(tmp_path / "base", [100])
    before = contents(original)
    run.mkdir()
    (run / original.name).symlink_to(original)
    assert restored_value(run) == (100, 100)
    save_steps(run, [101, 102], resume=True, keep_last=1)
    assert command("prune", run, "--keep-last", 1).exit_code == 0
    assert contents(original) == before and steps_of(run) == [100, 102]


@pytest.mark.parametrize("is_committed", [True, False])
def test_what_others_put_into_a_checkpoint_outlives_it(run, is_committed):
    models = {"first": transformer(), "second": transformer()}
    with Checkpointer(run, models) as checkpoints:
        folder = Path(checkpoints.save(1).wait())
        ours = contents(folder)
        checkpoints.export(folder / "hf", model="first")
    (folder / "notes.txt").write_text("mine")
    (folder / "model-second/notes.txt").write_text("mine")
    theirs = {path: data for path, data in contents(folder).items() if path not in ours}
    if not is_committed:
        (folder / "manifest.json").unlink()
    with Checkpointer(run, models, keep_last=1) as checkpoints:
        checkpoints.restore()
        checkpoints.save(3)
    assert contents(folder) == theirs and steps_of(run) == [3]


@pytest.mark.filterwarnings("ignore::orchestrator.CheckpointWarning")
def test_a_checkpoint_of_format_1_is_pruned_likewise(run):
    shutil.copytree(ROOT / "tests/fixtures/format-1/lora", run)
    (folder,) = run.glob("step-*")
    (folder / "notes.txt").write_text("mine")
    with Checkpointer(run, filled(0), keep_last=1) as checkpoints:
        checkpoints.restore(strict=False)
        checkpoints.save(3)
    assert os.listdir(folder) == ["notes.txt"]


def test_every_spelling_of_a_file_uri_is_the_same_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for run in (tmp_path / "my runs #é?", tmp_path / "a%20b"):
        run.mkdir()
        pasted = [f"{start}{run}" for start in ("file:", "FILE://", "file://localhost", "local://")]
        for spelling in (run.as_uri(), *pasted, f"file://./{run.name}"):
            assert locate(spelling) == locate(run)
            assert "./" in spelling or locate(Path(spelling)) == locate(run)
    with pytest.raises(CheckpointError, match="names the host 'mnt'.*file:///mnt/run"):
        locate("file://mnt/run")


def test_a_deleted_run_is_named_as_the_cause(run):
    def delete_run(chunks):
        yield from chunks
        shutil.rmtree(run, ignore_errors=True)

    with Checkpointer(run, filled(1)) as checkpoints:
        checkpoints.save(1).wait()
        shutil.rmtree(run)
        with pytest.warns(CheckpointWarning, match="was deleted.*Step 2 is the first checkpoint"):
            checkpoints.save(2).wait()
        with on_write("rank-00000-model", delete_run):
            with pytest.raises(CheckpointError, match="run was deleted, moved or unmounted"):
                checkpoints.save(3).wait()
        with pytest.raises(CheckpointError, match="run was deleted, moved or unmounted"):
            checkpoints.restore()


@pytest.mark.parametrize("name", [".", "step-4"])
def test_a_renamed_copy_is_not_taken_for_a_new_run(run, tmp_path, name):
    copy = shutil.copytree(save_steps(tmp_path / "other", [4])[0], run / name)
    assert [commit.step for commit in list_checkpoints(copy)] == [4]
    with pytest.raises(CheckpointError, match="is a checkpoint, but not one of a run"):
        restored_value(run)
    assert restored_value(tmp_path / "new", source=copy) == (4, 4)


def test_a_copy_that_lacks_its_manifest_is_not_taken_for_a_new_run(run):
    (save_steps(run, [1, 2], keep_last=1)[1] / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match="has no manifest.json.*copy it whole"):
        restored_value(run)
