"""How a rank and a standby deal with their GPU. These need no Ray."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, free_port

from orchestrator import CheckpointError
from orchestrator.actors.process_group import select_device


@pytest.mark.gpus(2)
def test_a_rank_takes_the_gpu_of_its_local_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    has_nccl = torch.distributed.is_nccl_available()
    assert select_device({"GPU"}) == ("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    assert torch.zeros(1, device="cuda").device.index == 1


def test_a_node_with_fewer_gpus_than_it_declares_is_refused(monkeypatch):
    count = torch.cuda.device_count()
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(count + 1))
    with pytest.raises(CheckpointError, match=f"finds {count} where Ray has given out {count + 1}"):
        select_device({"GPU"})


STANDBY = """
import contextlib, os, simulated_gpu
simulated_gpu.install()
import torch
from orchestrator.actors import process_group

guard = process_group.StandbyGuard()
with guard.refusing():
    import only_asks
assert only_asks.HAS_GPU and not guard.refusal

with contextlib.suppress(Exception), guard.refusing():
    import uses_the_gpu
assert guard.refusal == "it uses the GPU" and not torch._C._cuda_hasPrimaryContext(0)

# Outside an import, the guard is in no one's way.
store = process_group.host_store(int(os.environ["MASTER_PORT"]))
process_group.form(process_group.select_device({"GPU"}))
import uses_the_gpu
torch.distributed.barrier()
assert uses_the_gpu.TABLE.sum().item() == 4
"""


def test_a_standby_keeps_imports_off_the_gpu_until_it_is_a_rank(tmp_path):
    (tmp_path / "only_asks.py").write_text("import torch; HAS_GPU = torch.cuda.is_available()")
    (tmp_path / "uses_the_gpu.py").write_text("import torch; TABLE = torch.ones(4, device='cuda')")
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    rank |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    rank["PYTHONPATH"] = f"{ROOT / 'tests/support'}:{os.environ['PYTHONPATH']}"
    subprocess.run([sys.executable, "-c", STANDBY], cwd=tmp_path, env=os.environ | rank, check=True)
