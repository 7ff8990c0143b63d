"""`ManagedCheckpoint`. The oracle is a fit that has no such callback."""

import copy
import errno
import os
import shutil
import signal
import warnings
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import lightning
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from helpers import assert_same, command, exported, on_write, steps_of
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch import callbacks, strategies
from torch.utils.data import DataLoader, DistributedSampler
from training import VOCABULARY, Net, deepspeed_config, import_deepspeed

from orchestrator import Checkpointer, CheckpointError, list_checkpoints
from orchestrator.lightning import ManagedCheckpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)

TOKENS = torch.randint(3, VOCABULARY, (16, 6), generator=torch.Generator().manual_seed(0))


class Module(lightning.LightningModule):
    def __init__(self, interval):
        super().__init__()
        self.net, self.interval = Net(dropout=0.2).requires_grad_(True), interval
        self.batches_seen, self.average = 0, {}

    def training_step(self, tokens):
        self.batches_seen += 1
        return self.net(tokens, tokens)["loss"]

    def validation_step(self, tokens):
        self.log("val", self.net(tokens, tokens)["loss"], sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.02)
        if self.interval == "cosine":
            steps = self.trainer.estimated_stepping_batches
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)]
        if self.interval == "plateau":
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return [optimizer], [{"scheduler": schedule, "monitor": "val"}]
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": schedule, "interval": self.interval}]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["seen"] = self.batches_seen

    def on_load_checkpoint(self, checkpoint):
        self.batches_seen = checkpoint["seen"]


class Diary(lightning.Callback):
    """All that has happened, as its state. It fails or is signalled before batch number `at`."""

    def __init__(self, at=None, sigterm=False):
        self.entries, self.at, self.sigterm = [], at, sigterm

    def on_train_batch_start(self, trainer, module, *batch):
        if module.batches_seen == self.at:
            assert self.sigterm, "a failure"
            signal.raise_signal(signal.SIGTERM)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        place = (trainer.current_epoch, index, trainer.global_step, module.batches_seen)
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        self.entries.append([*place, rate, outputs["loss"].item()])

    def on_train_epoch_start(self, trainer, module):
        self.entries.append(f"epoch {trainer.current_epoch} begins")

    def on_train_epoch_end(self, trainer, module):
        self.entries.append(f"epoch {trainer.current_epoch} ends")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.entries.append(trainer.callback_metrics["val"].item())

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


