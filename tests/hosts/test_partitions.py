"""Jobs on Ray whose network fails, and nodes that have nothing to do with them."""

import time

import pytest
from helpers import eventually, fill, filled, flip_byte, value_of
from nodes import is_alive_to_ray
from recovering import Watched

from orchestrator import Checkpointer, CheckpointError, launch
from orchestrator.actors.supervision import live_runs


def causes():
    (report,), _ = live_runs()
    return [each["cause"] for each in report["recoveries"]]


def wait_for_steps(job):
    kept = job.kept
    eventually(lambda: job.kept > kept + 3)


@pytest.mark.parametrize("seconds_with_the_gil", [10, 60])
def test_only_a_lasting_partition_restarts_a_job(nodes, tmp_path, seconds_with_the_gil):
    first, second = nodes.add_several(2)
    job = Watched(tmp_path, ranks=(1, 2), max_restarts=1)
    job.starts(0)
    (tmp_path / "seconds").write_text(str(seconds_with_the_gil))
    (tmp_path / "seconds").replace(tmp_path / "hold")
    first.cut()
    time.sleep(4)
    first.heal()
    eventually(lambda: not (tmp_path / "hold").exists())
    wait_for_steps(job)
    assert causes() == []

    first.cut(second)
    kept = job.kept
    (alone,) = job.starts(1)
    assert (alone["tier"], alone["step"] >= kept) == ("memory", True)
    (cause,) = causes()
    assert "out of reach of" in cause and first.address in cause and second.address in cause

    first.heal(), second.heal()
    assert [rank["tier"] for rank in job.starts(2)] == ["memory"] * 2
    job.finish()


def test_a_job_waits_for_a_node_that_was_cut_off_and_is_not_fenced_by_it(nodes, tmp_path):
    """The node still sees the storage, and takes the head for lost."""
    host = nodes.add()
    job = Watched(tmp_path, max_restarts=2, keep_last=1)
    job.starts(0)
    host.cut()
    (committed,) = eventually(lambda: [*tmp_path.glob("run/step-*/manifest.json")])
    host.heal()
    (rank,) = job.starts(1)
    assert f"step-{rank['step']:08}_" in str(committed)

    nodes.process_of(rank).kill()
    kept = job.kept
    assert job.starts(2)[0]["step"] >= kept
    job.finish()


def count_on(run, **options):
    model = filled(0)
    with Checkpointer(run, model, shared_storage=False, timeout=20, **options) as checkpoints:
        step = checkpoints.restore()
        restored = value_of(model.parameters())
        fill(model, step + 1)
        checkpoints.save(step + 1)
    return restored


def test_local_disks_do_without_broken_strangers_and_damaged_copies(nodes, tmp_path):
    (tmp_path / "orchestrator.py").write_text("raise ImportError('not installed here')")
    nodes.add({"PYTHONPATH": str(tmp_path)}, num_cpus=0)
    lost, *own = nodes.add_several(3)
    lost.power_off()
    run = nodes.local / "run"
    assert launch(count_on, run, ranks=2, replicate=True) == [0, 0]
    assert is_alive_to_ray(lost), "the job should not have waited for Ray"

    for file in own[0].disk.glob("run/step-*/[rtm]*"):
        flip_byte(file, min(file.stat().st_size // 2, 4100))
    assert launch(count_on, run, ranks=2) == [1, 1]


def test_a_run_is_not_started_anew_while_the_only_node_that_has_it_is_silent(nodes):
    first, run = nodes.add(), nodes.local / "run"
    assert launch(count_on, run) == [0]
    nodes.add()
    first.cut()
    with pytest.raises(
        CheckpointError, match=f"on the disk of {first.address}, which does not answer"
    ):
        launch(count_on, run)
    first.heal()
    assert launch(count_on, run) == [1]
