"""Random kills of a driver and its workers, with `keep_last=1`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, steps_of

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.mark.parametrize(
    "kills", [4, pytest.param(200, marks=[pytest.mark.release, pytest.mark.timeout(3600)])]
)
def test_no_step_is_mixed_or_lost_and_the_end_is_an_unbroken_runs(tmp_path, kills):
    script, paths = Path(__file__).with_name("killed_job.py"), f"{ROOT}/tests/support"
    result = subprocess.run(
        [sys.executable, script, tmp_path, str(kills), "1"],
        env=os.environ | {"PYTHONPATH": f"{paths}:{os.environ['PYTHONPATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-5000:]
    print(summary := json.loads(result.stdout.splitlines()[-1]))
    assert sum(summary["killed"].values()) == kills
    assert summary["failures"] <= kills - summary["killed"].get("driver", 0)
    assert summary["from"]["memory"] and len(steps_of(tmp_path / "killed/run")) == 1
