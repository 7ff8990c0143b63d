"""`restore(source, resume=True)`. The oracle is the other tool's run, unbroken."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers
from other_runs import SAVED_AT, resume_from, save_with
from torch import nn
from torch.distributed import fsdp
from torch.optim import lr_scheduler
from trainers import DATA, LONE, make_trainer
from training import OPTIMIZERS, Setup, Training

import orchestrator
from orchestrator import Checkpointer, CheckpointError, CheckpointWarning

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")
slow = pytest.mark.slow
PLAIN = Setup("plain", 1)


def check_resumes(on_ranks, folder, tool, saved, *others, kind=Training):
    _, unbroken = on_ranks(saved.ranks, save_with, tool, saved, folder / "theirs", kind)[0]
    for number, setup in enumerate((saved, *others)):
        arguments = folder / "theirs", setup, folder / f"run{number}", Training if number else kind
        resumed = on_ranks(setup.ranks, resume_from, *arguments)[0]
        assert resumed == (pytest.approx(unbroken, rel=1e-5) if number else unbroken), setup
    assert not (folder / "theirs.tripped").exists()


@pytest.mark.parametrize(
    ("tool", "saved", "others"),
    [
        ("torch.save", Setup("ddp"), [Setup("fsdp2", 3), Setup("zero2")]),
        ("dcp", Setup("fsdp2"), [PLAIN, Setup("zero3")]),
        ("deepspeed", Setup("zero3"), [Setup("fsdp1", 3)]),
        ("deepspeed", Setup("zero2"), [Setup("fsdp2", 3)]),
        pytest.param("torchtitan", Setup("fsdp2+tp", 4), [Setup("ddp")], marks=slow),
        pytest.param("deepspeed", Setup("zero0+bf16"), [], marks=slow),
        pytest.param("deepspeed", Setup("zero1+bf16+fp32grad"), [], marks=slow),
        pytest.param(
            "deepspeed",
            Setup("zero1", optimizer="sgd"),
            [Setup("ddp", optimizer="sgd")],
            marks=slow,
        ),
        pytest.param("universal", Setup("zero1", 3), [PLAIN], marks=slow),
    ],
    ids=str,
)
def test_a_run_goes_on_under_any_engine(on_ranks, tmp_path, tool, saved, others):
    check_resumes(on_ranks, tmp_path, tool, saved, *others)


class AsInVerl(Training):
    """One group, and under FSDP1 no original parameters."""

    def __init__(self, setup, seed):
        wrap = fsdp.FullyShardedDataParallel.__init__
        flat = lambda *given, **options: wrap(*given, **options | {"use_orig_params": False})  # noqa: E731
        with patch.object(fsdp.FullyShardedDataParallel, "__init__", flat):
            super().__init__(setup, seed)

    def make_optimizer(self, make):
        self.optimizer = make([{"params": self.model.parameters(), "weight_decay": 0.1}])
        self.scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.9)


@slow
@pytest.mark.parametrize(
    ("engine", "ranks", "kind"),
    [("hsdp", 4, Training), ("fsdp1", 3, Training), ("fsdp1", 3, AsInVerl)],
)
@pytest.mark.filterwarnings("ignore:.*number of ranks has changed")
def test_verl(on_ranks, tmp_path, engine, ranks, kind):
    saved = Setup(engine, ranks, "llama")
    check_resumes(on_ranks, tmp_path, "verl", saved, Setup("fsdp2", 2, "llama"), kind=kind)


@pytest.mark.parametrize("tool", ["torch.save", "accelerate", "accelerate-bin"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_random_state_goes_on_too(tmp_path, run, tool, optimizer):
    setup = Setup("plain", 1, "llama", optimizer=optimizer, dropout=0.3)
    _, unbroken = save_with(tool, setup, tmp_path / "theirs")
    if (tool, optimizer) in [("accelerate", "sgd"), ("accelerate-bin", "sgd")]:
        with pytest.raises(CheckpointError, match="does not say which step"):
            resume_from(tmp_path / "theirs", setup, run)
    else:
        assert resume_from(tmp_path / "theirs", setup, run) == unbroken


def train_with_the_trainer(setup, folder):
    """On one batch, so that a loop of our own can go on with the same."""
    trainer = make_trainer(transformers.Trainer, setup, folder, max_steps=6, weight_decay=0.1)
    trainer.train_dataset = DATA[:1] * 24
    with patch.dict("os.environ"):
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def go_on_in_a_loop(setup, source, run):
    model = setup.plain_model(seed=2).train()
    trained = [(n, p) for n, p in model.named_parameters() if p.requires_grad]
    undecayed = ("bias", "ln_", "norm")
    groups = [
        {"params": [p for n, p in trained if any(word in n for word in undecayed) == is_undecayed]}
        for is_undecayed in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.02)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, 6)
    with Checkpointer(run, model, optimizer, state={"schedule": scheduler}) as checkpoints:
        done = checkpoints.restore(source, resume=True)
    losses, tokens = [], DATA[0]["input_ids"].repeat(2, 1)
    count = 12 if setup.model == "gpt2" else 10  # of labels, as the Trainer counts them
    for _ in range(done, 6):
        (loss := model(tokens, labels=tokens, num_items_in_batch=count).loss).backward()
        for each in (optimizer.step, scheduler.step, optimizer.zero_grad):
            each()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("setup", [replace(LONE, dropout=0), Setup("plain", 1, "mixtral")], ids=str)
def test_the_stock_trainer(tmp_path, run, setup):
    unbroken = train_with_the_trainer(setup, tmp_path / "theirs")
    resumed = go_on_in_a_loop(setup, tmp_path / "theirs/checkpoint-2", run)
    assert resumed == pytest.approx(unbroken[2:], rel=1e-4)


class Loop:
    def __init__(self, seed, parameters=lambda model: model.parameters(), schedule=None):
        torch.manual_seed(seed)
        self.model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
        self.optimizer = torch.optim.AdamW(parameters(self.model), lr=0.05)
        self.state = {"scheduler": schedule(self.optimizer)} if schedule else {}

    def steps(self, count=3):
        for _ in range(count):
            (loss := self.model(torch.ones(4)).square().sum()).backward()
            for each in (self.optimizer, *self.state.values()):
                each.step()
            self.optimizer.zero_grad()
        return loss.item()

    def saved(self, **extras):
        self.steps(SAVED_AT)
        parts = {"model": self.model, "optimizer": self.optimizer, **self.state}
        return {name: each.state_dict() for name, each in parts.items()} | extras

    def save(self, folder, **extras):
        torch.save(self.saved(**extras), folder / "theirs.pt")
        return self.steps()

    def resume(self, folder, extras=None, **options):
        state = self.state | (extras or {})
        with Checkpointer(folder / "run", self.model, self.optimizer, state=state) as checkpoints:
            assert (
                checkpoints.restore(next(folder.glob("theirs*")), resume=True, **options)
                == SAVED_AT
            )
        return self.steps()


def backwards(model):
    return [p for layer in reversed(model) for p in layer.parameters()]


def biases_first(model):
    return [*(layer.bias for layer in model), *(layer.weight for layer in model)]


def test_an_order_that_the_shapes_cannot_confirm_is_refused(tmp_path):
    Loop(1).save(tmp_path)
    loop = Loop(2, backwards)
    before = loop.model[0].weight.clone()
    with pytest.raises(CheckpointError, match="only by position.*named_parameters"):
        loop.resume(tmp_path)
    assert torch.equal(loop.model[0].weight, before)


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (biases_first, biases_first),
        (nn.Module.named_parameters, backwards),
        (nn.Module.parameters, biases_first),
        (nn.Module.parameters, lambda model: [{"params": each.parameters()} for each in model]),
    ],
)
def test_an_order_that_is_certain_is_followed(tmp_path, saved, live):
    unbroken = Loop(1, saved).save(tmp_path)
    assert Loop(2, live).resume(tmp_path) == unbroken


def test_groups_that_have_changed_places_are_refused(tmp_path):
    def groups(model):
        return [{"params": each.parameters(), "lr": 0.01 * n} for n, each in enumerate(model, 1)]

    Loop(1, groups).save(tmp_path)
    with pytest.raises(CheckpointError, match="only by position"):
        Loop(2, lambda model: groups(model)[::-1]).resume(tmp_path)


@pytest.mark.parametrize("kind", [torch.optim.RAdam, torch.optim.SGD, torch.optim.Adamax])
def test_another_kind_of_optimizer_is_refused_either_way(tmp_path, kind):
    for is_saved in (True, False):
        loops = Loop(1), Loop(2)
        loops[not is_saved].optimizer = kind(loops[not is_saved].model.parameters())
        loops[0].save(tmp_path, step=SAVED_AT)
        with pytest.raises(CheckpointError, match="was saved"):
            loops[1].resume(tmp_path)


SCHEDULES = {
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
    "one-cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    "partial": lambda o: transformers.get_cosine_schedule_with_warmup(o, 1, 9),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.LambdaLR(o, lambda step: 0.5**step)], [3]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("tool", ["torch.save", "dcp"])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_schedulers(tmp_path, tool, schedule):
    loop = Loop(1, schedule=schedule)
    if tool == "dcp":
        torch.distributed.checkpoint.save(
            loop.saved(), checkpoint_id=tmp_path / "theirs", no_dist=True
        )
    unbroken = loop.steps() if tool == "dcp" else loop.save(tmp_path)
    assert Loop(2, schedule=schedule).resume(tmp_path) == unbroken


def test_a_scheduler_on_one_side_alone_or_of_another_kind(tmp_path):
    Loop(1).save(tmp_path)
    with pytest.raises(CheckpointError, match=r"nothing for state.*skip=\['scheduler'\]"):
        Loop(2, schedule=SCHEDULES["milestones"]).resume(tmp_path)
    loop = Loop(2, schedule=SCHEDULES["milestones"])
    loop.optimizer.param_groups[0]["weight_decay"] = 0.75
    loop.resume(tmp_path, skip=["scheduler", "weight_decay"])
    assert loop.optimizer.param_groups[0]["weight_decay"] == 0.75
    Loop(1, schedule=SCHEDULES["milestones"]).save(tmp_path)
    with pytest.warns(CheckpointWarning, match="also holds 'scheduler'"):
        Loop(2).resume(tmp_path)
    with pytest.raises(CheckpointError, match="another kind of scheduler"):
        Loop(2, schedule=SCHEDULES["one-cycle"]).resume(tmp_path)


def test_other_state_goes_by_its_name(tmp_path):
    scalers = [torch.amp.GradScaler("cpu", init_scale=scale) for scale in (8, 2)]
    Loop(1).save(tmp_path, epoch=7, best=0.5, seen={"tokens": (1, 2)}, amp=scalers[0].state_dict())
    extras = {"progress": {"epoch": 0, "best": None}, "seen": {}, "scaler": scalers[1]}
    Loop(2).resume(tmp_path, extras)
    assert extras["progress"] == {"epoch": 7, "best": 0.5}
    assert (extras["seen"], scalers[1].get_scale()) == ({"tokens": (1, 2)}, 8)


def test_twin_models_get_their_own_optimizers(tmp_path, run):
    saved = {"G": Loop(1), "D": Loop(2)}
    parts = {name: loop.saved() for name, loop in saved.items()}
    state = {name: each["model"] for name, each in parts.items()}
    state |= {f"opt_{name}": each["optimizer"] for name, each in reversed(parts.items())}
    torch.save(state, tmp_path / "gan.pt")
    live = {"G": Loop(3), "D": Loop(4)}
    models, optimizers = (
        {n: getattr(v, a) for n, v in live.items()} for a in ("model", "optimizer")
    )
    with Checkpointer(run, models, optimizers) as checkpoints:
        checkpoints.restore(tmp_path / "gan.pt", resume=True)
    assert [loop.steps() for loop in live.values()] == [loop.steps() for loop in saved.values()]


def test_the_step_may_be_given_but_not_contradicted(tmp_path):
    loops = Loop(1), Loop(2)
    for loop in loops:
        loop.optimizer = torch.optim.SGD(loop.model.parameters(), momentum=0.9)
    unbroken = loops[0].save(tmp_path)
    assert loops[1].resume(tmp_path, step=SAVED_AT) == unbroken
    Loop(1).save(tmp_path, global_step=5)
    with pytest.raises(CheckpointError, match="is of step 5, not 2"):
        Loop(2).resume(tmp_path, step=SAVED_AT)


def test_frozen_weights_may_join_the_optimizer_and_a_dict_may_gain_a_key(tmp_path):
    loops = Loop(1, lambda model: model[1:].parameters()), Loop(2)
    for loop in loops:
        loop.model[0].requires_grad_(False)
    unbroken, extras = loops[0].save(tmp_path, epoch=5), {"progress": {"epoch": 0, "best": 9}}
    with pytest.warns(CheckpointWarning, match=r"nothing for state\['progress'\]\['best'\]"):
        assert loops[1].resume(tmp_path, extras, strict=False) == unbroken
    assert extras == {"progress": {"epoch": 5, "best": 9}}


def test_weights_alone_cannot_be_continued(tmp_path):
    torch.save({"model": Loop(1).model.state_dict(), "step": 2}, tmp_path / "theirs.pt")
    with pytest.raises(CheckpointError, match="no optimizer.*Leave out resume"):
        Loop(2).resume(tmp_path)


def test_without_resume_it_is_a_warm_start_and_with_it_only_until_the_first_save(tmp_path, run):
    Loop(1).save(tmp_path)
    loop = Loop(2)
    with Checkpointer(run, loop.model, loop.optimizer) as checkpoints:
        with pytest.warns(CheckpointWarning, match="only the weights.*resume=True"):
            assert checkpoints.restore(tmp_path / "theirs.pt") == 0
        assert not loop.optimizer.state
        checkpoints.save(9)
        with pytest.warns(CheckpointWarning, match="passed over the source"):
            assert checkpoints.restore(tmp_path / "theirs.pt", resume=True) == 9


def test_groups_that_nothing_tells_apart_must_be_in_the_models_order(tmp_path):
    Loop(1, lambda model: [{"params": each.parameters()} for each in model]).save(tmp_path)
    with pytest.raises(CheckpointError, match="only by position"):
        Loop(2, lambda model: [{"params": each.parameters()} for each in model[::-1]]).resume(
            tmp_path
        )


def test_names_from_submodules_are_passed_over(tmp_path):
    def groups(model):
        return [{"params": each.named_parameters()} for each in model]

    unbroken = Loop(1, groups).save(tmp_path)
    assert Loop(2, groups).resume(tmp_path) == unbroken


def test_numbered_optimizers_of_twins_go_by_the_sources_order(tmp_path, run):
    saved = {"actor": Loop(1).saved(), "critic": Loop(2).saved()}
    state = {name: each["model"] for name, each in saved.items()}
    torch.save(
        state | {"optimizers": [each["optimizer"] for each in saved.values()]}, tmp_path / "a.pt"
    )
    live = {"critic": Loop(3), "actor": Loop(4)}
    models, optimizers = (
        {n: getattr(v, a) for n, v in live.items()} for a in ("model", "optimizer")
    )
    with (
        Checkpointer(run, models, optimizers) as checkpoints,
        pytest.raises(CheckpointError, match="fits each"),
    ):
        checkpoints.restore(tmp_path / "a.pt", resume=True)


def test_a_teacher_does_not_get_its_students_optimizer(tmp_path, run):
    student, teacher = Loop(1).saved(), Loop(2)
    state = {"student": student["model"], "student_optimizer": student["optimizer"]}
    torch.save(state | {"teacher": teacher.model.state_dict()}, file := tmp_path / "a.pt")
    assert orchestrator.read(file, "student").optimizer_state("0.bias")["step"] == SAVED_AT
    with pytest.raises(CheckpointError, match="holds no optimizer"):
        orchestrator.read(file, "teacher").optimizer_state("0.bias")
    with (
        Checkpointer(run, {"teacher": teacher.model}, teacher.optimizer) as checkpoints,
        pytest.raises(CheckpointError, match="no optimizer in the source fits"),
    ):
        checkpoints.restore(file, resume=True)


def test_a_parameter_that_is_no_longer_trained_is_named(tmp_path):
    outside = ("temperature", nn.Parameter(torch.ones(())))
    Loop(1, lambda model: [*model.named_parameters(), outside]).save(tmp_path)
    with pytest.raises(CheckpointError, match="no longer trains 'temperature'"):
        Loop(2).resume(tmp_path)


def test_factors_that_are_as_large_as_their_weight(tmp_path):
    loops = Loop(1), Loop(2)
    for loop in loops:
        loop.model[2] = nn.Linear(4, 1)
        loop.optimizer = transformers.Adafactor(loop.model.parameters())
    unbroken = loops[0].save(tmp_path, best={"step": 1}, epoch=3)
    assert loops[1].resume(tmp_path, extras := {"epoch": {"epoch": 0}}) == unbroken
    assert extras == {"epoch": {"epoch": 3}}