def strategy_for(name):
    """Lightning refuses FSDP and DeepSpeed on CPUs, though both libraries run there."""
    options = {"cluster_environment": TorchElasticEnvironment(), "process_group_backend": "gloo"}
    if name == "ddp":
        return strategies.DDPStrategy(**options)
    if name == "fsdp":

        class Fsdp(strategies.FSDPStrategy):
            def _setup_model(self, model):
                return torch.distributed.fsdp.FullyShardedDataParallel(
                    model, device_id=torch.device("cpu"), **self.kwargs
                )

        return Fsdp(**options)
    import_deepspeed()

    class DeepSpeed(strategies.DeepSpeedStrategy):
        def setup_environment(self):
            self.accelerator.setup_device(self.root_device)
            self.set_world_ranks()
            import_deepspeed().init_distributed("gloo")

        def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
            parts = {"model": model, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
            return import_deepspeed().initialize(config=self.config, **parts)[:2]

    return DeepSpeed(config=deepspeed_config(name), **options)


def fit(*extra, **options):
    return fitted(*extra, **options)[0]


def fitted(
    *extra,
    seed=1,
    strategy=None,
    interval="step",
    diary=None,
    loader=DataLoader,
    kind=Module,
    ckpt_path=None,
    **options,
):
    """All that has happened, and the module."""
    with patch.dict(os.environ), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        torch.manual_seed(seed)
        module, diary = kind(interval), diary or Diary()
        if strategy:
            options |= {"strategy": strategy_for(strategy), "devices": dist.get_world_size()}
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            callbacks=[diary, *extra],
            enable_checkpointing=any(isinstance(e, callbacks.ModelCheckpoint) for e in extra),
            **quiet | {"max_epochs": 3} | options,
        )
        data = loader(TOKENS, 4 // trainer.world_size, True), DataLoader(TOKENS[:4], 2)
        trainer.fit(module, *data, ckpt_path=ckpt_path)
    return diary.entries, module


def broken_fit(run, at, save_every=1, **options):
    with pytest.raises(AssertionError, match="a failure"):
        fit(ManagedCheckpoint(run, save_every=save_every), diary=Diary(at), **options)
    return fit(ManagedCheckpoint(run, save_every=save_every), seed=2, **options)


@pytest.mark.parametrize("at", [2, 4, 5, 11])  # an epoch has 4 batches
@pytest.mark.parametrize(
    "options",
    [
        {"interval": "step", "val_check_interval": 2},
        {"interval": "epoch", "accumulate_grad_batches": 2},
        {"interval": "plateau", "num_sanity_val_steps": 0},
    ],
    ids=lambda options: options["interval"],
)
def test_a_resumed_fit_equals_an_unbroken_one(run, at, options):
    assert broken_fit(run, at, **options) == fit(**options)


@pytest.mark.parametrize("at", [4, 6])
def test_a_fit_resumes_from_a_snapshot_on_disk(run, tmp_path, at):
    options = {"save_every": 1000, "snapshot_every": 1, "snapshot_path": tmp_path / "disk"}
    with pytest.raises(AssertionError, match="a failure"):
        fit(ManagedCheckpoint(run, **options), diary=Diary(at))
    assert not list_checkpoints(run) and list_checkpoints(tmp_path / "disk")
    assert fit(ManagedCheckpoint(run, **options), seed=2) == fit()
    assert steps_of(run) == [12] and not [*(tmp_path / "disk").iterdir()]


def unbroken_and_broken(run, strategy):
    broken = [broken_fit(run / str(at), at, strategy=strategy) for at in (4, 6)]
    return fit(strategy=strategy), *broken


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_under_each_strategy(on_ranks, run, strategy):
    for unbroken, at_the_edge, within in on_ranks(2, unbroken_and_broken, run, strategy):
        assert unbroken == at_the_edge == within


def broken_while_accumulating(run, strategy):
    options = {"strategy": strategy, "accumulate_grad_batches": 2, "val_check_interval": 1}
    with pytest.raises(AssertionError, match="a failure"):
        fit(ManagedCheckpoint(run, keep_best="val:min"), diary=Diary(5), **options)
    return fit(ManagedCheckpoint(run), seed=2, **options), fit(**options)


def test_a_validation_within_a_step_is_saved_with_its_gradients(run):
    resumed, unbroken = broken_while_accumulating(run, None)
    assert resumed == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero2"])
def test_several_ranks_that_accumulate_resume(on_ranks, run, strategy):
    for resumed, unbroken in on_ranks(2, broken_while_accumulating, run, strategy):
        assert resumed == unbroken


def across_epochs(run):
    """An epoch has 4 batches, so DeepSpeed's second step has batches of two epochs."""
    options = {"strategy": "zero2", "accumulate_grad_batches": 3, "max_epochs": 2}
    resumed = broken_fit(run, 7, save_every=None, **options)
    return resumed, fit(ManagedCheckpoint(run), seed=3, **options), fit(**options)


@pytest.mark.slow
def test_deepspeed_may_accumulate_over_an_epochs_end(on_ranks, run):
    for resumed, finished, unbroken in on_ranks(2, across_epochs, run):
        assert resumed == finished == unbroken


def test_with_resume_skip_the_schedule_goes_on_from_a_new_learning_rate(run):
    class Slower(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.001)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    def first_rate(entries):
        return entries[entries.index("epoch 2 begins") + 1][4]

    fit(ManagedCheckpoint(run), max_epochs=2, interval="epoch")
    resumed = fit(ManagedCheckpoint(run, resume_skip=["lr"]), kind=Slower)
    assert first_rate(resumed) == pytest.approx(first_rate(fit(kind=Slower)))


def test_a_stateful_loader_is_not_replayed(run):
    from torchdata.stateful_dataloader import StatefulDataLoader

    assert broken_fit(run, 6, loader=StatefulDataLoader) == fit(loader=StatefulDataLoader)


def test_by_default_each_epoch_is_saved_and_a_finished_fit_may_be_extended(run):
    first = fit(ManagedCheckpoint(run), max_epochs=2)
    assert fit(ManagedCheckpoint(run), seed=2, max_epochs=2) == first and steps_of(run) == [4, 8]
    assert fit(ManagedCheckpoint(run), seed=3) == fit()


def test_a_fit_that_max_steps_has_cut_short_goes_on_within_its_epoch(run):
    fit(ManagedCheckpoint(run), max_steps=6)
    assert steps_of(run) == [4, 6] and fit(ManagedCheckpoint(run), seed=2) == fit()


def test_early_stopping_keeps_its_count(run):
    def stopping():
        return callbacks.EarlyStopping("val", mode="max", patience=2)

    unbroken = fit(stopping(), max_epochs=9)
    fit(stopping(), ManagedCheckpoint(run), max_epochs=2)
    assert fit(stopping(), ManagedCheckpoint(run), seed=2, max_epochs=9) == unbroken
    assert "epoch 8 begins" not in unbroken
    assert fit(stopping(), ManagedCheckpoint(run), seed=3, max_epochs=9) == unbroken


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(next(module.net.children()))

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(next(module.net.children()), optimizer)


@pytest.mark.parametrize("at", [4, 6, 8])
def test_layers_that_were_unfrozen_stay_so(run, at):
    options = {"interval": "plateau"}
    with pytest.raises(AssertionError, match="a failure"):
        fit(Unfreezing(), ManagedCheckpoint(run, save_every=1), diary=Diary(at), **options)
    resumed = fit(Unfreezing(), ManagedCheckpoint(run), seed=2, **options)
    assert resumed == fit(Unfreezing(), **options)


class Normed(Module):
    def __init__(self, interval):
        super().__init__(interval)
        self.backbone = torch.nn.Sequential(torch.nn.Linear(6, 2), torch.nn.BatchNorm1d(2))

    def training_step(self, tokens):
        return super().training_step(tokens) + self.backbone(tokens.float())[:, 0].exp().mean()


class Swapping(Module):
    """It keeps an average, which its checkpoints have in place of the weights."""

    def on_train_batch_end(self, *batch):
        weights = self.state_dict()
        old = self.average or weights
        self.average = {n: ((old[n] + value) / 2).to(value.dtype) for n, value in weights.items()}

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["raw"] = dict(checkpoint["state_dict"])
        checkpoint["state_dict"].update(self.average)

    def on_load_checkpoint(self, checkpoint):
        super().on_load_checkpoint(checkpoint)
        self.average, checkpoint["state_dict"] = checkpoint["state_dict"], checkpoint["raw"]


class Gathering(Module):
    """Its learning rate depends on what it has gathered over each epoch."""

    def __init__(self, interval):
        super().__init__(interval)
        self.losses = torchmetrics.CatMetric()

    def training_step(self, tokens):
        loss = super().training_step(tokens)
        self.losses.update(loss.detach())
        for how in ("mean", "max"):
            self.log(how, loss.detach().round(), on_step=False, on_epoch=True, reduce_fx=how)
        return loss

    def on_train_epoch_end(self):
        logged = self.trainer.callback_metrics
        total = logged["mean"] + logged["max"] + self.losses.compute().sum()
        self.trainer.optimizers[0].param_groups[0]["lr"] = 1 / total.item()
        self.losses.reset()


def averaging():
    if not hasattr(callbacks, "WeightAveraging"):
        pytest.skip("it came with Lightning 2.6")
    return callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.7))


