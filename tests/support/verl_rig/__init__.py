"""verl's stock PPO trainer on CPUs, with a stand-in for its generation server. Start at run.py."""

import json
from pathlib import Path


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
