"""The examples and commands as users run them, on a head started with `ray start`."""

import re
import subprocess
import textwrap

from helpers import ROOT, assert_same, exported, listed, save_steps, steps_of


def call(head, *command, **variables):
    environment = head.environment | variables
    command = list(map(str, command))
    return subprocess.run(
        command,
        env=environment,
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def submit(head, *command):
    return call(
        head,
        "ray",
        "job",
        "submit",
        "--address",
        head.url,
        "--working-dir",
        "examples",
        "--",
        *command,
    )


def losses(result):
    assert result.returncode == 0, result.stdout
    return dict(re.findall(r"step (\d+): loss ([\d.]+)", result.stdout))


def test_prompt_tuning_resumes_and_ends_with_an_adapter(head, distilgpt2, run):
    job = ("python", "prompt_tuning.py", "--model", distilgpt2, "--save-every", 2, "--run", run)
    assert list(losses(submit(head, *job, "--steps", 2))) == ["1", "2"]
    again = submit(head, *job, "--steps", 4)
    assert list(losses(again)) == ["3", "4"]
    assert "PeftModel.from_pretrained loaded" in again.stdout
    assert steps_of(run) == [2, 4]
    assert listed(run)[0]["parameters"] == {"total": 81_912_576 + 16 * 768, "trainable": 16 * 768}


def test_a_relative_run_path_is_refused_before_any_training(head, distilgpt2):
    result = submit(head, "python", "prompt_tuning.py", "--model", distilgpt2, "--run", "runs/lost")
    assert result.returncode == 1
    assert "'runs/lost' lies inside the job's --working-dir" in result.stdout
    assert "loss" not in result.stdout


def test_ray_train(head, run):
    for steps, workers in ((3, 2), (5, 1)):
        result = submit(
            head, "python", "ray_train.py", "--run", run, "--steps", steps, "--workers", workers
        )
        assert result.returncode == 0, result.stdout
    assert [(entry["step"], entry["ranks"]) for entry in listed(run)] == [(4, 1), (5, 1)]
    assert "the number of ranks has changed" in result.stdout


def test_the_trainer_under_orchestrator_run(head, distilgpt2, run):
    result = submit(
        head, "orchestrator", "run", "--ranks", 2, "trainer.py", "--run", run, "--model", distilgpt2
    )
    assert result.returncode == 0, result.stdout
    assert [(entry["step"], entry["ranks"]) for entry in listed(run)] == [(4, 2), (6, 2)]
    assert (run / "adapter/adapter_model.safetensors").exists()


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
    result = call(
        head, "orchestrator", "run", "--ranks", 2, script, "--ranks", run, RAY_ADDRESS=head.address
    )
    assert result.returncode == 3, result.stdout
    assert [(entry["step"], entry["ranks"]) for entry in listed(run)] == [(7, 2)]


def test_too_many_ranks_for_the_cluster(head):
    result = call(
        head, "orchestrator", "run", "--ranks", 5, "examples/trainer.py", RAY_ADDRESS=head.address
    )
    assert result.returncode == 1
    assert "5 ranks need 5 CPU, but the cluster has 2" in result.stdout
    assert "Traceback" not in result.stdout


def test_consolidate_spreads_files_over_the_cluster(head, run, tmp_path):
    (folder,) = save_steps(run, [3])
    command = ("orchestrator", "consolidate", run, "--max-shard-size", 300)
    result = call(head, *command, tmp_path / "ray", "--address", head.address)
    assert result.returncode == 0, result.stdout
    call(head, *command, tmp_path / "local")
    assert_same(exported(tmp_path / "ray"), exported(tmp_path / "local"))

    (folder / "rank-00000-model.safetensors").unlink()
    result = call(head, *command, tmp_path / "ray", "--address", head.address)
    assert result.returncode == 1 and "rank-00000-model.safetensors is missing" in result.stdout
    assert_same(exported(tmp_path / "ray"), exported(tmp_path / "local"))
