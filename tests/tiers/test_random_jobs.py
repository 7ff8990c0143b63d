"""Random sequences of jobs on three nodes with a `snapshot_path`, against a small model."""

import os
import shutil
import tempfile
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest
from disks import Crash, Nodes, no_space, writes_under
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from orchestrator import CheckpointError, list_checkpoints

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::orchestrator.CheckpointWarning"),
]

PLACES = st.sampled_from(["abc", "cba", "bac", "aabc", "cbba"])
CALLS = st.lists(st.sampled_from(["snapshot", "snapshot", "save"]), max_size=4)


class Jobs(RuleBasedStateMachine):
    """Each state has a step of its own, so a step stands for it."""

    def __init__(self):
        super().__init__()
        self.nodes, self.steps = Nodes(Path(tempfile.mkdtemp())), count(1)
        self.commits = []  # each as its ancestry: a list of the committed steps
        self.held = None  # the newest snapshot, if storage lacks it: its step and its ancestry
        self.is_owed = False  # whether that is of a save whose upload has failed
        self.has_copies = True
        self.syncs = patch("os.fsync")
        self.syncs.start()

    def teardown(self):
        self.syncs.stop()
        shutil.rmtree(self.nodes.home)

    @property
    def line(self):
        return self.commits[-1] if self.commits else []

    @property
    def stored(self):
        return [c[-1] for c in self.commits if c[-1] in self.line]

    @rule(place=PLACES, calls=CALLS, ending=st.sampled_from(["well", "crash", "upload"]))
    def resume(self, place, calls, ending):
        if self.held and self.is_owed:
            self.commits.append([*self.held[1], self.held[0]])
            expected, self.held = self.held[0], None
        else:
            expected = self.held[0] if self.held else self.stored[-1] if self.commits else 0
        ancestry = self.held[1] if self.held else self.line
        self.run(place, {}, expected, ancestry, calls, ending)

    @precondition(lambda self: self.commits)
    @rule(place=PLACES, data=st.data(), call=st.sampled_from(["snapshot", "save"]))
    def roll_back(self, place, data, call):
        step = data.draw(st.sampled_from(self.stored))
        ancestry = self.line[: self.line.index(step) + 1]
        self.run(place, {"step": step}, step, ancestry, [call], "crash")

    @rule(place=PLACES, call=st.sampled_from(["snapshot", "save"]))
    def forget_to_restore(self, place, call):
        self.run(place, None, 0, [], [call], "crash")

    @rule()
    def save_on_other_nodes(self):
        expected = self.stored[-1] if self.commits else 0
        self.run("xy", {}, expected, self.line, ["save"], "well")

    @precondition(lambda self: self.has_copies)
    @rule(node=st.sampled_from("abc"))
    def lose_a_node(self, node):
        shutil.rmtree(self.nodes.disk(node), ignore_errors=True)
        self.has_copies = False

    @rule()
    def run_another_job(self):
        self.nodes.train("abc", 1, run=self.nodes.home / f"other-{next(self.steps)}")
        self.held = None

    @rule()
    def delete_the_run(self):
        shutil.rmtree(self.nodes.run, ignore_errors=True)
        self.commits, self.held = [], None

    @precondition(lambda self: self.commits)
    @rule()
    def delete_the_newest_commit(self):
        shutil.rmtree(list_checkpoints(self.nodes.run)[-1].path)
        self.commits.pop()
        self.held = None

    @invariant()
    def storage_has_the_commits_and_a_disk_at_most_three_snapshots(self):
        listed = [(each.step, each.is_current) for each in list_checkpoints(self.nodes.run)]
        assert listed == [(each[-1], each[-1] in self.line) for each in self.commits]
        assert all(len(self.nodes.steps_on(node)) <= 3 for node in "abc")

    def run(self, place, arguments, expected, ancestry, calls, ending):
        calls = [(name, next(self.steps)) for name in [*calls, *["save"][: ending == "upload"]]]

        def train(job):
            if arguments is not None:
                assert job.restore(**arguments)[0] == expected
            for name, step in calls:
                job.call(name, step).wait()
            if ending == "crash":
                raise Crash

        is_cut = ending == "upload"
        with (
            writes_under(self.nodes.run, no_space, f"{calls[-1][1]:08}")
            if is_cut
            else nullcontext(),
            pytest.raises(CheckpointError, match="No space") if is_cut else nullcontext(),
        ):
            self.nodes.job(place, train)
        for name, step in calls:
            self.is_owed, self.has_copies = is_cut and step == calls[-1][1], True
            if name == "save" and not self.is_owed:
                self.commits.append(ancestry := [*ancestry, step])
                self.held = None
            else:
                self.held = step, ancestry
        if ending == "well" and calls and calls[-1][0] == "save":
            assert not any(map(self.nodes.steps_on, place))


TestJobs = Jobs.TestCase
TestJobs.settings = settings(
    max_examples=int(os.environ.get("HISTORIES", 8)), stateful_step_count=15
)
