"""Jobs on Ray that hang in a step, or whose run is rolled back."""

import re

from helpers import command, eventually, steps_of
from recovering import Watched

from orchestrator.actors.supervision import live_runs


def test_a_hang_costs_no_step_and_a_node_that_hangs_twice_is_left(nodes, tmp_path, capfd):
    nodes.add_several(3)
    job = Watched(tmp_path, ranks=2, max_restarts=2, step_timeout="5s")
    suspect = job.starts(0)[1]
    for attempt, how in enumerate(["sleep", "gil"], 1):
        kept = job.kept
        job.hang(suspect, how)
        ranks = job.starts(attempt)
        assert [(rank["step"] >= kept, rank["tier"]) for rank in ranks] == [(True, "memory")] * 2
        assert (suspect["node"] in {rank["node"] for rank in ranks}) == (attempt == 1)
    (report,), _ = live_runs()
    assert (
        all(each["phases"]["notice"] > 5 for each in report["recoveries"]) and not report["stuck"]
    )
    job.finish()
    log = "".join(capfd.readouterr())
    assert re.search(r"restart 1 of 2 .*step_timeout \(5 s\): rank 1 .* did not", log)
    assert re.search("restart 2 of 2 .*rank 1 .* gave no sign of life", log)
    assert re.search(r"Stack of rank 0 .*\n.*training thread:(\n.*){,24}in count_up", log)
    assert "in hold_the_gil" in log and "have been stuck 2 times" in log


def test_a_rollback_restarts_a_live_job_and_overrules_its_snapshots(nodes, tmp_path):
    nodes.add_several(2)
    job, run = Watched(tmp_path, ranks=2, saves=(2, 4)), tmp_path / "run"
    eventually(lambda: job.kept > 10)
    assert command("rollback", run, "--to", 2).exit_code == 0
    assert [(rank["step"], rank["tier"]) for rank in job.starts(1)] == [(2, "storage")] * 2
    eventually(lambda: steps_of(run) == [2, 4, 4])
    job.finish()
