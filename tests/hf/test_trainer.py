"""`ManagedSaves` on the real Trainer."""

import errno
import os
import shutil
import signal
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from agents import JobWithAgents
from helpers import assert_same, exported, flip_byte, listed, on_write, steps_of
from peft import PeftModel
from trainers import DATA, LONE, TOKENS, Crash, Managed, folders_in, make_trainer, train
from training import Setup, transformer
from transformers.trainer_utils import get_last_checkpoint

from orchestrator import CheckpointError, CheckpointWarning
from orchestrator.hf import ManagedSaves
from orchestrator.storage.local import LocalPath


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


@pytest.mark.parametrize(("before", "now", "steps"), [(2, 8, 8 + 4), (8, 4, 2 + 8)])
def test_another_batch_size_trains_the_epochs_that_are_left(run, before, now, steps):
    options = {"max_steps": -1, "num_train_epochs": 2, "save_steps": 1}
    first = make_trainer(Managed, LONE, run, per_device_train_batch_size=before, **options)
    first.add_callback(Crash(16 // before))
    with pytest.raises(AssertionError, match="a failure"):
        first.train()
    trainer = make_trainer(Managed, LONE, run, per_device_train_batch_size=now, **options)
    with pytest.warns(CheckpointWarning, match="batch size has changed"):
        trainer.train(resume_from_checkpoint=True)
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "loss" in entry]
    assert (trainer.state.epoch, trainer.state.global_step) == (2, steps)
    assert rates[-1] == pytest.approx(0.02 / steps) and folders_in(run)[-1] == steps


@pytest.mark.filterwarnings("ignore:the global batch size")
@pytest.mark.parametrize(
    ("size", "order", "reason"),
    [(5, "random", "not a whole number of steps of 5"), (2, "group_by_length", "order depends")],
)
def test_a_place_that_other_batches_cannot_go_on_from_is_refused(run, size, order, reason):
    options = {"train_sampling_strategy": order, "resume": True}
    train(Managed, LONE, run, per_device_train_batch_size=4, max_steps=2, **options)
    options |= {"per_device_train_batch_size": size, "max_steps": 3}
    with pytest.raises(CheckpointError, match=f"8 samples into its epoch.*{reason}.*exact_data"):
        train(Managed, LONE, run, **options)
    accepting = type("Accepting", (Managed,), {"exact_data": False})
    assert list(train(accepting, LONE, run, **options)) == [1, 2, 3]


class SmallDevice(transformers.Trainer):
    def training_step(self, model, inputs, *others):
        if len(inputs["input_ids"]) > 4:
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(model, inputs, *others)


class OwnOrder(transformers.Trainer):
    def _get_train_sampler(self, *data):
        return torch.utils.data.SubsetRandomSampler(range(6), torch.Generator().manual_seed(0))


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA[:10])


def stream(rows):
    datasets = pytest.importorskip("datasets")  # the oldest libraries come without it
    data = datasets.Dataset.from_list(DATA[:rows]).with_format("torch")
    return data.to_iterable_dataset(2).shuffle(seed=1, buffer_size=4)


BY_EPOCH = {"eval_strategy": "epoch", "data": DATA[:6]}
PATIENT = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SmallDevice, lambda: {"auto_find_batch_size": True, "per_device_train_batch_size": 6}),
        (transformers.Trainer, lambda: {"data": stream(6)}),
        (transformers.Trainer, lambda: {"data": Rows(), "gradient_accumulation_steps": 2}),
        (transformers.Trainer, lambda: {"train_sampling_strategy": "group_by_length"}),
        (OwnOrder, dict),
        (transformers.Trainer, lambda: BY_EPOCH),
        (
            transformers.Trainer,
            lambda: PATIENT | {"callbacks": [transformers.EarlyStoppingCallback(6, 9.0)]},
        ),
    ],
    ids=["found size", "stream", "short step", "by length", "generator", "epoch's end", "patience"],
)
def test_a_run_that_is_broken_twice_equals_an_unbroken_one(run, kind, options):
    def history(trainer):
        keys = ("step", "loss", "eval_loss")
        return [[entry.get(key) for key in keys] for entry in trainer.state.log_history]

    unbroken = make_trainer(kind, LONE, run / "stock", save_strategy="no", **options())
    unbroken.train()
    managed = type("Managed", (ManagedSaves, kind), {"save_every": 1})
    for after in (3, 5):  # at the first epoch's end, if it is a short one, and within the second
        trainer = make_trainer(managed, LONE, run, save_strategy="no", **options())
        trainer.add_callback(Crash(after))
        with pytest.raises(AssertionError, match="a failure"):
            trainer.train(resume_from_checkpoint=True)
    trainer = make_trainer(managed, LONE, run, 2, save_strategy="no", **options())
    trainer.train(resume_from_checkpoint=True)
    assert history(trainer) == history(unbroken)


def test_resume_skip_keeps_a_new_weight_decay(run):
    train(Managed, LONE, run, max_steps=2)
    kind = type("Skipping", (Managed,), {"resume_skip": ["weight_decay"]})
    (trainer := make_trainer(kind, LONE, run, max_steps=3, weight_decay=0.5)).train(True)
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.5


def test_ranks_that_would_each_train_alone_are_refused(run, monkeypatch):
    monkeypatch.setenv("TEST_DEVICE", "cpu")
    trainer = make_trainer(Managed, LONE, run)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CheckpointError, match="use_cpu=True"):
        trainer.train()


def test_a_smaller_batch_still_trains_to_max_steps(run):
    train(Managed, LONE, run, per_device_train_batch_size=len(DATA), max_steps=4)
    trainer = make_trainer(Managed, LONE, run, per_device_train_batch_size=2, max_steps=6)
    with pytest.warns(CheckpointWarning, match="batch size has changed"):
        assert trainer.train(resume_from_checkpoint=True).global_step == 6


