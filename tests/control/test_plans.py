"""A step's inputs are its edges, mypy checks them, and a plan that could hang is refused."""

import re
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest
from helpers import ROOT

from orchestrator import CheckpointError
from orchestrator.control import runner
from orchestrator.control.dag import BACKGROUND, TRAINING, from_first_rank
from orchestrator.control.plan import PlanBuilder
from orchestrator.control.world import FIRST, MAIN, World
from orchestrator.launchers import alone


def collective(plan, name="gather", **options):
    return plan.step(int, name=name, **{"thread": TRAINING, "collective": True} | options)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda p: collective(p, on=MAIN), "must run on the training thread of every rank"),
        (lambda p: collective(p, thread=BACKGROUND), "must run on the training thread of every"),
        (lambda p: p.step(int, name="arrive"), "must run on the training thread of every rank"),
        (lambda p: [collective(p), collective(p, "forward")], "has no fixed order with 'gather'"),
        (lambda p: [collective(p), p.step(int)], "has no fixed order with 'gather'"),
        (lambda p: [p.step(int), collective(p)], "has no fixed order with 'int'"),
        (lambda p: p.step(int, p.step(int)), "appears twice"),
        (lambda p: collective(p, is_local=True), "cannot be local"),
        (lambda p: p.step(str, after=[p.step(int, on=MAIN)], is_local=True), "cannot be local"),
        (lambda p: p.step(str, p.decide(from_first_rank, p.step(int)), is_local=True), "be local"),
        (lambda p: p.step(str, p.step(int, on=MAIN)), "takes 'int' on ranks that do not run it"),
        (lambda p: p.step(str, p.step(int, on=FIRST), on=MAIN), "on ranks that do not run it"),
        (lambda p: p.build(p.step(int, on=MAIN)), "on ranks that do not run it"),
        (lambda p: [p.decide(from_first_rank, s) for s in [p.step(int)] * 2], "one report"),
    ],
)
def test_a_plan_that_could_hang_is_refused(build, reason):
    with pytest.raises(CheckpointError, match=reason):
        build(PlanBuilder("save"))


@pytest.fixture
def session():
    context = alone()
    session = context.open_session(World(context.nodes), "run", timeout=60)
    yield session
    session.leave("is done")


def test_inputs_are_edges_and_carry_values(session):
    plan = PlanBuilder("call")
    number = plan.step(int, "-7", on=MAIN)
    size = plan.step(abs, plan.decide(from_first_rank, number.map(lambda n: 2 * n)))
    built = plan.build(plan.step(divmod, size, plan.step(len, "four")))
    assert {step.name: step.after for step in built.dag.steps} == {
        "arrive": (),
        "int": ("arrive",),
        "abs": ("int",),
        "len": ("arrive",),
        "divmod": ("abs", "len"),
    }
    assert runner.run(session, built) == (3, 2)


def test_steps_with_no_path_between_them_run_side_by_side(session):
    plan, both = PlanBuilder("call"), threading.Barrier(2)
    places = [plan.step(both.wait, 30, name=name) for name in ("left", "right")]
    assert runner.run(session, plan.build(plan.step(lambda *ends: sorted(ends), *places))) == [0, 1]


def test_a_thread_that_cannot_start_fails_the_call_at_once(session):
    def use_up_threads():
        session.runtime.spawn = Mock(side_effect=RuntimeError("can't start new thread"))

    plan = PlanBuilder("call")
    last = plan.step(repr, plan.step(lambda: watching.wait(30) and use_up_threads(), name="first"))
    watching = threading.Event()
    future, _ = runner.start(session, plan.build(last))
    watching.set()
    with pytest.raises(CheckpointError, match="failed at 'first'.*can't start new thread"):
        future.result()


TYPED = """
from collections.abc import Mapping
from orchestrator.control.dag import DecisionContext, Decision
from orchestrator.control.plan import Plan, PlanBuilder

def count(text: str) -> int: return len(text)
def repeat(text: str, times: int) -> str: return text * times
def add_up(counts: Mapping[int, int], context: DecisionContext) -> Decision[int]: return Decision(0)

plan = PlanBuilder("call")
number = plan.step(count, "text")
text = plan.step(repeat, "text", plan.decide(add_up, number))
right: Plan[str] = plan.build(text)
plan.step(count, number)  # wrong
plan.step(count, 3)  # wrong
plan.step(repeat, number, text)  # wrong
plan.step(repeat, text)  # wrong
plan.step(count, text.map(len))  # wrong
plan.step(count, text, on="main")  # wrong
plan.decide(add_up, text)  # wrong
other: Plan[int] = plan.build(text)  # wrong
"""


def test_mypy_checks_the_edges(tmp_path):
    (file := tmp_path / "typed.py").write_text(TYPED)
    sources = [f"orchestrator/control/{name}.py" for name in ("plan", "dag", "world")]
    options = ["--follow-imports=skip", f"--cache-dir={tmp_path}"]  # following torch takes a minute
    command = [sys.executable, "-m", "mypy", *options, file, *sources]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    faulted = set(map(int, re.findall(r"typed\.py:(\d+): error", report)))
    wrong = {number for number, line in enumerate(TYPED.split("\n"), 1) if "# wrong" in line}
    assert faulted == wrong, report
