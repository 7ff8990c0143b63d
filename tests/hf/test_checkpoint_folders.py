"""`checkpoint-N`, beside that of the stock Trainer."""

import errno
import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import transformers
from helpers import ROOT, assert_same, command, exported, on_write, steps_of
from trainers import DATA, LONE, Managed, folders_in, make_trainer, train
from training import Setup

from orchestrator import CheckpointError, CheckpointWarning, list_checkpoints


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    run = tmp_path_factory.mktemp("stock")
    return run, train(transformers.Trainer, LONE, run)


def test_it_holds_what_the_stock_one_holds(stock, run):
    train(Managed, LONE, run)
    ours, theirs = run / "checkpoint-4", stock[0] / "checkpoint-4"
    assert_same(exported(ours), exported(theirs))
    for name in ("trainer_state.json", "config.json", "generation_config.json"):
        assert json.loads((ours / name).read_text()) == json.loads((theirs / name).read_text())
    assert not any(path.is_symlink() for path in run.rglob("*"))
    assert {path.name for path in run.glob("[!.]*")} == {f"checkpoint-{n}" for n in (2, 4, 6, 8)}
    assert command("verify", ours).exit_code == 0


@pytest.mark.parametrize("into", ["another run", "the same run", "nowhere"])
def test_a_copy_resumes(stock, run, tmp_path, into):
    train(Managed, LONE, run)
    copy = tmp_path / "backup/checkpoint-4"
    copy.parent.mkdir()
    subprocess.run(["cp", "-r", run / "checkpoint-4", copy], check=True)
    if into != "the same run":
        shutil.rmtree(run)
    output, resume = (copy.parent, True) if into == "nowhere" else (run, str(copy))
    counter = Counter()
    assert train(Managed, LONE, output, seed=2, resume=resume, callbacks=[counter]) == stock[1]
    assert counter.steps == [5, 6, 7, 8]


def test_a_copy_over_that_of_another_run_resumes_from_its_own_step(stock, run, tmp_path):
    train(Managed, LONE, run)
    for step in (6, 4):
        shutil.copytree(run / f"checkpoint-{step}", tmp_path / "last", dirs_exist_ok=True)
    counter, last = Counter(), str(tmp_path / "last")
    assert train(Managed, LONE, tmp_path / "new", 2, last, callbacks=[counter]) == stock[1]
    assert counter.steps == [5, 6, 7, 8]


class Counter(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, args, state, control, **others):
        self.steps.append(state.global_step)


def test_the_trainer_resumes_from_a_rollback_and_spares_a_pin(stock, run):
    train(Managed, LONE, run)
    assert command("annotate", run / "checkpoint-2", "--pin").exit_code == 0
    assert command("rollback", run, "--to", run / "checkpoint-4").exit_code == 0
    counter = Counter()
    assert train(Managed, LONE, run, 2, True, callbacks=[counter], save_total_limit=1) == stock[1]
    assert counter.steps == [5, 6, 7, 8] and folders_in(run) == [2, 8]


def test_a_rollback_outlasts_get_last_checkpoint_and_can_be_undone_after_new_saves(stock, run):
    train(Managed, LONE, run)
    old = list_checkpoints(run)[2]
    assert command("rollback", run, "--to", 4).exit_code == 0
    for last, steps in ((6, [5, 6]), (7, [7])):
        with pytest.warns(CheckpointWarning, match="which a rollback has abandoned"):
            newest, counter = str(run / "checkpoint-8"), Counter()
            train(Managed, LONE, run, 2, newest, callbacks=[counter], max_steps=last)
        assert counter.steps == steps
    assert command("rollback", run, "--to", old.path).exit_code == 0
    assert train(Managed, LONE, run, 3, True) == stock[1]


def test_deleting_it_rolls_back(stock, run):
    train(Managed, LONE, run)
    for step in (6, 8):
        shutil.rmtree(run / f"checkpoint-{step}")
    counter = Counter()
    assert train(Managed, LONE, run, seed=2, resume=True, callbacks=[counter]) == stock[1]
    assert counter.steps == [5, 6, 7, 8]


class Upload(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **others):
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        loaded = type(model).from_pretrained(folder)
        assert_same(loaded.state_dict(), model.state_dict())
        with (folder / f"seen-by-{args.process_index}").open("x"):  # once each
            assert (folder / "trainer_state.json").exists()


def train_and_upload(run):
    train(Managed, Setup("ddp", model="gpt2"), run, max_steps=4, callbacks=[Upload()])


def test_on_save_finds_it_whole_on_every_rank_and_may_write_into_it(on_ranks, run):
    on_ranks(2, train_and_upload, run)
    with pytest.warns(match="has changed"):
        train(Managed, LONE, run, resume=str(run / "checkpoint-2"), max_steps=4)
    assert len(list(run.glob("checkpoint-[24]/seen-by-[01]"))) == 4


def test_a_reporter_is_told_of_each_save_later_with_the_state_of_its_step(run):
    class Reporter(transformers.TrainerCallback):
        def on_save(self, args, state, control, **others):
            saved = run / f"checkpoint-{state.global_step}/trainer_state.json"
            told.append((state.global_step, json.loads(saved.read_text())["global_step"]))

    Reporter.on_save.__module__, told = "transformers.integrations.integration_utils", []
    train(Managed, LONE, run, callbacks=[Reporter()], save_total_limit=1)
    assert told == [(step, step) for step in (2, 4, 6, 8)]


def test_the_limit_counts_earlier_stock_checkpoints_and_spares_other_folders(stock, run):
    for step in (2, 4):
        shutil.copytree(stock[0] / f"checkpoint-{step}", run / f"checkpoint-{step}")
    (run / "checkpoint-best").mkdir()
    assert train(Managed, LONE, run, seed=2, resume=True, save_total_limit=3) == stock[1]
    (run / "checkpoint-best").rmdir()
    assert folders_in(run) == [4, 6, 8]