def test_a_copy_without_its_subfolder_is_refused(run, tmp_path):
    train(Managed, LONE, run, max_steps=2)
    copy = shutil.copytree(
        run / "checkpoint-2", tmp_path / "copy", ignore=shutil.ignore_patterns("step-*")
    )
    with pytest.raises(CheckpointError, match="has no optimizer.*resume_skip"):
        train(Managed, LONE, tmp_path / "other", resume=str(copy), max_steps=3)


def test_it_takes_over_from_the_stock_trainer(run):
    unbroken = train(transformers.Trainer, LONE, run)
    assert train(Managed, LONE, run, seed=2, resume=str(run / "checkpoint-4")) == unbroken
    assert steps_of(run) == [6, 8]
    assert not (run / "checkpoint-8/optimizer.pt").exists(), "it would be that of the earlier run"


class Preempt(transformers.TrainerCallback):
    def __init__(self, after):
        self.after = after

    def on_step_begin(self, args, state, control, **others):
        if state.global_step == self.after:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("accumulation", [1, 5])  # with 5, the epoch's last step is a short one
def test_sigterm_makes_it_save_once_more_and_end(run, accumulation):
    options = {"gradient_accumulation_steps": accumulation, "max_steps": 5}
    unbroken = train(transformers.Trainer, LONE, run / "stock", save_strategy="no", **options)
    trainer = make_trainer(Managed, LONE, run, callbacks=[Preempt(2)], **options)
    trainer.train()
    assert trainer.stopped and steps_of(run) == [2, 3]
    assert train(Managed, LONE, run, seed=2, resume=True, **options) == unbroken


@pytest.mark.parametrize(("save_steps", "stop"), [(2, 3), (1, 2), (2, 2)])
def test_an_earlier_failure_does_not_cancel_the_save_at_a_stop(run, save_steps, stop):
    def full_at_first(chunks):
        if not failed:
            failed.append(True)
            raise OSError(errno.ENOSPC, "No space left on device")
        return chunks

    class Slow(Preempt):
        def on_step_end(self, args, state, control, **others):
            if trainer._in_flight:
                trainer._in_flight.published.exception()

    failed = []
    trainer = make_trainer(Managed, LONE, run, callbacks=[Slow(stop - 1)], save_steps=save_steps)
    with on_write("rank-", full_at_first), pytest.raises(CheckpointError, match="No space left"):
        trainer.train()
    assert trainer.stopped and steps_of(run) == folders_in(run) == [stop]


@pytest.mark.parametrize("tier", ["memory", "local"])
def test_a_restart_goes_on_from_its_snapshot(run, tmp_path, tier):
    class Keeping(Managed):
        snapshot_every, snapshot_path = 1, tmp_path / "disk" if tier == "local" else None

        def training_step(self, *arguments):
            self._checkpoints.wait()  # or a snapshot might be skipped
            steps.append(self.state.global_step + 1)
            assert steps != [1, 2, 3, 4, 5, 6], "a failure"
            return super().training_step(*arguments)

    job, steps = JobWithAgents(), []
    with pytest.raises(AssertionError, match="a failure"):
        job.attempt("a", lambda rank: train(Keeping, LONE, run, save_steps=4))
    with patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT="1"):
        (losses,) = job.attempt("a", lambda rank: train(Keeping, LONE, run, 2, save_steps=4))
    assert steps[6:] == [6, 7, 8] and steps_of(run) == [4, 8]
    assert losses == train(Managed, LONE, run / "unbroken") and not [*tmp_path.glob("disk/*")]


def test_a_requeued_trainer_finishes_the_last_save_from_its_disk(run, tmp_path):
    class OnDisk(Managed):
        snapshot_path = tmp_path / "disk"

    def write(file, chunks):
        assert not file.path.startswith(f"{run}/step-00000008") or "rank-" not in file.name
        real(file, chunks)

    real = LocalPath.write
    with patch.object(LocalPath, "write", write), pytest.raises(CheckpointError):
        train(OnDisk, LONE, run, save_steps=4)
    assert steps_of(run) == [4]
    losses = train(OnDisk, LONE, run, 2, resume=True, save_steps=4)
    assert steps_of(run) == [4, 8] and not [*tmp_path.glob("disk/*")]
    assert losses == train(Managed, LONE, run, 3, resume=True)
    assert losses == train(transformers.Trainer, LONE, tmp_path / "stock", save_strategy="no")


def test_it_saves_by_time_and_without_the_frozen_base(run):
    class Frugal(Managed):
        save_every, save_frozen = "0.000001s", False

    lora = Setup("plain", 1, model="llama", peft="lora")
    train(Frugal, lora, run, save_strategy="no", max_steps=2, lr_scheduler_type="constant")
    assert folders_in(run)[0] == 1 and not list(run.rglob("*-frozen.safetensors"))
    resumed = train(Frugal, lora, run, resume=True, lr_scheduler_type="constant")
    assert resumed == train(transformers.Trainer, lora, run / "stock", lr_scheduler_type="constant")


@pytest.mark.parametrize("change", ["gone", "other parameters"])
def test_it_refuses_a_trainer_whose_hooks_have_changed(run, monkeypatch, change):
    trainer, name = make_trainer(Managed, LONE, run), "_save_checkpoint"
    if change == "gone":
        monkeypatch.delattr(transformers.Trainer, name)
    else:
        monkeypatch.setattr(transformers.Trainer, name, lambda self, renamed: None)
    with pytest.raises(CheckpointError, match=rf"{name}\(\).*Install 'transformers>="):
        trainer.train()
    assert trainer.state.global_step == 0
