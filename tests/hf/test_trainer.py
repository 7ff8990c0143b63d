"""`ManagedSaves` on the real Trainer."""

import errno
import os
import shutil
import signal
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import transformers
from helpers import assert_same, exported, flip_byte, listed, on_write, steps_of
from keepers import KeptJob
from peft import PeftModel
from trainers import DATA, LONE, TOKENS, Managed, folders_in, make_trainer, train
from training import Setup, transformer
from transformers.trainer_utils import get_last_checkpoint

from orchestrator import CheckpointError, CheckpointWarning


@pytest.mark.parametrize(
    "setup",
    [
        Setup("zero3", model="gpt2", peft="prompt", dropout=0.2),
        Setup("ddp", model="gpt2", dropout=0.2),
    ],
    ids=str,
)
def test_it_saves_trains_on_and_resumes_exactly(on_ranks, run, tmp_path, setup):
    stock, _ = on_ranks(
        2, train, transformers.Trainer, setup, tmp_path / "stock", save_strategy="no"
    )
    assert on_ranks(2, train, Managed, setup, run, out=tmp_path / "out")[0] == stock
    assert steps_of(run) == [2, 4, 6, 8]
    for step in (4, 6):  # within an epoch, and at its end
        resume = str(run / f"checkpoint-{step}")
        assert (
            on_ranks(2, train, Managed, setup, run, seed=2, resume=resume, save_strategy="no")[0]
            == stock
        )
    for folder in (tmp_path / "out", run / "checkpoint-8"):
        if setup.peft:
            PeftModel.from_pretrained(transformer("gpt2"), folder)
        else:
            transformers.GPT2LMHeadModel.from_pretrained(folder)


def test_it_resumes_at_another_world_size_and_engine(on_ranks, run):
    first, _ = on_ranks(
        2, train, Managed, Setup("zero2", model="gpt2"), run, max_steps=4, save_on_each_node=True
    )
    with warnings.catch_warnings(action="ignore"):
        resumed = train(Managed, LONE, run, seed=2, resume=True, max_steps=6)
    assert list(resumed) == [1, 2, 3, 4, 5, 6] and first.items() < resumed.items()


def test_limit_and_damage(run):
    unbroken = train(
        Managed, LONE, run, resume=True, save_total_limit=2, gradient_accumulation_steps=2
    )
    assert steps_of(run) == [6, 8]
    newest = Path(listed(run)[-1]["path"])
    assert folders_in(run) == [6, 8] and get_last_checkpoint(run) == str(newest.parent)
    flip_byte(newest / "rank-00000-model.safetensors", 9000)
    with pytest.warns(CheckpointWarning, match="damaged"):
        assert (
            train(Managed, LONE, run, seed=2, resume=True, gradient_accumulation_steps=2)
            == unbroken
        )


def test_the_best_model_is_kept_and_loaded_at_the_end(run, tmp_path):
    # The highest loss stands for "best", so that the best checkpoint is an early one.
    options = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
        "save_total_limit": 2,
    }
    stock = make_trainer(transformers.Trainer, LONE, tmp_path / "stock", **options)
    stock.train()
    ours = make_trainer(Managed, LONE, run, **options)
    ours.train()
    ours.save_model()
    assert steps_of(run) == folders_in(tmp_path / "stock") == [2, 8]
    assert ours.state.best_model_checkpoint == str(run / "checkpoint-2")
    assert_same(ours.model.state_dict(), stock.model.state_dict())
    assert_same(exported(run), exported(stock.state.best_model_checkpoint))


@pytest.mark.parametrize("form", ["{}", "{}/", "file://{}"])
def test_an_older_checkpoint_of_the_run_is_found_however_it_is_typed(run, form):
    train(Managed, LONE, run, max_steps=4)
    train(Managed, LONE, run, resume=form.format(listed(run)[0]["path"]), max_steps=3)
    assert steps_of(run) == [2, 4, 3]


@pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")
def test_it_may_save_more_often_than_it_evaluates(run):
    options = {"eval_strategy": "steps", "eval_steps": 4, "metric_for_best_model": "loss"}
    train(Managed, LONE, run, max_steps=6, save_total_limit=2, **options)
    assert steps_of(run)[-1] == 6 and len(steps_of(run)) == 2


def test_a_failed_save_ends_the_training(run):
    def full(chunks):
        raise OSError(errno.ENOSPC, "No space left on device")

    with on_write("rank-", full), pytest.raises(CheckpointError, match="step=2.*No space left"):
        train(Managed, LONE, run)


