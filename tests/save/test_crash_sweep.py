"""Fail at every storage operation of a save, an export, a publish and a prune, in every way."""

import errno
import itertools
import os
import shutil
from contextlib import closing, suppress
from unittest.mock import patch

import pytest
import torch
from disk_faults import CHANGES, READS, CrashStates, intercepted, plant
from helpers import command, exported, fill, filled, on_threads, value_of

from orchestrator import Checkpointer, CheckpointError, follow
from orchestrator.formats.ours.run import name_for_snapshots

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*number of ranks has changed")]


def model_of(value):
    model = filled(value, layers=2)
    model.frozen = torch.nn.Parameter(torch.full([64], 7.0), requires_grad=False)
    return model


def fill_trained(model, value):
    model.load_state_dict(model_of(value).state_dict())


def trained_value(tensors):
    assert value_of([tensors.pop("frozen")]) == 7 and len(tensors) == 4
    return value_of(tensors.values())


@pytest.fixture(autouse=True)
def small_files_are_reused_too():
    with patch("orchestrator.save.files._MIN_LINK_BYTES", 4096):
        yield


class Saving:
    """Step 2 over step 1, which it prunes."""

    old, new = {1}, 2

    def prepare(self, root):
        self.save(root, 1)

    def act(self, root):
        self.save(root, 2, keep_last=1)

    def save(self, root, step, **options):
        with Checkpointer(root / "run", model_of(step), **options) as checkpoints:
            checkpoints.restore(skip=["model", "rng"])  # to go on from the last step
            checkpoints.save(step)

    def outcome(self, root):
        model = fill(model_of(0), -1)
        with Checkpointer(root / "run", model) as checkpoints:
            step = checkpoints.restore()
        assert trained_value(model.state_dict()) == step
        for folder in (root / "run").glob("*/manifest.json"):
            assert command("verify", folder.parent).exit_code == 0, "a commit that is not whole"
        return step

    def recover(self, root):
        self.save(root, 9, keep_last=1)
        assert len(list((root / "run").glob("step-*"))) == 1


class SavingOnTwoRanks(Saving):
    def act(self, root):
        errors = on_threads(2, lambda rank: self.save(root, 2, keep_last=1))
        assert str(errors[0]) == str(errors[1])
        if errors[0]:
            raise errors[0]


class Snapshotting(Saving):
    """Step 3 on the node's disk, where it takes the place of the snapshot of step 1."""

    old, new, call = {2}, 3, "snapshot"

    def open(self, root, model):
        return Checkpointer(root / "run", model, snapshot_path=root / "disk", keep_last=1)

    def prepare(self, root):
        with self.open(root, model := model_of(1)) as checkpoints:
            checkpoints.save(1)
            fill_trained(model, 2), checkpoints.snapshot(2)

    def act(self, root):
        with self.open(root, model := model_of(0)) as checkpoints:
            if checkpoints.restore() != 2:
                raise CheckpointError("a read has failed, so it has gone back to storage")
            fill_trained(model, 3), getattr(checkpoints, self.call)(3).wait()

    def outcome(self, root):
        with self.open(root, model := fill(model_of(0), -1)) as checkpoints:
            step = checkpoints.restore()
        assert trained_value(model.state_dict()) == step
        stored = super().outcome(root)
        assert stored == (step if self.call == "save" and step == 3 else 1)
        return step

    def recover(self, root):
        with self.open(root, model_of(9)) as checkpoints:
            checkpoints.restore(skip=["model", "rng"])
            checkpoints.save(9)
        assert len([*root.glob("run/step-*")]) == 1 and not [*root.glob("disk/*/step-*")]


class Uploading(Snapshotting):
    """The same for a save, whose upload the next job finishes."""

    call = "save"


class Pruning(Saving):
    old, new = {3}, 3

    def prepare(self, root):
        for step in (1, 2, 3):
            self.save(root, step)

    def act(self, root):
        if command("prune", root / "run", "--keep-last", 1).exit_code:
            raise CheckpointError