def swa(**options):
    return callbacks.StochasticWeightAveraging(0.005, 2, annealing_epochs=3, **options)


def pruning(**options):
    return callbacks.ModelPruning("l1_unstructured", amount=0.2, **options)


def case(name, make=lightning.Callback, kind=Module, is_slow=False):
    return pytest.param(make, kind, id=name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        case("averaging", averaging),
        case("swa", swa),
        case("pruning", pruning),
        case("hooks that swap the weights", kind=Swapping),
        case("means and metrics", kind=Gathering),
        case("swa with batch norm", swa, Normed, True),
        case("linear swa", partial(swa, annealing_strategy="linear"), Module, True),
        case("masks that stay", partial(pruning, make_pruning_permanent=False), Module, True),
        case("backbone", partial(callbacks.BackboneFinetuning, 1), Normed, True),
        case(
            "accumulation", partial(callbacks.GradientAccumulationScheduler, {1: 2}), Module, True
        ),
    ],
)
def test_a_fit_with_a_callback_or_hooks_ends_as_an_unbroken_one(run, make, kind):
    options = {"kind": kind, "interval": "epoch", "max_epochs": 4}
    entries, unbroken = fitted(make(), **options)
    for seed, at in enumerate((6, 8, 14), start=1):
        with pytest.raises(AssertionError, match="a failure"):
            fit(make(), ManagedCheckpoint(run, save_every=2), diary=Diary(at), seed=seed, **options)
    for _ in ("to the end", "with nothing left to do"):
        resumed = fitted(make(), ManagedCheckpoint(run), seed=9, **options)
        assert resumed[0] == entries
        assert_same(resumed[1].state_dict(), unbroken.state_dict())
        assert_same(resumed[1].average, unbroken.average)


@pytest.mark.parametrize(
    ("make", "kind"), [case("averaging", averaging), case("swa", swa), case("hooks", kind=Swapping)]
)
def test_readers_get_the_averaged_weights(run, tmp_path, make, kind):
    _, module = fitted(make(), ManagedCheckpoint(run, overlap=True), kind=kind)
    assert command("consolidate", run, tmp_path / "model").exit_code == 0
    assert_same(exported(tmp_path / "model"), module.average or module.state_dict())


