"""`restore(skip=...)`."""

import pytest
import torch
from helpers import Box, assert_same, filled, on_threads, value_of
from torch.optim.lr_scheduler import (
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    OneCycleLR,
    SequentialLR,
)

from orchestrator import Checkpointer, CheckpointError

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")


def stepped(model, lr=0.1, **settings):
    optimizer = torch.optim.AdamW(model.parameters(), lr, **settings)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, lr)
    optimizer.step()
    return optimizer


def test_skipped_entries_keep_their_live_values(run):
    def build(value):
        ema, head = filled(value), filled(value)
        return {
            "a": Box(value),
            "b": Box(value),
            "ema": ema,
            "head": head,
            "opt": stepped(head, value),
        }

    with Checkpointer(run, filled(1), state=build(1)) as checkpoints:
        checkpoints.save(1)
    model, state = filled(2), build(2)
    torch.rand(1)
    random = torch.get_rng_state()
    with Checkpointer(run, model, state=state) as checkpoints:
        assert checkpoints.restore(skip=["b", "ema", "opt", "rng"]) == 1
    assert (state["a"].value, state["b"].value, state["opt"].param_groups[0]["lr"]) == (1, 2, 2)
    assert (value_of(model.parameters()), value_of(state["ema"].parameters())) == (1, 2)
    assert_same(torch.get_rng_state(), random)


def test_entries_and_optimizers_may_come_and_go(run):
    def job(lr, names, **options):
        model, head = filled(1), filled(1)
        state = {"head": head, "opt": stepped(head), "box": Box()}
        optimizer = stepped(model, lr)
        with Checkpointer(run, model, optimizer, state={n: state[n] for n in names}) as checkpoints:
            checkpoints.save(checkpoints.restore(**options) + 1)
        return optimizer.param_groups[0]["lr"]

    job(0.5, [])
    with pytest.raises(CheckpointError, match=r"missing.*skip=\['box'\]"):
        job(0.1, ["box"])
    assert job(0.1, ["head", "opt", "box"], skip=["head", "opt", "box"]) == 0.5
    assert job(0.1, [], skip=["head", "opt", "box"]) == 0.5


def test_a_skipped_setting_keeps_its_live_value_and_the_moments_come_back(run):
    saved = stepped(model := filled(1), 0.1, weight_decay=0.5)
    with Checkpointer(run, model, saved) as checkpoints:
        checkpoints.save(1)
    live = stepped(model := filled(2), 0.3, weight_decay=0.25)
    with Checkpointer(run, model, live) as checkpoints:
        checkpoints.restore(skip="lr")
    assert (live.param_groups[0]["lr"], live.param_groups[0]["weight_decay"]) == (0.3, 0.5)
    assert_same(live.state_dict()["state"], saved.state_dict()["state"])


SCHEDULES = {
    "lambda": lambda o, lr: LambdaLR(o, lambda step: 1 / (1 + step)),
    "one-cycle": lambda o, lr: OneCycleLR(o, lr, total_steps=20),
    "sequential": lambda o, lr: SequentialLR(o, [LambdaLR(o, lambda step: step), LinearLR(o)], [5]),
    "exponential": lambda o, lr: ExponentialLR(o, 0.5),
    "warm-up and cosine": lambda o, lr: SequentialLR(
        o, [LinearLR(o, 0.01, total_iters=2), CosineAnnealingLR(o, 9, eta_min=0.001)], [2]
    ),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_goes_on_from_the_live_base_rate(run, schedule):
    def rates(lr, run, steps, **options):
        optimizer = stepped(model := filled(1), lr)
        scheduler, seen = SCHEDULES[schedule](optimizer, lr), []
        with Checkpointer(run, model, optimizer, state={"scheduler": scheduler}) as checkpoints:
            for _ in range(checkpoints.restore(**options), steps):
                seen.append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                scheduler.step()
            checkpoints.save(steps)
        return seen

    rates(0.1, run, 3)
    unbroken = rates(0.02, run.with_name("unbroken"), 8)
    assert rates(0.02, run, 8, skip=["lr"]) == pytest.approx(unbroken[3:], rel=1e-12)


def test_a_name_that_matches_nothing_on_any_rank_is_refused(run):
    def job(rank):
        model, state = filled(1), {"log": Box()} if rank else {}
        with Checkpointer(run, model, stepped(model), state=state) as checkpoints:
            checkpoints.save(1)
            checkpoints.restore(skip=["log"])
            checkpoints.restore(skip=["lof"])

    for error in on_threads(2, job):
        assert isinstance(error, CheckpointError)
        assert all(word in str(error) for word in ("'lof', which", "'log'", "'lr'", "'rng'"))


def test_an_error_from_an_entrys_own_load_names_it(run):
    class Picky(Box):
        def load_state_dict(self, value):
            raise KeyError("epoch")

    with Checkpointer(run, filled(1), state={"corpus": Picky()}) as checkpoints:
        checkpoints.save(1)
        with pytest.raises(
            CheckpointError, match=r"state\['corpus'\].*KeyError.*skip=\['corpus'\]"
        ):
            checkpoints.restore()
        assert checkpoints.restore(skip=["corpus"]) == 1