class Exporting:
    old, new = {1, "refuses to load"}, 2

    def __init__(self, *shard_sizes):
        self.shard_sizes = shard_sizes

    def prepare(self, root):
        self.export(root, 1, self.shard_sizes[0])
        (root / "out/notes.txt").write_text("mine")

    def act(self, root):
        self.export(root, 2, self.shard_sizes[1])

    def export(self, root, value, shard_size):
        with Checkpointer(root / "run", model_of(value)) as checkpoints:
            checkpoints.export(root / "out", max_shard_size=shard_size)

    def outcome(self, root):
        assert (root / "out/notes.txt").read_text() == "mine"
        entry_points = [*root.glob("out/model.safetensors"), *root.glob("out/*.index.json")]
        assert len(entry_points) < 2
        return trained_value(exported(root / "out")) if entry_points else "refuses to load"

    def recover(self, root):
        self.act(root)
        assert self.outcome(root) == 2 and sorted(os.listdir(root)) == ["out", "run"]


class Publishing:
    """A full version, which prunes an earlier job's, and then a patch."""

    old, new = {1}, 2

    def prepare(self, root):
        self.publish(root, 0)
        self.publish(root, 1)

    def act(self, root):
        self.publish(root, 1, 2)

    def publish(self, root, *steps):
        with Checkpointer(root / "run", model := model_of(0)) as checkpoints:
            for step in steps:
                fill_trained(model, step)
                checkpoints.publish(step, root / "weights")

    def outcome(self, root):
        weights = next(follow(root / "weights", timeout=0))
        assert trained_value(dict(weights)) == weights.step
        for manifest in root.glob("weights/*/published.json"):
            assert command("verify", manifest.parent).exit_code == 0, "a version that is not whole"
        return weights.step

    def recover(self, root):
        self.publish(root, 8)
        self.publish(root, 9)
        assert self.outcome(root) == 9 and len([*root.glob("weights/version-*")]) == 2


CASES = {
    "save": Saving(),
    "save on two ranks": SavingOnTwoRanks(),
    "snapshot": Snapshotting(),
    "save by way of the disk": Uploading(),
    "prune": Pruning(),
    "publish": Publishing(),
    "export one over many": Exporting(550, "1GB"),
    "export many over one": Exporting("1GB", 550),
    "export many over many": Exporting(550, 550),
}


@pytest.fixture(autouse=True)
def copies_of_the_tree_count_as_one_run():
    def name(run, identity):
        return name_for_snapshots("run", identity)

    with patch("orchestrator.tiers.local.opening.name_for_snapshots", name):
        yield


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    (tmp_path / "base").mkdir()
    CASES[request.param].prepare(tmp_path / "base")
    # The sweep models syncing itself, and real syncs would take most of its time.
    with patch("os.fsync"):
        yield CASES[request.param]


def test_death_and_loss_of_unsynced_data(case, tmp_path):
    root = tmp_path / "base"
    with closing(CrashStates(root)) as disk, intercepted(root, CHANGES, disk):
        case.act(root)
        finished = list(disk.after_a_crash())
    outcomes = set()
    for index, tree in enumerate(disk.states.values()):
        crashed = plant(tree, tmp_path / f"crashed-{index}")
        outcomes.add(case.outcome(crashed))
        case.recover(crashed)
    assert outcomes == {*case.old, case.new}
    for index, tree in enumerate(finished):
        assert case.outcome(plant(tree, tmp_path / f"finished-{index}")) == case.new
    print(f"{len(disk.states)} crash states")


@pytest.mark.parametrize("fault", ["error", "short write", "disk full"])
def test_failing_operations(case, tmp_path, fault):
    names = {"error": CHANGES + READS, "short write": ["write"], "disk full": ["write", "mkdir"]}
    for target in itertools.count():
        root, counter = (
            shutil.copytree(tmp_path / "base", tmp_path / str(target)),
            itertools.count(),
        )

        def hook(name, call, arguments, target=target, counter=counter):
            position = next(counter)
            if position < target or (position > target and fault != "disk full"):
                return call(*arguments)
            if position == target and name == "write" and fault != "error":
                return call(arguments[0], arguments[1][: len(arguments[1]) // 2 + 1])
            code = errno.EIO if fault == "error" else errno.ENOSPC
            raise OSError(code, os.strerror(code))

        succeeded = False
        with intercepted(root, names[fault], hook), suppress(CheckpointError):
            case.act(root)
            succeeded = True
        assert succeeded or fault != "short write"
        assert case.outcome(root) in ({case.new} if succeeded else {*case.old, case.new}), target
        if next(counter) <= target:
            break
    print(f"{target} operations")