def averaging_under_deepspeed(run):
    with pytest.raises(CheckpointError, match="WeightAveraging.*Use DDP"):
        fit(averaging(), ManagedCheckpoint(run), strategy="zero2")


@pytest.mark.slow
def test_an_average_that_could_not_resume_is_refused(on_ranks, run):
    on_ranks(2, averaging_under_deepspeed, run)


@pytest.mark.parametrize("change", ["a weight", "the rate", "no optimizer"])
def test_on_load_checkpoint_changes_what_it_would_under_lightning(run, tmp_path, change):
    class Changing(Module):
        def on_load_checkpoint(self, checkpoint):
            if change == "a weight":
                next(iter(checkpoint["state_dict"].values())).zero_()
            elif change == "the rate":
                checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.5
            else:
                checkpoint["optimizer_states"] = []

        def on_train_start(self):
            self.found = copy.deepcopy([self.state_dict(), self.trainer.optimizers[0].state_dict()])

    fit(callbacks.ModelCheckpoint(tmp_path, "theirs"), ManagedCheckpoint(run), max_epochs=1)
    options = {"kind": Changing, "max_epochs": 2}
    _, theirs = fitted(ckpt_path=tmp_path / "theirs.ckpt", **options)
    _, ours = fitted(ManagedCheckpoint(run), **options)
    torch.testing.assert_close(ours.found[0], theirs.found[0], rtol=0, atol=0)
    torch.testing.assert_close(ours.found[1]["state"], theirs.found[1]["state"], rtol=0, atol=0)
    assert ours.found[1]["param_groups"][0]["lr"] == theirs.found[1]["param_groups"][0]["lr"]


def test_a_save_has_only_the_metrics_of_its_own_weights_and_each_validation_is_ranked(run):
    saving = ManagedCheckpoint(run, save_every=5, keep_best=("val", "min"), keep_last=9)
    entries = fit(saving, val_check_interval=2, max_epochs=2)
    values = [entry for entry in entries if isinstance(entry, float)]
    found = {commit.step: commit.metrics.get("val") for commit in list_checkpoints(run)}
    assert {step: value for step, value in found.items() if value} == dict(
        zip((2, 4, 6, 8), values, strict=True)
    )


@pytest.mark.parametrize("at", [2, 6])
def test_a_loader_with_workers_that_configure_optimizers_has_started(run, at):
    loader = partial(DataLoader, num_workers=1, persistent_workers=True)
    options = {"loader": loader, "interval": "cosine", "max_epochs": 2}
    assert broken_fit(run, at, **options) == fit(**options)


def test_state_cannot_take_our_own_names(run):
    with pytest.raises(CheckpointError, match="rename yours"):
        ManagedCheckpoint(run, state={"lightning": {}})


@pytest.mark.parametrize(("accumulation", "steps"), [(1, [4, 5]), (2, [2, 3]), (3, [2, 3])])
def test_sigterm_saves_after_the_optimizers_step_and_returns(run, accumulation, steps):
    checkpoint, options = ManagedCheckpoint(run), {"accumulate_grad_batches": accumulation}
    fit(checkpoint, diary=Diary(4, sigterm=True), **options)
    assert checkpoint.stopped and steps_of(run) == steps
    assert fit(ManagedCheckpoint(run), seed=2, **options) == fit(**options)


class ByHand(Module):
    """It steps after every third batch, so gradients are pending at the ends of epochs."""

    def __init__(self, interval):
        super().__init__(interval)
        self.automatic_optimization = False

    def training_step(self, tokens):
        self.manual_backward(loss := super().training_step(tokens))
        if self.batches_seen % 3 == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss


@pytest.mark.parametrize("at", [1, 3])
def test_a_module_that_accumulates_by_hand_stops_and_resumes(run, at):
    fit(checkpoint := ManagedCheckpoint(run), diary=Diary(at, sigterm=True), kind=ByHand)
    assert checkpoint.stopped
    assert fit(ManagedCheckpoint(run), seed=2, kind=ByHand) == fit(kind=ByHand)


def test_gradients_that_are_pending_at_an_epochs_end_come_back(run):
    assert broken_fit(run, 5, save_every=None, kind=ByHand) == fit(kind=ByHand)


