"""Real processes under the real launchers."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from helpers import ROOT, free_port, listed, steps_of

from orchestrator import Checkpointer

pytestmark = pytest.mark.slow

JOB = Path(__file__).with_name("faulty_job.py")
STUCK = Path(__file__).with_name("stuck_job.py")
LOOP = ROOT / "examples/loop.py"


@contextmanager
def started(*command, cwd=None, **variables):
    process = subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in variables.items()},
        cwd=cwd,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


def output_of(process, status=0, seconds=300):
    output = process.communicate(timeout=seconds)[0]
    assert process.returncode == status, output
    return output


def succeed(*command, **variables):
    with started(*command, **variables) as process:
        return output_of(process)


def torchrun(ranks=2):
    return (
        "torchrun",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        f"--nproc-per-node={ranks}",
    )


@contextmanager
def bare_ranks(*command):
    """As srun starts them: rank 0 has the store, and nothing ends the others when one dies."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    with ExitStack() as ranks:
        yield [ranks.enter_context(started(*command, RANK=rank, **shared)) for rank in range(2)]


@pytest.mark.ray
def test_one_run_goes_from_launcher_to_launcher(run, tmp_path):
    job = (run, "--steps")
    output = succeed(*torchrun(), LOOP, *job, 7)
    assert [output.count(f"step {step} is safe") for step in (5, 7)] == [1, 1]

    (tmp_path / "hosts").write_text("localhost slots=2")
    deepspeed = ("deepspeed", "--no_local_rank", "--hostfile", tmp_path / "hosts", "--no_ssh_check")
    succeed(*deepspeed, "--master_addr=127.0.0.1", f"--master_port={free_port()}", LOOP, *job, 8)

    accelerate = ("accelerate-launch", "--multi_gpu", "--num_processes=2")
    output = succeed(*accelerate, f"--main_process_port={free_port()}", LOOP, *job, 9)
    assert "step 5" not in output

    module = ("orchestrator", "run", "--accelerator=cpu", "-m", "examples.loop")
    succeed(*module, *job, 10, cwd=ROOT)
    assert [(entry["step"], entry["ranks"]) for entry in listed(run)] == [(9, 2), (10, 1)]


def test_a_restart_by_torchrun_goes_on_from_the_last_commit_and_never_imports_ray(run):
    output = succeed(*torchrun(), "--max-restarts=1", JOB, run, "SIGKILL")
    assert output.count("has 21 at step 6 of attempt 1") == 2 and steps_of(run) == [2, 4, 6]


def test_sigterm_on_one_rank_saves_and_stops_all(run):
    with bare_ranks(sys.executable, JOB, run, "SIGTERM") as ranks:
        outputs = [output_of(rank) for rank in ranks]
    # Rank 1 waits for nobody, so it may have passed step 3 by the time of the signal.
    ending = {(2, 3): "has 6 at step 3", (2, 4): "has 10 at step 4"}[tuple(steps_of(run))]
    assert all(ending in output for output in outputs)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("SIGKILL", ("caught: ",)),
        ("SIGSTOP", ("caught: ", "has not answered for 5 s")),
        ("SIGSTOP before a collective", ("error: ", "has not answered for 5 s")),
    ],
)
def test_a_lost_rank_0_fails_the_others_by_name(run, fault, words):
    with bare_ranks(sys.executable, JOB, run, fault) as (_, other):
        output = output_of(other, status=1)
    assert all(word in output for word in (*words, "rank 0 (on ", "runs the coordinator")), output
    assert steps_of(run) == [2]


def test_by_default_a_stuck_rank_is_named_with_its_stack_and_the_job_goes_on(run):
    output = succeed(*torchrun(3), STUCK, run, "plain", 1, "sleep")
    _, warning = output.split("training has made no step")
    assert re.search(r"since step 5.*: rank 1 .* did not enter the collective", warning)
    assert re.search(
        r"Stack of rank 1 .*load_batch.*Stack of ranks 0, 2 .*all_reduce", warning, re.S
    )


@pytest.mark.parametrize(("culprit", "how"), [(1, "sleep"), (1, "gil"), (0, "gil")])
def test_past_step_timeout_all_ranks_exit_and_the_snapshot_is_kept(run, culprit, how):
    with bare_ranks(sys.executable, STUCK, run, "plain", culprit, how, 2) as ranks:
        outputs = [output_of(rank, 1, seconds=60) for rank in ranks]
    assert "step_timeout" in outputs[1 - culprit] and f"rank {culprit} (on" in outputs[1 - culprit]
    assert "in load_batch" in "".join(outputs)
    assert restored_step(run) == 5


def restored_step(run):
    with Checkpointer(run, torch.nn.Linear(1, 1), snapshot_path=f"{run}-disk") as checkpoints:
        return checkpoints.restore()


@pytest.mark.parametrize("loop", ["trainer", "lightning"])
def test_the_trainer_and_lightning_have_step_timeout(run, loop):
    path = f"{ROOT}/tests/support{os.pathsep}{os.environ['PYTHONPATH']}"
    with started(*torchrun(), STUCK, run, loop, 1, "sleep", 5, PYTHONPATH=path) as process:
        output = output_of(process, 1, seconds=90)
    assert re.search(r"since step 5, which is past step_timeout \(5 s\): rank 1 ", output), output
    assert steps_of(run) == [4]


def test_two_nodes_with_a_disk_each_swap_their_ranks(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, torch, orchestrator\n"
        "from torch.distributed.fsdp import fully_shard\n"
        "torch.distributed.init_process_group('gloo')\n"
        "torch.manual_seed(int(sys.argv[1]))\n"
        "model = fully_shard(torch.nn.Linear(2000, 2000))\n"
        "with orchestrator.Checkpointer('run', model, shared_storage=False) as checkpoints:\n"
        "    if not checkpoints.restore():\n"
        "        checkpoints.save(1)\n"
        # Not just before the exit, where gloo's thread may free the result and abort the process.
        "    print('weights:', model.weight.full_tensor()[::400, 0].tolist())\n"
        "torch.distributed.destroy_process_group()\n"
    )

    def weights(disks, seed):
        launcher = (*torchrun(1), "--nnodes=2")
        with ExitStack() as stack:
            nodes = []
            for node, disk in enumerate(disks):
                (tmp_path / disk).mkdir(exist_ok=True)
                command = (*launcher, f"--node-rank={node}", tmp_path / "job.py", seed)
                nodes.append(stack.enter_context(started(*command, cwd=tmp_path / disk)))
            return [output_of(node).split("weights:")[1].splitlines()[0] for node in nodes]

    assert weights("ab", seed=1) == weights("ba", seed=2)
    assert [file.name for file in tmp_path.glob("b/run/*/rank-*-model.*")] == [
        "rank-00001-model.safetensors"
    ]


def test_the_lightning_example(run):
    port = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    succeed(sys.executable, ROOT / "examples/lightning_fit.py", "--run", run, **port)
    assert [(entry["step"], entry["ranks"]) for entry in listed(run)] == [(15, 2), (16, 2)]


def test_the_example_of_experts_resumes_on_another_shape(tmp_path):
    def losses(ranks, run, stages, steps):
        job = (ROOT / "examples/moe.py", tmp_path / run, "--stages", stages, "--steps", steps)
        found = re.findall(r"step \d: loss (.*)", succeed(*torchrun(ranks), *job))
        return [*map(float, found)]

    broken = losses(4, "run", 2, 4) + losses(2, "run", 1, 8)
    assert len(broken) == 8 and broken == pytest.approx(losses(1, "whole", 1, 8), abs=2e-4)
