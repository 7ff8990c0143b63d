"""`ManagedSaves` on the real Trainer."""

import errno
import os
import signal
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from helpers import assert_same, exported, flip_byte, listed, on_write, steps_of
from keepers import KeptJob
from peft import PeftModel
from training import VOCABULARY, Setup, deepspeed_config, import_deepspeed, transformer
from transformers.trainer_utils import get_last_checkpoint

from orchestrator import CheckpointError, CheckpointWarning
from orchestrator.hf import ManagedSaves

TOKENS = torch.randint(3, VOCABULARY, (24, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


class Managed(ManagedSaves, transformers.Trainer):
    pass


def make_trainer(kind, setup, run, seed=1, **options):
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    model = setup.plain_model(seed)
    if setup.engine.startswith("zero"):
        import_deepspeed()
        options["deepspeed"] = deepspeed_config(setup.engine) | {
            "gradient_accumulation_steps": "auto"
        }
    defaults = {
        "max_steps": 8,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 0.02,
        "max_grad_norm": 0.0,
        "per_device_train_batch_size": 2,
    }
    arguments = transformers.TrainingArguments(
        str(run),
        use_cpu=True,
        disable_tqdm=True,
        optim="adamw_torch",
        **defaults | options,
    )
    return kind(model=model, args=arguments, train_dataset=DATA, eval_dataset=DATA[:4])


def losses_of(trainer):
    return {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}


def train(kind, setup, run, seed=1, resume=None, out=None, **options):
    with patch.dict(os.environ):  # TrainingArguments leaves its settings there
        trainer = make_trainer(kind, setup, run, seed, **options)
        trainer.train(resume_from_checkpoint=resume)
        if out:
            trainer.save_model(str(out))
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    return losses_of(trainer)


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
    if setup.peft:
        PeftModel.from_pretrained(transformer("gpt2"), tmp_path / "out")
    else:
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out")


def test_it_resumes_at_another_world_size_and_engine(on_ranks, run):
    first, _ = on_ranks(
        2, train, Managed, Setup("zero2", model="gpt2"), run, max_steps=4, save_on_each_node=True
    )
    with warnings.catch_warnings(action="ignore"):
        resumed = train(Managed, LONE, run, seed=2, resume=True, max_steps=6)
    assert list(resumed) == [1, 2, 3, 4, 5, 6] and first.items() < resumed.items()


LONE = Setup("plain", 1, model="gpt2", dropout=0.2)


def test_limit_links_and_damage(run):
    unbroken = train(
        Managed, LONE, run, resume=True, save_total_limit=2, gradient_accumulation_steps=2
    )
    assert steps_of(run) == [6, 8]
    assert sorted(path.name for path in run.glob("checkpoint-*")) == [
        "checkpoint-6",
        "checkpoint-8",
    ]
    newest = Path(get_last_checkpoint(run)).resolve()
    assert str(newest) == listed(run)[-1]["path"]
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
    kept = sorted(
        int(path.name.split("-")[1]) for path in (tmp_path / "stock").glob("checkpoint-*")
    )
    assert steps_of(run) == kept == [2, 8]
    assert ours.state.best_model_checkpoint == listed(run)[0]["path"]
    assert_same(ours.model.state_dict(), stock.model.state_dict())
    assert_same(exported(run), exported(stock.state.best_model_checkpoint))


@pytest.mark.parametrize("form", ["{}", "{}/", "file://{}"])
def test_an_older_checkpoint_of_the_run_is_found_however_it_is_typed(run, form):
    train(Managed, LONE, run, max_steps=4)
    train(Managed, LONE, run, resume=form.format(listed(run)[0]["path"]), max_steps=4)
    assert steps_of(run) == [2, 4, 4]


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


def test_it_takes_over_from_the_stock_trainer(run):
    unbroken = train(transformers.Trainer, LONE, run)
    assert train(Managed, LONE, run, seed=2, resume=str(run / "checkpoint-4")) == unbroken
    assert steps_of(run) == [6, 8]
    assert not (run / "checkpoint-8").is_symlink()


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
        snapshot_steps = 1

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
