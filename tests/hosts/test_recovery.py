"""Jobs that lose ranks and nodes, are drained, shrink and grow."""

import signal
import subprocess
import sys
import time

import pytest
from helpers import command, eventually, restored_value, steps_of
from nodes import drain, is_alive_to_ray
from recovering import Watched, kept_in, our_actors

from orchestrator import CheckpointError
from orchestrator.actors.supervision import live_runs
from orchestrator.control.liveness import node_timeout


def test_a_job_shrinks_and_grows_with_its_nodes_and_standbys_take_over(nodes, tmp_path, capfd):
    gpus = {"CUDA_VISIBLE_DEVICES": "3"}
    first, second = nodes.add_several(2, gpus, num_gpus=1)
    job = Watched(tmp_path, "auto", ranks=(1, 2), max_restarts=2, standby=True)

    def wait_for_standbys():
        eventually(lambda: "standbys are ready" in capfd.readouterr().err)
        return job.kept, time.time()

    ranks = job.starts(0)
    kept, struck_at = wait_for_standbys()
    nodes.process_of(ranks[1]).kill()
    for rank in job.starts(1):
        assert (rank["size"], rank["tier"], rank["gpus"]) == (2, "memory", "3")
        assert rank["step"] >= kept and rank["born"] < struck_at

    kept, struck_at = wait_for_standbys()
    first.power_off()
    (rank,) = job.starts(2)
    assert (rank["node"], rank["tier"]) == (second.node_id, "memory")
    assert rank["step"] >= kept and rank["born"] < struck_at
    assert is_alive_to_ray(first), "the job should not have waited for Ray"

    nodes.add(gpus, num_gpus=1)
    assert [rank["tier"] for rank in job.starts(3)] == ["memory"] * 2  # and it uses up no restart
    (report,), _ = live_runs()
    assert report["restarts"] == 2 and 0 < report["goodput"] < 1
    assert report["steps_at_risk"] >= report["last_snapshot"]["step"] > kept
    assert [each["standbys"] for each in report["recoveries"]][:2] == [2, 1]
    crash, power_cut, _ = (each["phases"]["notice"] for each in report["recoveries"])
    assert crash < node_timeout() <= power_cut
    for each in report["recoveries"]:
        assert [*each["phases"]] == ["notice", "stop", "place", "start", "setup", "restore"]
    assert "from memory" in command("status").stdout
    assert not any(stopped for _, stopped in job.finish())
    assert not list(tmp_path.glob("run/step-*"))


@pytest.mark.parametrize("polls", [True, False])
def test_a_drain_or_a_ranks_sigterm_uses_up_no_restart(nodes, tmp_path, polls):
    first, _ = nodes.add_several(2)
    job = Watched(tmp_path, ranks=2, max_restarts=1, polls=polls)
    job.starts(0)
    drain(first)
    nodes.shut_down(first)
    kept = job.kept
    nodes.add()
    ranks = job.starts(1)
    assert [(rank["step"] >= kept, rank["tier"]) for rank in ranks] == [(True, "memory")] * 2
    nodes.process_of(ranks[1]).terminate()
    nodes.process_of(job.starts(2)[0]).kill()
    nodes.process_of(job.starts(3)[0]).kill()
    with pytest.raises(CheckpointError, match="rank 0 .* died"):
        job.finish()
    (step,) = steps_of(tmp_path / "run")  # the emergency save
    assert step >= job.kept and restored_value(tmp_path / "run", weights_only=True) == (step, step)


def test_node_local_disks_with_copies_lose_nothing_with_a_node(nodes, tmp_path):
    run, old = nodes.local / "run", nodes.add_several(2)
    options = {"run": run, "shared_storage": False, "replicate": True, "ranks": 2}
    job = Watched(tmp_path, saves=range(1000), keep_last=1, **options)
    job.starts(0)
    (step, _), _ = job.finish()
    old[0].power_off()
    nodes.add()
    for name in ("enough", "starts-0", "starts-1"):
        (tmp_path / name).unlink()
    job = Watched(tmp_path, **options)
    ranks = job.starts(0)
    assert [(rank["step"], rank["tier"]) for rank in ranks] == [(step, "storage")] * 2

    nodes.process_of(ranks[0]).kill()
    with pytest.raises(CheckpointError, match="died"):
        job.ending.result(60)
    kept = job.kept
    for name in ("starts-0", "starts-1"):
        (tmp_path / name).unlink()
    job = Watched(tmp_path, **options)
    assert job.starts(0)[0]["step"] >= kept, "the emergency save should be on the nodes' disks"
    job.finish()


def test_snapshots_on_disks_are_found_on_nodes_without_ranks_and_cleared_there(nodes, tmp_path):
    old, path = nodes.add_several(2), nodes.local / "snapshots"
    job = Watched(tmp_path, ranks=2, max_restarts=1, snapshot_path=path)
    nodes.process_of(job.starts(0)[1]).kill()
    kept = job.kept
    assert [(rank["step"] >= kept, rank["tier"]) for rank in job.starts(1)] == [(True, "local")] * 2
    (step, _), _ = job.finish()

    new = nodes.add(num_gpus=1)
    for name in ("enough", "starts-0", "starts-1"):
        (tmp_path / name).unlink()
    job = Watched(tmp_path, "gpu", ranks=1, snapshot_path=path, saves=range(10**6), keep_last=1)
    (rank,) = job.starts(0)
    assert (rank["node"], rank["step"], rank["tier"]) == (new.node_id, step, "local")
    job.finish()
    assert not [file for host in (*old, new) for file in host.disk.glob("snapshots/*")]


def test_a_tpu_slice_is_replaced_whole(nodes, tmp_path):
    def add_slice(name):
        return [nodes.add_tpu_host(name, worker) for worker in (0, 1)]

    old = add_slice("a")
    job = Watched(tmp_path, "tpu", ranks=(1, 2), topology="v4:2x2x2", max_restarts=1)
    job.starts(0)
    new, kept = add_slice("b"), job.kept
    old[1].power_off()
    for rank, host in zip(job.starts(1), new, strict=True):
        assert (rank["node"], rank["tier"]) == (host.node_id, "memory") and rank["step"] >= kept
    job.finish()


@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, signal.SIGINT, signal.SIGKILL],
)
def test_a_stop_of_the_driver_is_final_and_frees_the_memory(nodes, tmp_path, number):
    nodes.add()
    code = (
        "import signal, sys, pathlib, orchestrator, recovering\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a shell's `&` ignores it
        "folder = pathlib.Path(sys.argv[1])\n"
        "orchestrator.launch(recovering.count_up, folder, accelerator='cpu', max_restarts=9)"
    )
    driver = subprocess.Popen([sys.executable, "-c", code, tmp_path])
    kept = eventually(lambda: kept_in(tmp_path))
    assert len(our_actors()["NodeAgent"]) == 2  # a lone node's copy is beside the driver
    driver.send_signal(number)
    assert driver.wait(60)
    if number != signal.SIGKILL:
        assert steps_of(tmp_path / "run")[0] >= kept
