"""What a rank is told of its accelerator, and what it does with none. These start no Ray."""

import os
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from ray._private.accelerators import AMDGPUAcceleratorManager, IntelGPUAcceleratorManager
from trainers import DATA, LONE, Managed
from transformers import TrainingArguments

from orchestrator import CheckpointError
from orchestrator.actors.nodes import Node
from orchestrator.actors.outcomes import Ending
from orchestrator.actors.placement import Bundle, Placement
from orchestrator.actors.process_group import select_device
from orchestrator.actors.restarts import Restarts
from orchestrator.actors.variables import variables_of_ranks

needs_no_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a GPU")


def variables_on_one_node(resource, gpus):
    node = Node(*["here"] * len(Node._fields))
    bundles = [Bundle(None, index, node, gpu) for index, gpu in enumerate(gpus)]
    return variables_of_ranks(Placement({"CPU": 1, resource: 1}, bundles), "job", 0, 1, None)


@pytest.mark.parametrize("of_the_node", [{}, {"ROCR_VISIBLE_DEVICES": "1,2,3,4,5,6,7"}])
def test_torch_for_rocm_sees_the_gpus_of_the_nodes_ranks(monkeypatch, of_the_node):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for own, variables in zip("46", variables_on_one_node("GPU", "46"), strict=True):
        with patch.dict(os.environ, of_the_node, HIP_VISIBLE_DEVICES="0,4,6"):
            AMDGPUAcceleratorManager.set_current_process_visible_accelerator_ids([own])
            assert torch.cuda._parse_visible_devices() == [int(own)]
            os.environ.update(variables.over(os.environ))
            assert torch.cuda._parse_visible_devices() == [4, 6]


def test_a_rank_on_intel_sees_the_gpus_of_the_nodes_ranks():
    with patch.dict(os.environ):
        IntelGPUAcceleratorManager.set_current_process_visible_accelerator_ids(["4"])
        os.environ.update(variables_on_one_node("GPU", "46")[0].over(os.environ))
        seen = IntelGPUAcceleratorManager.get_current_process_visible_accelerator_ids()
    assert seen == ["4", "6"]


@needs_no_gpu
@pytest.mark.parametrize(("resource", "fault"), [("GPU", "CPU alone"), ("TPU", "PJRT_DEVICE=CPU")])
def test_a_rank_that_would_train_on_the_cpu_ends_the_job(resource, fault):
    with patch.dict(os.environ, PJRT_DEVICE="CPU"):
        os.environ.update(variables_on_one_node(resource, "0")[0].over(os.environ))
        with pytest.raises(CheckpointError, match=f"{fault}.*--accelerator cpu") as raised:
            select_device({"CPU", resource})
        assert select_device({"CPU"}) == "gloo"
    assert not Restarts(3).after(Ending(raised.value, 0), None)


@needs_no_gpu
@pytest.mark.skipif(bool(find_spec("torch_xla")), reason="torch_xla would look for those chips")
def test_a_trainer_without_torch_xla_is_refused_where_xla_has_chips(run):
    with patch.dict(os.environ):
        trainer = Managed(LONE.plain_model(1), TrainingArguments(str(run)), train_dataset=DATA)
        os.environ["PJRT_DEVICE"] = "NEURON"
        with pytest.raises(CheckpointError, match="Install torch_xla"):
            trainer.train()
