"""Save under each engine, and restore under each other. `make test` runs a covering subset."""

import warnings

import pytest
from helpers import assert_same
from parts import KINDS
from training import Setup, Training, restore_and_train, train_and_save

RELEASE = pytest.mark.release
SETUPS = [
    Setup("plain", 1),
    Setup("ddp", 2),
    Setup("zero1", 3),
    Setup("zero2", 2),
    Setup("zero3", 3),
    Setup("fsdp2", 3),
    Setup("hsdp", 4),
    Setup("tp", 2),
    Setup("fsdp2+tp", 4),
    Setup("fsdp1", 4),
    Setup("pipeline", 2),
    Setup("declared", 2),
    Setup("ddp+zro", 3),
]
BF16 = [
    Setup("zero1+bf16", 2),
    Setup("zero1+bf16+fp32grad", 3),
    Setup("zero2+bf16+offload", 3),
    Setup("zero3+bf16+offload", 2),
    Setup("zero3+bf16", 1),
]


def crossings(setups):
    """The subset has each set-up resume its own checkpoint, and that of one other."""
    pairs = [
        pytest.param(source, target, marks=() if (j - i) % len(setups) in (0, 3) else RELEASE)
        for j, target in enumerate(setups)
        for i, source in enumerate(setups)
    ]
    return pytest.mark.parametrize(("source", "target"), pairs, ids=str)


@pytest.fixture(scope="module")
def saved(on_ranks, tmp_path_factory):
    runs = {}

    def save(setup):
        if setup not in runs:
            run = tmp_path_factory.mktemp("run")
            kind = KINDS.get(setup.engine, Training)
            runs[setup] = (run, *on_ranks(setup.ranks, train_and_save, setup, run, kind=kind)[0])
        return runs[setup]

    return save


def restore_quietly(setup, run):
    with warnings.catch_warnings(action="ignore"):
        return restore_and_train(setup, run, kind=KINDS.get(setup.engine, Training))


def check_crossing(on_ranks, saved, source, target, tolerance):
    run, state, losses = saved(source)
    for restored, later in on_ranks(target.ranks, restore_quietly, target, run):
        assert_same(restored.weights, state.weights)
        assert_same(restored.optimizer, state.optimizer)
        assert restored.rates == state.rates
        assert later == pytest.approx(losses, rel=0 if source == target else tolerance, abs=0)


@crossings(SETUPS)
def test_fp32(on_ranks, saved, source, target):
    check_crossing(on_ranks, saved, source, target, tolerance=1e-5)


@crossings(BF16)
def test_bf16(on_ranks, saved, source, target):
    check_crossing(on_ranks, saved, source, target, tolerance=2e-2)


OTHER_CROSSINGS = [
    (("zero3", 2), ("fsdp2", 3)),
    (("fsdp1", 3), ("zero2", 2)),
    (("ddp", 2), ("zero3", 1)),
]


@pytest.mark.parametrize(
    ("optimizer", "source", "target"),
    [
        pytest.param(optimizer, *crossing, marks=() if i == j else RELEASE)
        for i, optimizer in enumerate(["adam", "sgd", "rmsprop"])
        for j, crossing in enumerate(OTHER_CROSSINGS)
    ],
    ids=str,
)
def test_other_optimizers(on_ranks, saved, optimizer, source, target):
    source, target = Setup(*source, optimizer=optimizer), Setup(*target, optimizer=optimizer)
    check_crossing(on_ranks, saved, source, target, tolerance=1e-5)


def test_bf16_masters_become_the_weights_of_an_fp32_run(on_ranks, saved):
    run, state, _ = saved(BF16[0])
    (restored, _), *_ = on_ranks(3, restore_quietly, Setup("fsdp2", 3), run)
    widened = {name: t.float() if t.is_floating_point() else t for name, t in state.weights.items()}
    assert_same(restored.weights, widened)
    assert_same(restored.optimizer, state.optimizer)
