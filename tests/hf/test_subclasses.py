"""Subclasses that save and load things of their own. The oracle is the subclass without us."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_same, exported, flip_byte, steps_of
from trainers import LONE, Crash, folders_in, train
from training import Setup

from orchestrator import CheckpointError, list_checkpoints
from orchestrator.hf import ManagedSaves

STEPS = [
    ("_save", "_load_from_checkpoint"),
    ("save_model", "_load_from_checkpoint"),
    ("_save_checkpoint", "_load_optimizer_and_scheduler"),
    ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
    ("_save_rng_state", "_load_rng_state"),
    ("_save_scaler", "_load_scaler"),
]


class Counting(transformers.Trainer):
    """Its loss depends on a count, which its subclasses keep in a file."""

    count = 0

    def compute_loss(self, *arguments, **keywords):
        self.count += 1
        return super().compute_loss(*arguments, **keywords) * self.count


def keeping_count(save, load):
    def write(self, folder, *arguments, **keywords):
        getattr(super(kind, self), save)(folder, *arguments, **keywords)
        if save == "_save_checkpoint":
            folder = f"{self.args.output_dir}/checkpoint-{self.state.global_step}"
        if self.args.should_save:
            Path(folder, "model_count.bin").write_text(str(self.count))

    def read(self, folder, *arguments):
        getattr(super(kind, self), load)(folder, *arguments)
        if folder:
            self.count = int(Path(folder, "model_count.bin").read_text())

    kind = type("Keeping", (Counting,), {save: write, load: read})
    return kind


def managed(kind, order=1, **settings):
    return type("Managed", (ManagedSaves, kind)[::order], settings)


def broken(kind, run, setup=LONE, **options):
    with pytest.raises(AssertionError, match="a failure"):
        train(kind, setup, run, callbacks=[Crash(5)], **options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("stock")
    return train(Counting, LONE, run, out=run / "out"), exported(run / "out")


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("save", "load"), STEPS)
def test_its_own_state_comes_back(unbroken, run, tmp_path, save, load, order):
    kind, out = managed(keeping_count(save, load), order), tmp_path / "out"
    broken(kind, run, save_total_limit=1)
    assert train(kind, LONE, run, 2, True, out, save_total_limit=1) == unbroken[0]
    assert folders_in(run) == steps_of(run) == [8]
    assert_same(exported(run / "checkpoint-8"), unbroken[1])
    assert (out / "model_count.bin").exists() == (save in ("_save", "save_model"))


@pytest.mark.parametrize("fault", ["no folder", "damage", "a copy", "a rollback"])
def test_its_files_are_of_the_step_that_is_resumed(unbroken, run, tmp_path, fault):
    kind, resume = managed(keeping_count(*STEPS[0])), True
    broken(kind, run)
    newest = Path(list_checkpoints(run)[-1].path)
    if fault == "no folder":
        newest.rename(run / newest.name)
        shutil.rmtree(newest.parent)
    elif fault == "damage":
        flip_byte(newest / "rank-00000-model.safetensors", 9000)
    elif fault == "a copy":
        resume = str(shutil.copytree(run / "checkpoint-2", tmp_path / "copy"))
    else:
        resume = str(run / "checkpoint-2")
    assert train(kind, LONE, run, 2, resume) == unbroken[0]


def on_two_ranks(run, engine):
    kind, setup = keeping_count(*STEPS[3]), Setup(engine, model="gpt2", dropout=0.2)
    broken(managed(kind), run, setup)
    return train(managed(kind), setup, run, 2, True), train(kind, setup, run / "stock")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_on_several_ranks(on_ranks, run, engine):
    for resumed, stock in on_ranks(2, on_two_ranks, run, engine):
        assert resumed == stock


class FreshOptimizer(transformers.Trainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        pass


class OtherRate(transformers.Trainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.optimizer.param_groups[0]["lr"] = 0.1


class OnlyTheHead(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        folder.mkdir()
        torch.save(model.lm_head.state_dict(), folder / "head.bin")


@pytest.mark.parametrize("kind", [FreshOptimizer, OtherRate])
def test_what_it_changes_on_loading_stays_so(run, tmp_path, kind):
    def resumed(kind, run):
        broken(kind, run)
        return train(kind, LONE, run, 2, True)

    assert resumed(managed(kind), run) == resumed(kind, tmp_path / "stock")


def test_callbacks_hear_of_a_folder_that_it_has_written_alone(run):
    class Listening(transformers.TrainerCallback):
        def on_save(self, args, state, control, **others):
            told.append(state.global_step)

    told = []
    train(managed(OnlyTheHead), LONE, run, callbacks=[Listening()], max_steps=4)
    assert told == [2, 4] and len(list(run.glob("checkpoint-*/head.bin"))) == 2


def test_where_its_files_could_not_be_kept_it_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kind = keeping_count(*STEPS[0])
    with pytest.raises(CheckpointError, match="its own _load_from_checkpoint, _save.*a mount"):
        train(managed(kind), LONE, "memory://run")
    with pytest.raises(CheckpointError, match="in place of snapshot_every"):
        train(managed(kind, snapshot_every=1), LONE, run)
