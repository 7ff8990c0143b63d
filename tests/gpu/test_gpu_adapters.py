"""An adapter comes to the host together, and travels between ranks by way of the model's GPU."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same
from safetensors.torch import load_file
from torch import nn
from torch.testing._internal.distributed import fake_pg
from traffic import Traffic

from orchestrator import Checkpointer
from orchestrator.save import exchange


def test_a_later_save_of_lora_waits_as_often_whatever_its_size(tmp_path, simulator):
    peft, waits = pytest.importorskip("peft"), []
    for layers in (2, 12):
        base = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
        config = peft.LoraConfig(r=2, target_modules=r"\d+", init_lora_weights=False)
        model = peft.get_peft_model(base, config).cuda()
        with Checkpointer(tmp_path / str(layers), model) as checkpoints:
            checkpoints.save(1).wait()
            with simulator.watch() as seen:
                folder = checkpoints.save(2).wait()
        waits.append(seen.waits)
        expected = {name: t.cpu() for name, t in peft.get_peft_model_state_dict(model).items()}
        assert_same(load_file(f"{folder}/adapter_model.safetensors"), expected)
    assert waits[0] == waits[1]


@pytest.mark.gpus(2)
@pytest.mark.parametrize(
    ("backend", "device"), [("cuda:fake", "cuda:1"), ("cpu:fake,cuda:fake", "cpu")]
)
def test_buffers_lie_on_the_host_or_else_on_the_models_gpu(backend, device):
    """torch's fake back end stands for NCCL, and moves no data."""
    model = [torch.zeros(1, device="cuda:1")]
    dist.init_process_group(backend, store=fake_pg.FakeStore(), rank=0, world_size=2)
    try:
        with Traffic() as traffic:
            own, _ = exchange.send_to([0, 1], np.arange(5, dtype=np.uint8), model)
            assert exchange.broadcast(b"prompt", model) == b"prompt"
    finally:
        dist.destroy_process_group()
    assert own.tolist() == [0, 1, 2, 3, 4]
    assert traffic.devices == {torch.device(device)}
    assert torch.cuda.current_device() == 0