@pytest.mark.parametrize("earlier", [Managed, transformers.Trainer])
def test_a_job_that_does_not_resume_deletes_no_checkpoint_of_the_one_before(run, earlier):
    train(earlier, LONE, run, save_steps=4)
    before = {commit.id for commit in list_checkpoints(run)}
    best = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    train(Managed, LONE, run, seed=2, max_steps=6, save_total_limit=1, **best)
    assert folders_in(run) == [6, 8] and before < {commit.id for commit in list_checkpoints(run)}


def test_after_a_rollback_the_limit_takes_what_was_left_behind_first(run):
    train(Managed, LONE, run)
    resume = str(run / "checkpoint-4")
    train(Managed, LONE, run, resume=resume, max_steps=5, save_total_limit=3)
    assert folders_in(run) == [2, 4, 5]


BEST = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}


@pytest.mark.parametrize(
    ("options", "save_every"),
    [(BEST | {"greater_is_better": True, "save_steps": 1}, None), ({"save_strategy": "epoch"}, 1)],
    ids=["the best and the newest", "a step that is saved twice"],
)
def test_two_folders_that_are_kept_share_no_file(run, options, save_every):
    kind = type("Kind", (Managed,), {"save_every": save_every})
    lora = Setup("plain", 1, model="llama", peft="lora")
    with patch("orchestrator.save.files._MIN_LINK_BYTES", 0):
        train(kind, lora, run, data=DATA[:6], max_steps=3, save_total_limit=2, **options)
    first, second = (
        {file.stat().st_ino for file in folder.rglob("*.safetensors")}
        for folder in run.glob("checkpoint-*")
    )
    assert first and first.isdisjoint(second)


def test_the_limit_spares_a_link_of_the_users(stock, run):
    shutil.copytree(stock[0] / "checkpoint-2", run / "keep")
    (run / "checkpoint-2").symlink_to("keep")
    train(Managed, LONE, run, resume=True, save_total_limit=1)
    assert folders_in(run) == [2, 8] and (run / "checkpoint-2/model.safetensors").exists()


def test_a_job_that_ends_leaves_alone_what_its_successor_has_staged(run):
    class Successor(transformers.TrainerCallback):
        def on_train_end(self, *arguments, **others):
            staged.mkdir(parents=True)

    staged = run / "_orchestrator/checkpoint-4"
    train(Managed, LONE, run, max_steps=2, callbacks=[Successor()])
    assert staged.exists()


def test_a_file_uri_has_folders_too(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the Trainer takes it for a relative path, and makes that
    train(Managed, LONE, f"file://{run}", save_total_limit=2)
    assert folders_in(run) == [6, 8]


def test_an_object_store_has_commits_under_the_same_limit(stock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = f"memory://{tmp_path.name}/run"
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 2}
    train(transformers.Trainer, LONE, "theirs", out="theirs/best", **best)
    train(Managed, LONE, run, out="best", **best)
    assert [commit.step for commit in list_checkpoints(run)] == folders_in(tmp_path / "theirs")
    assert_same(exported(tmp_path / "best"), exported(tmp_path / "theirs/best"))
    assert train(Managed, LONE, run, seed=2, resume=True).keys() == stock[1].keys()


def test_a_failed_save_ends_training_at_the_next_step(run):
    def full(chunks):
        raise OSError(errno.ENOSPC, "No space left on device")

    class Patient(Counter):
        def on_step_begin(self, args, state, control, **others):
            if trainer._in_flight:
                trainer._in_flight.published.exception()

    with patch.dict(os.environ), on_write("rank-", full):
        trainer = make_trainer(Managed, LONE, run, callbacks=[counter := Patient()], save_steps=4)
        with pytest.raises(CheckpointError, match="step=4.*No space left"):
            trainer.train()
    assert counter.steps[-1] <= 5


def test_save_only_model(stock, run):
    train(Managed, LONE, run, save_only_model=True, save_total_limit=2)
    assert folders_in(run) == [6, 8] and not list(run.rglob("rank-*"))
    assert_same(exported(run / "checkpoint-6"), exported(stock[0] / "checkpoint-6"))
    resume, counter = str(run / "checkpoint-6"), Counter()
    with pytest.raises(CheckpointError, match="has no optimizer.*resume_skip"):
        train(Managed, LONE, run, resume=resume, save_only_model=True)
    lenient = type("Lenient", (Managed,), {"resume_skip": ["optimizer"]})
    train(lenient, LONE, run, resume=resume, save_only_model=True, callbacks=[counter])
    assert counter.steps == [7, 8]


@pytest.mark.parametrize("resume", [True, "checkpoint-4"])
def test_a_run_of_the_first_releases_mixin_resumes(run, resume):
    shutil.copytree(ROOT / "tests/fixtures/trainer-1", run, symlinks=True)
    saved = json.loads((run / "losses.json").read_text())
    resume, counter = resume if resume is True else str(run / resume), Counter()
    losses = train(Managed, LONE, run, 2, resume, save_total_limit=2, callbacks=[counter])
    assert list(losses.values()) == pytest.approx(saved, rel=1e-4)
    assert counter.steps == [5, 6, 7, 8] and steps_of(run) == [6, 8]


def test_a_folder_that_rotation_has_deleted_is_not_replaced_by_a_later_one(run):
    train(Managed, LONE, run, max_steps=4, save_total_limit=1)
    with pytest.raises(CheckpointError, match="checkpoint-2 does not exist. Pass True"):
        train(Managed, LONE, run, 2, str(run / "checkpoint-2"))
