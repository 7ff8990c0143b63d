"""Under `orchestrator run`, the script makes the process group, as it does under torchrun."""

import os
import subprocess

import pytest

pytestmark = pytest.mark.slow

OWN_GROUP = """
import datetime, os, psutil, torch, torch.distributed as dist, orchestrator
assert not dist.is_initialized()
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=4321))
assert dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds == 4321
torch.manual_seed(0)
with orchestrator.Checkpointer("run", torch.nn.Linear(1, 1)) as checkpoints:
    checkpoints.save(1)
    ports = {each.raddr.port for each in psutil.Process().net_connections() if each.raddr}
    assert ports & {*range(29600, 29616)}
"""


def run_script(folder, code, **variables):
    (folder / "train.py").write_text(code)
    command = ["orchestrator", "run", "--ranks", "2", "train.py"]
    environment = os.environ | {"RAY_ADDRESS": "local"} | variables
    return subprocess.run(command, cwd=folder, env=environment, text=True, capture_output=True)


def test_the_script_gets_its_own_group_and_the_port_that_was_named(tmp_path):
    result = run_script(tmp_path, OWN_GROUP, ORCHESTRATOR_PORTS="29600-29615")
    assert result.returncode == 0, result.stderr
    assert list(tmp_path.glob("run/step-*/manifest.json"))


WITHOUT_GROUP = """
import torch, orchestrator
try:
    orchestrator.Checkpointer("run", torch.nn.Linear(1, 1))
except orchestrator.CheckpointError as error:
    open("refusal", "w").write(str(error))
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
"""


def test_a_script_without_the_call_is_told_which_line_to_add(tmp_path):
    result = run_script(tmp_path, WITHOUT_GROUP)
    assert result.returncode == 1
    assert "before the model is built: torch.distributed.init_process_group()" in result.stderr
    assert "Call torch.distributed.init_process_group()" in (tmp_path / "refusal").read_text()
