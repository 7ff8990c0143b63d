"""verl's stock PPO trainer on CPUs, with a stand-in for its generation server. Start at run.py."""

import json
import os
import subprocess
import sys
from pathlib import Path


def train(work, *overrides, plugin=True, **variables):
    """Run it in a process of its own. With `plugin`, as docs/verl.md says to."""
    command = [sys.executable, Path(__file__).with_name("run.py"), work, *map(str, overrides)]
    if plugin:
        command.append("trainer.v1.trainer_mode=orchestrator")
        variables["VERL_USE_EXTERNAL_MODULES"] = "orchestrator.verl"
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, env=os.environ | variables, timeout=240, **output)


def metrics(work):
    """For each run in this folder, oldest first: what verl logged, as {step: {name: value}}."""
    runs = []
    for path in sorted(Path(work, "metrics").glob("*.jsonl")):
        steps = {}
        # What follows the last newline is still being written.
        for line in path.read_text().split("\n")[:-1]:
            record = json.loads(line)
            steps.setdefault(record["step"], {}).update(record["data"])
        runs.append(steps)
    return runs
