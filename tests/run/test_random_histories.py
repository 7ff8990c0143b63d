"""Random sequences of what happens to a run, under random retention, against a small model."""

import math
import os
import shutil
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from helpers import command, fill, filled, flip_byte, on_write, value_of
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

from orchestrator import Checkpointer, CheckpointError, annotate, list_checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::orchestrator.CheckpointWarning")

# The model.


@dataclass(eq=False)
class Commit:
    name: str
    step: int
    value: float  # of every trained weight
    saved_loss: int | None
    loss: int | None
    parent: "Commit | None"
    is_damaged: bool = False
    is_pinned: bool = False
    is_rolled_back_to: bool = False  # and nothing was saved since

    @property
    def ancestry(self):
        return [*(self.parent.ancestry if self.parent else ()), self]

    @property
    def is_sound(self):
        return math.isfinite(self.value) and not self.is_damaged


def head(commits):
    return next((c for c in commits if c.is_rolled_back_to), commits[-1])


def sound_line(commits):
    """What may be restored: the head and its ancestors, oldest first."""
    return [c for c in commits if c in head(commits).ancestry and c.is_sound]


def of_other_starts(commits):
    return {c for c in commits if c.ancestry[0] is not head(commits).ancestry[0]}


def promised(commits, keep_last=None, keep_best=None, keep_every=None):
    """The commits of the line that must stay."""
    line = sound_line(commits)
    if not (keep_last or keep_best or keep_every):
        return set(line)
    kept = line[-(keep_last or 1) :]
    if keep_best:
        _, direction, places = keep_best.split(":")
        ranked = [c for c in line if c.loss is not None]
        kept += sorted(ranked, key=lambda c: c.loss, reverse=direction == "max")[: int(places)]
        kept += [c for c in line if not ranked or c.step > ranked[-1].step]
    if keep_every and line:
        multiples = range(keep_every, line[-1].step + 1, keep_every)
        kept += [next(c for c in line if c.step >= multiple) for multiple in multiples]
    return set(kept)


# The product.