def test_an_earlier_failure_does_not_cancel_the_save_at_a_stop(run):
    def full_at_first(chunks):
        if not failed:
            failed.append(True)
            raise OSError(errno.ENOSPC, "No space left on device")
        return chunks

    checkpoint, failed = ManagedCheckpoint(run), []
    with on_write("rank-", full_at_first), pytest.raises(CheckpointError, match="No space left"):
        fit(checkpoint, diary=Diary(4, sigterm=True))
    assert checkpoint.stopped and steps_of(run) == [5]


class Recording(Module):
    def on_train_batch_start(self, batch, index):
        self.average.setdefault("rows", []).extend(TOKENS.tolist().index(r) for r in batch.tolist())


def rows_seen(run, exact_data=True, **options):
    saving = ManagedCheckpoint(run, exact_data=exact_data)
    return fitted(saving, kind=Recording, max_epochs=2, **options)[1].average["rows"]


def dealt(data, size, shuffle):
    ranks = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    return DataLoader(data, size, sampler=DistributedSampler(data, *ranks))


def first_steps(run):
    options = {"strategy": "fsdp", "loader": dealt}
    rows_seen(run / "whole epoch", max_steps=4, **options)
    return rows_seen(run / "within", max_steps=6, **options)


@pytest.mark.filterwarnings("ignore:.*number of ranks")
def test_at_another_world_size_the_data_goes_on_exactly_or_is_refused(on_ranks, run):
    first, second = on_ranks(2, first_steps, run)
    with pytest.raises(CheckpointError, match="2 batches into an epoch on 2 rank.*exact_data"):
        rows_seen(run / "within")  # a RandomSampler has another order
    accepting = shutil.copytree(run / "within", run / "accepting")
    assert len(rows_seen(accepting, exact_data=False)) == 8
    assert sorted(rows_seen(run / "whole epoch")) == list(range(16))
    rest = rows_seen(run / "within", loader=dealt)
    assert sorted(first[8:] + second[8:] + rest) == list(range(16))


def test_with_larger_batches_the_data_goes_on_exactly_or_is_refused(run):
    def doubled(data, size, shuffle):
        return DataLoader(data, 2 * size, shuffle)

    odd = run / "odd"
    first, _ = rows_seen(run, max_steps=6), rows_seen(odd, max_steps=3)
    assert sorted(first[16:] + rows_seen(run, loader=doubled, seed=2)) == list(range(16))
    with pytest.raises(CheckpointError, match="no step of today's loaders begins"):
        rows_seen(odd, loader=doubled)


def test_a_lightning_whose_loops_have_moved_is_refused(run, monkeypatch):
    monkeypatch.delattr(lightning.pytorch.loops._FitLoop, "_load_combined_loader_states")
    with pytest.raises(CheckpointError, match="_load_combined_loader_states.*Install"):
        fit(ManagedCheckpoint(run))


@pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")
@pytest.mark.parametrize("is_averaged", [False, True])
def test_a_loop_continues_lightnings_own_checkpoint(run, tmp_path, is_averaged):
    """With the inner model alone, and a batch that is always the same."""
    module, tokens, trained = Module("step"), TOKENS[:2], {}
    module.net.eval()  # Lightning keeps no random state
    saving = callbacks.ModelCheckpoint(tmp_path / "theirs", every_n_train_steps=3)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    given = [saving, averaging()] if is_averaged else [saving]
    trainer = lightning.Trainer(accelerator="cpu", max_steps=5, callbacks=given, **quiet)
    module.on_train_batch_end = lambda *_: trained.update(copy.deepcopy(module.net.state_dict()))
    trainer.fit(module, DataLoader(tokens.repeat(5, 1), batch_size=2))

    net = Net(dropout=0.0).requires_grad_(True)
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)
    with Checkpointer(run, net, optimizer, state={"scheduler": scheduler}) as checkpoints:
        with pytest.warns(match="state_dict") if is_averaged else nullcontext():  # it is not used
            done = checkpoints.restore(tmp_path / "theirs", resume=True)
    for _ in range(done, 5):
        net(tokens, tokens)["loss"].backward()
        for each in (optimizer.step, scheduler.step, optimizer.zero_grad):
            each()
    assert done == 3
    assert_same(net.state_dict(), trained)


def test_a_metric_that_is_not_finite_marks_no_checkpoint(run):
    class Undefined(Module):
        def validation_step(self, tokens):
            self.log("precision", torch.nan if self.current_epoch else 0.5)

    options = {"enable_checkpointing": False, "logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, callbacks=[ManagedCheckpoint(run)], **options)
    trainer.fit(Undefined("step"), DataLoader(TOKENS, 8), DataLoader(TOKENS, 8))
    assert [commit.is_finite for commit in list_checkpoints(run)] == [True, True]
