"""torch_xla's own ways to start several replicas or hosts. None of these tests starts Ray."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT, assert_same, exported, free_port, listed, steps_of
from hub_server import serving_hub
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from trainers import folders_in
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast


def run_together(commands, folder, **variables):
    environment = os.environ | {"MASTER_PORT": str(free_port())} | variables
    processes = [
        subprocess.Popen([sys.executable, *command], cwd=folder, env=environment)
        for command in commands
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("hosts"), Path(__file__).with_name("two_hosts.py")
    with serving_hub(folder / "hub") as hub:
        online = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        run_together([(script, "0"), (script, "1")], folder, CPU_NUM_DEVICES="2", **online)
    reports = [json.loads((folder / f"report-{host}").read_text()) for host in (0, 1)]
    return SimpleNamespace(folder=folder, reports=reports, messages=hub.messages)


def test_hosts_with_no_group_are_given_a_line_that_makes_them_save_together(hosts):
    assert all("one of 2 ranks" in report["refusal"] for report in hosts.reports)
    assert not folders_in(hosts.folder / "refused")
    assert {entry["ranks"] for entry in listed(hosts.folder / "run")} == {2}


@pytest.mark.parametrize("run", ["unbroken", "from 2", "from 4"])
def test_the_trainer_on_two_hosts_ends_as_the_stock_one_does(hosts, run):
    assert [each[run] for each in hosts.reports] == [each["stock"] for each in hosts.reports]


def test_one_host_rotates_and_uploads_and_both_load_the_best_model(hosts):
    assert [report["is_main"] for report in hosts.reports] == [True, False]
    assert [report["best"] for report in hosts.reports] == ["best/checkpoint-2"] * 2
    assert folders_in(hosts.folder / "best") == [2, 6]
    best = exported(hosts.folder / "best/checkpoint-2")
    assert_same(exported(hosts.folder / "final"), best)
    assert_same(exported(hosts.folder / "hub"), best)
    assert "Model save" in hosts.messages and len({*hosts.messages}) == len(hosts.messages)


def test_each_host_tends_a_disk_of_its_own(hosts):
    assert [folders_in(hosts.folder / f"disk-{host}/run") for host in (0, 1)] == [[3], [3]]


THREADS = """
import sys, torch, torch_xla, orchestrator
from accelerate.utils import PrepareForLaunch

def main():
    try:
        orchestrator.Checkpointer("run", torch.nn.Linear(4, 4).to(torch_xla.device()))
    except orchestrator.CheckpointError as error:
        with open("refusals", "a") as refusals:
            refusals.write(f"{error}\\n")

with orchestrator.Checkpointer("on-cpu", torch.nn.Linear(4, 4)) as checkpoints:
    assert not torch_xla._XLAC._xla_runtime_is_initialized()
torch_xla.launch(PrepareForLaunch(main), start_method="fork")  # as `notebook_launcher` does
exec(open("refusals").readline().rpartition(": ")[2])
with orchestrator.Checkpointer("run", torch.nn.Linear(4, 4).to(torch_xla.device())) as checkpoints:
    checkpoints.save(1)
"""


def test_replicas_that_are_threads_are_refused_and_the_advice_works(tmp_path):
    (tmp_path / "train.py").write_text(THREADS)
    run_together([["train.py"]], tmp_path, CPU_NUM_DEVICES="2")
    assert (tmp_path / "refusals").read_text().count("2 replicas as threads") == 2
    assert steps_of(tmp_path / "run") == [1]


# These are the steps of `torch_xla.launch` in each process. On the CPU, it starts only one.
PROCESSES = """
import sys, torch, torch_xla, orchestrator
from torch_xla._internal import pjrt

def main():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4).to(torch_xla.device())
    try:
        orchestrator.Checkpointer("run", model)
    except orchestrator.CheckpointError as error:
        exec(str(error).partition("first in the function that you launch: ")[2])
    with orchestrator.Checkpointer("run", model) as checkpoints:
        checkpoints.restore()
        for step in (1, 2):
            checkpoints.save(step).wait()

index, bindings = int(sys.argv[1]), torch_xla._XLAC
bindings._xla_get_process_index = bindings._xla_get_default_device_ordinal = lambda: index
bindings._xla_get_num_processes = torch_xla.runtime.global_device_count = lambda: 2
pjrt._run_thread_per_device(index, 2, main, pjrt.initialize_multiprocess)
"""


def test_replicas_that_are_processes_are_given_a_line_that_makes_them_save_together(tmp_path):
    run_together([["-c", PROCESSES, index] for index in "01"], tmp_path)
    assert [(each["step"], each["ranks"]) for each in listed(tmp_path / "run")] == [(1, 2), (2, 2)]


def save_a_tiny_model(folder):
    words = Tokenizer(WordLevel({"the": 0, "?": 1}, unk_token="?"))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    config = GPT2Config(vocab_size=2, n_layer=1, n_embd=4, n_head=1, resid_pdrop=0, attn_pdrop=0)
    GPT2LMHeadModel(config).save_pretrained(folder)


@pytest.mark.release
def test_the_trainer_example_resumes_on_xla(tmp_path, capfd):
    save_a_tiny_model(model := tmp_path / "model")
    example = (ROOT / "examples/trainer.py", "--run=run", f"--model={model}")
    variables = {"CPU_NUM_DEVICES": "2", "LOCAL_RANK": "0"}  # or the Trainer would print no loss
    for steps in (2, 3):
        run_together([[*example, f"--steps={steps}"]], tmp_path, **variables)
    output = capfd.readouterr().out
    assert output.count("training on xla") == 2 and len(re.findall("'loss'", output)) == 3
    folders = (tmp_path / "run" / name for name in ("adapter", "checkpoint-3"))
    assert_same(*(load_file(folder / "adapter_model.safetensors") for folder in folders))
