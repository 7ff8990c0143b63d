"""A restore from a snapshot under each engine, against the library's own full state."""

from dataclasses import replace

import pytest
from helpers import assert_same
from training import Setup, Training

from orchestrator.context import RankContext

pytestmark = pytest.mark.filterwarnings("ignore:.*number of ranks has changed")


def train_and_snapshot(setup, run, snapshot_path):
    training = Training(setup, seed=1)
    with training.checkpointer(run, snapshot_path=snapshot_path) as checkpoints:
        for step in (1, 2, 3):
            training.step(step)
            checkpoints.snapshot(step)
        return training.full_state(), training.steps(4, 5)


def restore_and_train(setup, run, agents, snapshot_path):
    context = RankContext.active()
    with replace(context, agents=replace(agents, closed_runs=set())).activate():
        training = Training(setup, seed=2)
        with training.checkpointer(run, snapshot_path=snapshot_path) as checkpoints:
            tier = "local" if snapshot_path else "memory"
            assert (checkpoints.restore(), checkpoints.restored.tier) == (3, tier)
    return training.full_state(), training.steps(4, 5)


def service():
    """The pool's smaller jobs have no agents of their own."""
    return replace(RankContext.active().agents, request=None)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (Setup("fsdp2", 4, dropout=0.1), None),
        (Setup("zero3", 4, "gpt2", "prompt"), None),
        (Setup("fsdp2+tp", 4), Setup("ddp", 2)),
        (Setup("zero2", 4), Setup("fsdp1", 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("tier", ["memory", "local"])
def test_it_resumes_under_any_engine_and_world_size(on_ranks, run, tmp_path, tier, before, after):
    path = tmp_path / "disk" if tier == "local" else None
    (saved, losses), *_ = on_ranks(4, train_and_snapshot, before, run, path)
    agents, *_ = on_ranks(4, service)
    setup = after or before
    (state, later), *_ = on_ranks(setup.ranks, restore_and_train, setup, run, agents, path)
    assert_same(state.weights | state.optimizer, saved.weights | saved.optimizer)
    assert later == (pytest.approx(losses, rel=1e-4) if after else losses)
    assert not list(run.glob("step-*"))
