"""examples/rl.py, as its page of the manual says to run it."""

import re
import signal
import subprocess
import sys

import psutil
import pytest
from helpers import ROOT, assert_same, exported, steps_of

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def example(run, *options, at_step_30=lambda process: None):
    command = [sys.executable, ROOT / "examples/rl.py", "--run", run, *options]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            lines.append(line)
            if line.startswith("step 30:"):
                at_step_30(psutil.Process(process.pid))
                at_step_30 = lambda process: None  # noqa: E731
    assert process.returncode == 0
    return "".join(lines)


def test_the_reward_rises(run):
    rewards = re.findall(r"reward ([0-9.]+)", example(run))
    assert float(rewards[0]) < 0.3 and float(rewards[-1]) > 0.9
    assert steps_of(run) == [40, 60] and (run / "policy/config.json").is_file()
    assert steps_of(run / "published")[-1] == 59


@pytest.mark.release
def test_a_kill_and_a_stop_change_nothing_and_the_groups_may_grow(tmp_path, run):
    def kill_a_worker(driver):
        title = re.compile(r"ray::(?!IDLE|NodeAgent|Coordinator|Dashboard|RuntimeEnv)")
        next(
            p for p in driver.children(recursive=True) if title.match(" ".join(p.cmdline()))
        ).kill()

    example(unbroken := tmp_path / "unbroken")
    killed = tmp_path / "killed"
    assert "from memory" in example(killed, at_step_30=kill_a_worker)
    example(run, at_step_30=lambda driver: driver.send_signal(signal.SIGTERM))
    stopped = steps_of(run)[-1]
    assert 30 <= stopped < 40
    assert f"resumed at step {stopped} from storage" in example(run)
    for other in (killed, run):
        assert_same(exported(other / "policy"), exported(unbroken / "policy"))
    wider = example(run, "--steps", "80", "--policy-ranks", "3", "--critic-ranks", "1")
    assert float(re.findall(r"reward ([0-9.]+)", wider)[0]) > 0.9