RULES = st.fixed_dictionaries(
    {},
    optional={
        "keep_last": st.integers(1, 3),
        "keep_best": st.sampled_from(["loss:min:1", "loss:min:2", "loss:max:1"]),
        "keep_every": st.integers(4, 9),
    },
)
FROZEN = nn.Embedding(9000, 8).requires_grad_(False)
LOSSES = st.none() | st.integers(0, 9)
has_sound_commits = precondition(lambda self: sound_line(self.commits))


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.run, self.serial, self.commits, self.job = self.root / "run", count(1), [], None

    def teardown(self):
        if self.job:
            self.job.close()
        shutil.rmtree(self.root)

    @initialize(rules=RULES)
    def start(self, rules):
        self.rules = rules
        self.restart()

    @rule()
    def forget_to_restore(self):
        if self.job:
            self.job.close()
        # Commits share the file of the frozen layer.
        self.model, self.at = nn.Sequential(FROZEN, filled(0, layers=1)), None
        self.job = Checkpointer(self.run, self.model, **self.rules)

    @rule()
    def restart(self):
        self.forget_to_restore()
        if line := sound_line(self.commits):
            self.check_restore(line[-1])
        elif not self.commits:
            assert self.job.restore() == 0
        else:
            with pytest.raises(CheckpointError, match="found (only|no checkpoint that loads)"):
                self.job.restore()
            self.forget_to_restore()

    @has_sound_commits
    @rule(data=st.data())
    def restore_an_earlier_step(self, data):
        target = data.draw(st.sampled_from(sound_line(self.commits)))
        self.check_restore(target, step=target.step)
        self.save([(1, None)])

    @has_sound_commits
    @rule(data=st.data(), is_job_told=st.booleans())
    def roll_back_or_forward(self, data, is_job_told):
        target = data.draw(st.sampled_from([c for c in self.commits if c.is_sound]))
        assert command("rollback", self.run, "--to", target.name).exit_code == 0
        self.note_rollback(target)
        if not is_job_told:
            with pytest.raises(CheckpointError, match="rolled back"):
                self.job.save(999).wait()
        self.restart()

    @has_sound_commits
    @rule(data=st.data(), loss=LOSSES, is_pinned=st.booleans())
    def annotate(self, data, loss, is_pinned):
        commit = data.draw(st.sampled_from([c for c in self.commits if c.is_sound]))
        annotate(self.run / commit.name, {} if loss is None else {"loss": loss}, is_pinned)
        commit.loss, commit.is_pinned = commit.loss if loss is None else loss, is_pinned

    @rule(saves=st.lists(st.tuples(st.integers(1, 5), LOSSES), min_size=1, max_size=4))
    def save(self, saves):
        for steps, loss in saves:
            self.commit(steps, loss, next(self.serial))

    @rule(loss=LOSSES)
    def diverge(self, loss):
        self.commit(1, loss, math.nan)

    @rule(file=st.sampled_from(["rank-00000-model", "tensors.json"]))
    def crash_while_saving(self, file):
        with on_write(file, lambda chunks: 1 / 0), pytest.raises(CheckpointError):
            self.job.save(999).wait()
        self.restart()

    @has_sound_commits
    @rule(file=st.sampled_from(["rank-00000-model.safetensors", "manifest.json"]))
    def damage_what_would_be_restored(self, file):
        commit = sound_line(self.commits)[-1]
        flip_byte(self.run / commit.name / file, -9)
        commit.is_damaged = True
        self.restart()

    @precondition(lambda self: self.commits)
    @rule()
    def copy_the_commits_elsewhere(self):
        run, self.run = self.run, self.root / f"copy-{next(self.serial)}"
        for commit in self.commits:
            shutil.copytree(run / commit.name, self.run / commit.name)
            commit.loss, commit.is_pinned = commit.saved_loss, False  # those stay with the run
        self.note_rollback(None)
        self.restart()

    @precondition(lambda self: self.commits)
    @rule(rules=RULES)
    def prune(self, rules):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in rules.items()]
        result = command("prune", self.run, *flags)
        assert result.exit_code == 0 or "has a metric" in result.stderr or "whole" in result.stderr
        self.check_retention(rules, has_pruned=False)

    @invariant()
    def the_listing_tells_the_line(self):
        others = of_other_starts(self.commits)
        for listed, commit in zip(list_checkpoints(self.run), self.commits, strict=True):
            is_current = commit in head(self.commits).ancestry
            assert (Path(listed.path).name, listed.is_current) == (commit.name, is_current)
            assert listed.is_abandoned == (not is_current and commit not in others)
            assert listed.is_pinned == commit.is_pinned
            assert commit.is_damaged or listed.metrics.get("loss") == commit.loss

    def commit(self, steps, loss, value):
        step = (self.at.step if self.at else 0) + steps
        fill(self.model[1], value)
        path = self.job.save(step, {} if loss is None else {"loss": loss}).wait()
        self.at = Commit(Path(path).name, step, value, loss, loss, self.at)
        self.note_rollback(None)
        self.commits.append(self.at)
        self.check_retention(self.rules, has_pruned=True)
        for kept in (sound_line(self.commits), [c for c in self.commits if c.is_sound]):
            files = [{f.stat().st_ino for f in (self.run / c.name).iterdir()} for c in kept]
            if len(kept) > 1 and self.at.is_sound:
                assert not set.intersection(*files), "damage to one file would take them all"

    def note_rollback(self, target):
        for commit in self.commits:
            commit.is_rolled_back_to = commit is target

    def check_restore(self, commit, **options):
        assert self.job.restore(**options) == commit.step
        assert value_of(self.model[1].parameters()) == commit.value
        self.at = commit

    def check_retention(self, rules, has_pruned):
        must_stay = promised(self.commits, **rules) | {c for c in self.commits if c.is_pinned}
        others, newest = of_other_starts(self.commits), head(self.commits)
        self.commits = [c for c in self.commits if (self.run / c.name / "manifest.json").exists()]
        assert {*must_stay, *others, newest} <= set(self.commits)
        if has_pruned:  # one more may stay so that not all share their files
            assert len(sound_line(self.commits)) <= len(must_stay) + 1


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    max_examples=int(os.environ.get("HISTORIES", 15)), stateful_step_count=20
)
