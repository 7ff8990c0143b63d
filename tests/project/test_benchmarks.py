"""Each benchmark runs to its last figure, at a tiny size. No time is judged here."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow

LAST_FIGURES = {
    "consolidating": "Peak memory, 10 GiB",
    "coordinating": "tensors.json",
    "planning": "First plan, DDP",
    "publishing": "safetensors and boto3",
    "recovering restarts": "Tensor bytes read from storage",
    "recovering on_ray": "Steps made, Ray Train and DCP",
    "recovering under_torchrun": "Steps made, torchrun and DCP",
    "replicating": "Copy to disk",
    "rl": "stall, later saves",
    "saving": "Training time lost per save",
    "scaling": "Extra memory at saves",
    "uploading": "S3 restore, 30 ms away",
}
WITHOUT_RAY = ("planning", "publishing", "uploading", "recovering under_torchrun")


def run_tiny(name, *arguments):
    command = [sys.executable, ROOT / f"benchmarks/{name}.py", *arguments]
    environment = os.environ | {"BENCH_TINY": "1"}
    result = subprocess.run(command, env=environment, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in WITHOUT_RAY else pytest.mark.ray) for n in LAST_FIGURES],
)
def test_a_benchmark_runs(name):
    assert LAST_FIGURES[name] in run_tiny(*name.split())


def test_no_benchmark_is_left_out():
    scripts = ROOT.glob("benchmarks/*.py")
    tested = {name.split()[0] for name in LAST_FIGURES} | {"gpu"}  # by `make test-gpu`
    assert {each.stem for each in scripts if "Report(" in each.read_text()} == tested
