"""Commands as people type them on their hosts: `orchestrator run` and torchrun."""

import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, eventually, restored_value, steps_of
from nodes import START_HEAD, join, start_ray
from recovering import kept_in, our_actors

JOB = Path(__file__).with_name("counting_job.py")


def start(host, *words, cwd=None):
    command = host.command(*words, cwd=cwd)
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def output_of(process, status):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == status, output
    return output


def wait_for_steps(folder, *jobs):
    def has_gone_on():
        for job in jobs:
            assert job.poll() is None, job.stdout.read()
        return kept_in(folder) > kept + 3

    kept = kept_in(folder)
    eventually(has_gone_on)


def test_a_job_joins_its_nodes_cluster_and_commits_when_the_head_is_lost(add_host, tmp_path):
    head, *workers = hosts = [add_host() for _ in range(3)]
    for host in hosts:
        host.resolve_own_name_as_debian_does()
    start_ray(head.command(*START_HEAD, "--num-cpus=0", "--temp-dir=/tmp/ray/own"))
    join(workers, f"{head.address}:6379")

    (head.disk / "own.py").touch()
    lacking = start(head, "orchestrator", "run", "--max-restarts=9", tmp_path / "local/own.py")
    output = output_of(lacking, 1)
    assert "does not have the script" in output and "restart" not in output
    assert "Traceback" not in output

    options = "--ranks=2", "--max-restarts=1", "--standby"
    job = start(head, "orchestrator", "run", *options, JOB, tmp_path, "snapshot")
    wait_for_steps(tmp_path, job)
    assert any("the standbys are ready" in line for line in job.stdout)
    head.power_off()
    kept = kept_in(tmp_path)
    eventually(lambda: not our_actors(), 45, "the end of all actors")  # Ray would take a minute
    (step,) = steps_of(tmp_path / "run")
    assert step >= kept and restored_value(tmp_path / "run", weights_only=True) == (step, step)


@pytest.mark.parametrize("lost", [1, 0])
def test_torchrun_rides_out_a_gap_and_ends_when_a_node_loses_power(add_host, tmp_path, lost):
    def torchrun(hosts):
        where = "--nnodes=2", f"--master-addr={hosts[0].address}"
        return [
            start(host, "torchrun", *where, f"--node-rank={rank}", JOB, tmp_path, "save")
            for rank, host in enumerate(hosts)
        ]

    hosts = [add_host(), add_host()]
    jobs = torchrun(hosts)
    wait_for_steps(tmp_path, *jobs)
    hosts[lost].cut()
    time.sleep(4)
    hosts[lost].heal()
    wait_for_steps(tmp_path, *jobs)

    hosts[lost].power_off()
    kept, output = kept_in(tmp_path), output_of(jobs[1 - lost], 1)
    assert f"rank {lost} (on {hosts[lost].name})" in output and "out of reach" in output
    step = steps_of(tmp_path / "run")[-1]
    assert step >= kept and restored_value(tmp_path / "run", weights_only=True) == (step, step)


def test_a_job_on_one_machine_stays_on_loopback_and_stops_with_a_stuck_rank(add_host, tmp_path):
    host = add_host()
    job = start(host, "orchestrator", "run", "--ranks=2", JOB, tmp_path, "snapshot")
    wait_for_steps(tmp_path, job)
    sockets = subprocess.check_output(host.command("ss", "-Hlntup"), text=True).splitlines()
    loopback = ("127.0.0.1:", "[::1]:", "[::ffff:127.0.0.1]:")
    assert sockets and not [line for line in sockets if not line.split()[4].startswith(loopback)]

    (tmp_path / "stick").touch()
    eventually((tmp_path / "stuck").exists)
    (driver,) = psutil.Process(job.pid).children()
    driver.send_signal(signal.SIGTERM)
    assert "its ranks make no progress" in output_of(job, 1)
    assert steps_of(tmp_path / "run") == [kept_in(tmp_path)]


def test_the_local_head_leaves_no_address_behind(add_host, tmp_path):
    host, noted = add_host(), ("test", "-e", "/tmp/ray/ray_current_cluster")
    script = ROOT / "clusters/local-head.sh", "--include-dashboard=false"
    head = start(host, "env", f"RAY_AUTH_TOKEN_PATH={tmp_path}/token", *script)
    eventually(lambda: subprocess.call(host.command(*noted)) == 0)
    time.sleep(2)  # it is about to block
    psutil.Process(head.pid).children()[0].terminate()
    head.communicate(timeout=90)
    assert subprocess.call(host.command(*noted)) == 1
    assert "raylet" not in [process.name() for process in host.processes()]


def test_torchrun_resumes_from_the_disks_that_are_left_after_a_power_cut(add_host, tmp_path):
    def torchrun(hosts):
        where = "--nnodes=2", f"--master-addr={hosts[0].address}"
        arguments = JOB, tmp_path, "snapshot", tmp_path / "local"
        return [
            start(host, "torchrun", *where, f"--node-rank={rank}", *arguments)
            for rank, host in enumerate(hosts)
        ]

    lost, left, new = add_host(), add_host(), add_host()
    jobs = torchrun([lost, left])
    wait_for_steps(tmp_path, *jobs)
    lost.power_off()
    kept, _ = kept_in(tmp_path), output_of(jobs[1], 1)
    step = steps_of(left.disk)[-1]
    assert step >= kept

    jobs = torchrun([new, left])
    wait_for_steps(tmp_path, *jobs)
    new.power_off()
    assert f"resumed at {step} from local: {step}.0" in jobs[0].communicate()[0]
    assert not list(tmp_path.glob("run/step-*"))