def test_the_data_goes_on_where_it_was_when_the_batch_size_has_changed(run):
    def rows_seen(size, steps):
        def record(model, arguments, batch):
            seen.extend(TOKENS.tolist().index(row) for row in batch["input_ids"].tolist())

        options = {"per_device_train_batch_size": size, "max_steps": steps}
        trainer, seen = make_trainer(Managed, LONE, run, **options), []
        trainer.model.register_forward_pre_hook(record, with_kwargs=True)
        trainer.train(resume_from_checkpoint=True)
        return seen

    first = rows_seen(4, steps=2)
    with pytest.warns(CheckpointWarning, match="batch size has changed from 4 to 2"):
        second = rows_seen(2, steps=4)
    assert sorted(first + second + rows_seen(2, steps=10)) == list(range(len(DATA)))


def test_a_smaller_batch_still_trains_to_max_steps(run):
    train(Managed, LONE, run, per_device_train_batch_size=len(DATA), max_steps=4)
    trainer = make_trainer(Managed, LONE, run, per_device_train_batch_size=2, max_steps=6)
    with pytest.warns(CheckpointWarning, match="batch size has changed"):
        assert trainer.train(resume_from_checkpoint=True).global_step == 6


def test_a_copy_without_its_subfolder_warns_of_the_optimizer(run, tmp_path):
    train(Managed, LONE, run, max_steps=2)
    copy = shutil.copytree(
        run / "checkpoint-2", tmp_path / "copy", ignore=shutil.ignore_patterns("step-*")
    )
    with pytest.warns(CheckpointWarning, match="has no optimizer"):
        train(Managed, LONE, tmp_path / "other", resume=str(copy), max_steps=3)


def test_it_takes_over_from_the_stock_trainer(run):
    unbroken = train(transformers.Trainer, LONE, run)
    assert train(Managed, LONE, run, seed=2, resume=str(run / "checkpoint-4")) == unbroken
    assert steps_of(run) == [6, 8]
    assert not (run / "checkpoint-8/optimizer.pt").exists(), "it would be that of the earlier run"


def test_sigterm_makes_it_save_once_more_and_end(run):
    class Preempt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 3:
                signal.raise_signal(signal.SIGTERM)

    unbroken = train(Managed, LONE, run / "unbroken")
    trainer = make_trainer(Managed, LONE, run)
    trainer.add_callback(Preempt())
    trainer.train()
    assert trainer.stopped and steps_of(run) == [2, 3]
    assert train(Managed, LONE, run, seed=2, resume=True) == unbroken


def test_a_restart_goes_on_from_its_snapshot(run):
    class Keeping(Managed):
        snapshot_every = 1

        def training_step(self, *arguments):
            steps.append(self.state.global_step + 1)
            assert steps != [1, 2, 3, 4, 5, 6], "a failure"
            return super().training_step(*arguments)

    job, steps = KeptJob(), []
    with pytest.raises(AssertionError, match="a failure"):
        job.attempt("a", lambda rank: train(Keeping, LONE, run, save_steps=4))
    with patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT="1"):
        (losses,) = job.attempt("a", lambda rank: train(Keeping, LONE, run, 2, save_steps=4))
    assert steps[6:] == [6, 7, 8] and steps_of(run) == [4, 8]
    assert losses == train(Managed, LONE, run / "unbroken")


def test_it_saves_by_time_and_without_the_frozen_base(run):
    class Frugal(Managed):
        save_every, save_frozen = "0.000001s", False

    lora = Setup("plain", 1, model="llama", peft="lora")
    train(Frugal, lora, run, save_strategy="no", max_steps=2, lr_scheduler_type="constant")
    assert folders_in(run)[0] == 1 and not list(run.rglob("*-frozen.safetensors"))
    resumed = train(Frugal, lora, run, resume=True, lr_scheduler_type="constant")
    assert resumed == train(transformers.Trainer, lora, run / "stock", lr_scheduler_type="constant")


@pytest.mark.parametrize("change", ["gone", "other parameters"])
def test_it_refuses_a_trainer_whose_steps_have_moved(run, monkeypatch, change):
    trainer, name = make_trainer(Managed, LONE, run), "_save_checkpoint"
    if change == "gone":
        monkeypatch.delattr(transformers.Trainer, name)
    else:
        monkeypatch.setattr(transformers.Trainer, name, lambda self, renamed: None)
    with pytest.raises(CheckpointError, match=rf"{name}\(\).*Install 'transformers>="):
        trainer.train()
    assert trainer.state.global_step == 0
