"""The examples and commands as users run them, on a head started with `ray start`."""

import re
import signal
import subprocess
import textwrap
from contextlib import suppress

import psutil
import pytest
import torch
from helpers import assert_same, eventually, exported, listed, save_steps, steps_of

from orchestrator import Checkpointer

pytestmark = pytest.mark.slow


def test_a_relative_run_path_is_refused_before_any_training(head):
    code = "import orchestrator as o; o.launch(lambda: o.Checkpointer('runs/lost', None))"
    result = head.submit("python", "-c", code)
    assert result.returncode == 1
    assert "'runs/lost' lies inside the job's --working-dir" in result.stdout


def test_ray_train(head, run):
    model = torch.nn.Linear(8, 1)
    with Checkpointer(run, model, torch.optim.AdamW(model.parameters())) as checkpoints:
        checkpoints.save(3)
    result = head.submit("python", "ray_train.py", "--run", run, "--steps", 4, "--workers", 2)
    assert result.returncode == 0, result.stdout
    assert [(entry["step"], entry["ranks"]) for entry in listed(run)] == [(3, 1), (4, 2)]
    assert "the number of ranks has changed" in result.stdout


def test_the_trainer_under_orchestrator_run(head, distilgpt2, run):
    options = "--run", run, "--model", distilgpt2, "--snapshot-every", "auto"
    result = head.submit("orchestrator", "run", "--ranks", 2, "trainer.py", *options)
    assert result.returncode == 0, result.stdout
    assert [(entry["step"], entry["ranks"]) for entry in listed(run)] == [(4, 2), (6, 2)]
    assert (run / "adapter/adapter_model.safetensors").exists()


def test_the_example_of_a_killed_job(head, run):
    result = head.submit("python", "recovery.py", "--run", run, "--steps", 12, "--kill-at", 5)
    assert result.returncode == 0, result.stdout
    assert re.search("back at step [34] from memory", result.stdout) and steps_of(run) == [12]


def test_a_script_that_makes_its_own_process_group_and_exit_status(head, run, tmp_path):
    (tmp_path / "cli.py").write_text("WIDTH = 3")
    script = tmp_path / "train script.py"
    script.write_text(
        textwrap.dedent("""
            import sys, torch, orchestrator, cli
            from torch.distributed import init_process_group, destroy_process_group
            init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(cli.WIDTH, 1))
            with orchestrator.Checkpointer(sys.argv[2], model) as checkpoints:
                checkpoints.save(7)
            destroy_process_group()
            sys.exit(3)
        """)
    )
    result = head.call(
        "orchestrator", "run", "--ranks", 2, script, "--ranks", run, RAY_ADDRESS=head.address
    )
    assert result.returncode == 3, result.stdout
    assert [(entry["step"], entry["ranks"]) for entry in listed(run)] == [(7, 2)]


def test_too_many_ranks_for_the_cluster(head):
    options = ("--ranks", 5, "--placement-timeout", "1s")
    result = head.call(
        "orchestrator", "run", *options, "examples/trainer.py", RAY_ADDRESS=head.address
    )
    assert result.returncode == 1
    assert "5 ranks need 5 CPU, but the cluster has 2" in result.stdout
    assert "Traceback" not in result.stdout


def test_consolidate_spreads_files_over_the_cluster(head, run, tmp_path):
    (folder,) = save_steps(run, [3])
    command = ("orchestrator", "consolidate", run, "--max-shard-size", 300)
    result = head.call(*command, tmp_path / "ray", "--address", head.address)
    assert result.returncode == 0, result.stdout
    head.call(*command, tmp_path / "local")
    assert_same(exported(tmp_path / "ray"), exported(tmp_path / "local"))

    (folder / "rank-00000-model.safetensors").unlink()
    result = head.call(*command, tmp_path / "ray", "--address", head.address)
    assert result.returncode == 1 and "rank-00000-model.safetensors is missing" in result.stdout
    assert_same(exported(tmp_path / "ray"), exported(tmp_path / "local"))


def test_a_dead_driver_leaves_no_actors_behind(head, run, tmp_path):
    script = tmp_path / "forever.py"
    script.write_text(
        textwrap.dedent("""
            import sys, time, torch, orchestrator
            with orchestrator.Checkpointer(sys.argv[1], torch.nn.Linear(1, 1)) as checkpoints:
                checkpoints.save(1)
                time.sleep(600)
        """)
    )

    def actors():
        titles = []
        for process in psutil.Process(head.pid).children(recursive=True):
            with suppress(psutil.Error):
                titles += process.cmdline()[:1]
        return [title for title in titles if title.startswith(("ray::Rank", "ray::Coordinator"))]

    command = ["orchestrator", "run", script, run]
    driver = subprocess.Popen(command, env=head.environment | {"RAY_ADDRESS": head.address})
    eventually(lambda: list(run.glob("*/manifest.json")))
    assert len(actors()) == 2
    driver.send_signal(signal.SIGKILL)
    driver.wait()
    eventually(lambda: not actors())
