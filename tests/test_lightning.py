"""`ManagedCheckpoint`. The oracle is a fit that has no such callback."""

import os
import signal
import warnings
from functools import partial
from unittest.mock import patch

import lightning
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, steps_of
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch import callbacks, strategies
from torch.utils.data import DataLoader
from training import VOCABULARY, Net, deepspeed_config, import_deepspeed

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning
from orchestrator.lightning import ManagedCheckpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)

TOKENS = torch.randint(3, VOCABULARY, (16, 6), generator=torch.Generator().manual_seed(0))


class Module(lightning.LightningModule):
    def __init__(self, interval):
        super().__init__()
        self.net, self.interval = Net(dropout=0.2).requires_grad_(True), interval
        self.batches_seen = 0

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


def fit(*extra, seed=1, strategy=None, interval="step", diary=None, loader=DataLoader, **options):
    with patch.dict(os.environ), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        torch.manual_seed(seed)
        module, diary = Module(interval), diary or Diary()
        if strategy:
            options |= {"strategy": strategy_for(strategy), "devices": dist.get_world_size()}
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            callbacks=[diary, *extra],
            enable_checkpointing=False,
            **quiet | {"max_epochs": 3} | options,
        )
        trainer.fit(
            module, loader(TOKENS, 4 // trainer.world_size, True), DataLoader(TOKENS[:4], 2)
        )
    return diary.entries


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


def unbroken_and_broken(run, strategy):
    broken = [broken_fit(run / str(at), at, strategy=strategy) for at in (4, 6)]
    return fit(strategy=strategy), *broken


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2", "zero3"])
def test_under_each_strategy(on_ranks, run, strategy):
    for unbroken, at_the_edge, within in on_ranks(2, unbroken_and_broken, run, strategy):
        assert unbroken == at_the_edge == within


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


@pytest.mark.parametrize("at", [2, 6])
def test_a_loader_with_workers_that_configure_optimizers_has_started(run, at):
    loader = partial(DataLoader, num_workers=1, persistent_workers=True)
    options = {"loader": loader, "interval": "cosine", "max_epochs": 2}
    assert broken_fit(run, at, **options) == fit(**options)


def test_state_cannot_take_our_own_names(run):
    with pytest.raises(CheckpointError, match="rename yours"):
        ManagedCheckpoint(run, state={"lightning": {}})


def test_sigterm_saves_and_returns(run):
    checkpoint = ManagedCheckpoint(run)
    fit(checkpoint, diary=Diary(5, sigterm=True))
    assert checkpoint.stopped and steps_of(run) == [4, 6]
    assert fit(ManagedCheckpoint(run), seed=2) == fit()


def first_steps(run):
    return fit(ManagedCheckpoint(run), strategy="fsdp", max_steps=6)


def test_it_resumes_at_another_world_size(on_ranks, run):
    first, _ = on_ranks(2, first_steps, run)
    with pytest.warns(CheckpointWarning, match="number of ranks"):
        resumed = fit(ManagedCheckpoint(run), seed=2)
    assert resumed[:9] == first[:9] and steps_of(run)[-1] == 12


def test_with_larger_batches_it_goes_on_from_the_same_share_of_the_epoch(run):
    def doubled(data, size, shuffle):
        return DataLoader(data, 2 * size, shuffle)

    fit(ManagedCheckpoint(run), max_steps=2)
    fit(ManagedCheckpoint(run), loader=doubled, max_epochs=1)
    assert steps_of(run) == [2, 3]


def test_a_lightning_whose_loops_have_moved_is_refused(run, monkeypatch):
    monkeypatch.delattr(lightning.pytorch.loops._FitLoop, "_load_combined_loader_states")
    with pytest.raises(CheckpointError, match="_load_combined_loader_states.*Install"):
        fit(ManagedCheckpoint(run))


@pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")
def test_a_loop_continues_lightnings_own_checkpoint(run, tmp_path):
    """With the inner model alone, and a batch that is always the same."""
    module, tokens = Module("step"), TOKENS[:2]
    module.net.eval()  # Lightning keeps no random state
    saving = callbacks.ModelCheckpoint(tmp_path / "theirs", every_n_train_steps=3)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=5, callbacks=[saving], **quiet)
    trainer.fit(module, DataLoader(tokens.repeat(5, 1), batch_size=2))

    net = Net(dropout=0.0).requires_grad_(True)
    optimizer = torch.optim.AdamW(net.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)
    with Checkpointer(run, net, optimizer, state={"scheduler": scheduler}) as checkpoints:
        done = checkpoints.restore(tmp_path / "theirs", resume=True)
    for _ in range(done, 5):
        net(tokens, tokens)["loss"].backward()
        for each in (optimizer.step, scheduler.step, optimizer.zero_grad):
            each()
    assert done == 3
    assert_same(net.state_dict(), module.net.state_dict())
