"""What failures cost a job on two hosts, on Ray and under torchrun.

Name parts to run only those: `python benchmarks/recovering.py restarts hangs on_ray`.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from itertools import count, pairwise

import several_hosts

if __name__ == "__main__":
    several_hosts.enter()

import boto3
import seaweedfs
import training_jobs as jobs
from hosts import Host
from measuring import Report, scratch, sized
from nodes import cluster_in

import orchestrator
from orchestrator.util.threads import spawn

KILLS = int(os.environ.get("KILLS", sized(3, 1)))
KILL_SECONDS = sized(60, 1)
BUCKET_SPEED = 100e6  # bytes a second, for the whole job

_ports = count(29500)


def on_ours(job, standby=True, **options):
    def start(folder):
        function = partial(job, **options)
        orchestrator.launch(function, folder, ranks=2, max_restarts=99, standby=standby)

    return start


def on_ray_train(folder):
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(
        lambda: jobs.with_dcp(folder),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(folder), failure_config=FailureConfig(2 * KILLS)),
    ).fit()


def on_torchrun(hosts, job):
    """A job that fails is started again at once, as by a scheduler with no queue.

    torchrun's own restart can hang on several nodes, in `init_process_group`.
    """

    def attempt(folder):
        where = "--nnodes=2", f"--master-addr={hosts[0].address}", f"--master-port={next(_ports)}"
        script = jobs.__file__, job.__name__, folder, f"s3://bucket/{job.__name__}"
        commands = [
            host.command("torchrun", *where, f"--node-rank={number}", *script)
            for number, host in enumerate(hosts)
        ]
        with (folder / "output").open("w") as log:
            launchers = [subprocess.Popen(each, stdout=log, stderr=log) for each in commands]
        return {each.wait() for each in launchers} == {0}

    def start(folder):
        assert any(attempt(folder) for _ in range(KILLS + 1)), (folder / "output").read_text()

    return start


class Running:
    def __init__(self, folder, start, hosts):
        folder.mkdir()
        self._folder, self._hosts, self._job = folder, hosts, spawn(lambda: start(folder))
        self.wait_for_a_step()

    def events(self, key, rank=1):
        log = self._folder / f"log-{rank}"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [event for event in map(json.loads, lines) if key in event]

    def wait_for_a_step(self, not_by=None):
        while not (steps := self.events("step")) or process_of(steps[-1]) == not_by:
            assert not self._job.done(), self._job.result()
            time.sleep(0.2)

    def strike(self, is_node=False):
        """Kill rank 1, or cut its node's power. Return the seconds, steps and bytes it cost."""
        victim = self.events("restored")[-1]
        (host,) = (host for host in self._hosts if host.name == victim["host"])
        end, struck_at = (
            host.power_off if is_node else host.process(victim["pid"]).kill,
            time.time(),
        )
        end()
        self.wait_for_a_step(not_by=process_of(victim))
        steps, restores = self.events("step"), [self.events("restored", r)[-1] for r in (0, 1)]
        pairs = reversed([*pairwise(steps)])
        before, after = next(p for p in pairs if process_of(p[0]) != process_of(p[1]))
        lost = before["step"] - restores[0]["restored"]
        return after["began"] - struck_at, lost, sum(restore["read"] for restore in restores)

    def hang(self):
        """Have rank 1 sleep in a step. Return the seconds from then to the next step."""
        victim = self.events("restored")[-1]
        (self._folder / "hang-{host}-{pid}".format(**victim)).touch()
        self.wait_for_a_step(not_by=process_of(victim))
        hung_at = self.events("hangs")[-1]["at"]
        return next(s["began"] for s in self.events("step") if s["began"] > hung_at) - hung_at

    def end(self):
        (self._folder / "next").write_text(str(self.events("step")[-1]["step"] + 3))
        (self._folder / "next").replace(self._folder / "last")
        self._job.result()


def process_of(event):
    return event["host"], event["pid"]


def restarts(report, folder):
    costs = {}
    with cluster_in(folder) as nodes:
        nodes.add_several(2)
        for name, rest in (("cold", sized(3, 0)), ("standby", sized(30, 0))):
            start = on_ours(jobs.ours, standby=name == "standby", snapshot_every=1)
            job, costs[name] = Running(folder / name, start, nodes.workers), []
            for _ in range(KILLS):
                time.sleep(rest)
                costs[name].append(job.strike())
            if name == "standby":
                nodes.add()
                time.sleep(rest)
                costs["node"] = [job.strike(is_node=True)]
            job.end()
    took = {name: statistics.median(cost[0] for cost in own) for name, own in costs.items()}
    report.ratio("SIGKILL to the next step, standby", took["standby"], "cold", took["cold"], 0.25)
    report.ratio("A power cut to the next step", took["node"], "cold", took["cold"])
    every = [cost for own in costs.values() for cost in own]
    report.figure("Most steps lost", f"{max(cost[1] for cost in every):9}     target 1")
    report.figure("Tensor bytes read from storage", f"{sum(c[2] for c in every):9}     target 0")


def hangs(report, folder):
    with cluster_in(folder) as nodes:
        nodes.add_several(2)
        for name, rest in (("cold", sized(3, 0)), ("standby", sized(30, 0))):
            start = on_ours(jobs.ours, name == "standby", snapshot_every=1, step_timeout="5s")
            job, costs = Running(folder / name, start, nodes.workers), []
            for _ in range(KILLS):
                time.sleep(rest)
                costs.append(job.hang())
            job.end()
            what = f"A hang to the next step, {name}"
            report.ratio(what, statistics.median(costs), "step_timeout", 5, 3)


def compare(report, folder, hosts, undisturbed, contenders):
    """Count the steps that each has made, with a kill in the middle of each minute.

    The machine's speed drifts, so an undisturbed run comes before and after each.
    """

    def measure(name, start, kills):
        job, minutes = Running(folder / name, start, hosts), kills or 1
        time.sleep(sized(20 if kills else 3, 0))  # for the first standbys, which no kill has caused
        began, first, costs = time.time(), len(job.events("step")) - 1, []
        for kill in range(kills):
            time.sleep(max(began + (kill + 0.5) * KILL_SECONDS - time.time(), 0))
            costs.append(job.strike())
        time.sleep(max(began + minutes * KILL_SECONDS - time.time(), 0))
        job.end()
        steps = job.events("step")[first:]
        made = (steps[-1]["step"] - steps[0]["step"]) / (steps[-1]["at"] - steps[0]["at"])
        return made, costs, [step["at"] - step["began"] for step in steps]

    before, *_ = measure("undisturbed", undisturbed, 0)
    for number, (name, start) in enumerate(contenders.items()):
        made, costs, lengths = measure(f"struck-{number}", start, KILLS)
        after, *_ = measure(f"undisturbed-{number}", undisturbed, 0)
        share = f"{2 * made / (before + after):9.1%} of {before:.2f} and {after:.2f} a second"
        report.figure(f"Steps made, {name}", share)
        seconds, steps = (statistics.mean(cost[n] for cost in costs) for n in (0, 1))
        slowed = (sum(lengths) - len(lengths) * statistics.median(lengths)) / KILLS
        text = f"{seconds:9.1f} s to restart, {steps:.1f} steps lost, {slowed:.1f} s in slow steps"
        report.figure("  Each kill costs", text)
        before = after


def on_ray(report, folder):
    with cluster_in(folder) as nodes:
        contenders = {"ours": on_ours(jobs.ours), "Ray Train and DCP": on_ray_train}
        undisturbed = on_ours(jobs.undisturbed, standby=False)
        compare(report, folder, nodes.add_several(2), undisturbed, contenders)


def under_torchrun(report, folder):
    with ExitStack() as stack:
        bucket, *hosts = (Host(folder) for _ in range(3))
        for host in (bucket, *hosts):
            stack.callback(host.power_off)
        port = stack.enter_context(seaweedfs.serving(bucket.disk, bucket))
        seaweedfs.point_clients_at(port, bucket.address)
        boto3.client("s3").create_bucket(Bucket="bucket")
        bucket.throttle(BUCKET_SPEED)
        contenders = {
            "torchrun and snapshot_path": on_torchrun(hosts, jobs.ours_on_disks),
            "torchrun and DCP": on_torchrun(hosts, jobs.with_dcp),
        }
        compare(report, folder, hosts, on_torchrun(hosts, jobs.undisturbed), contenders)


if __name__ == "__main__":
    for part in (restarts, hangs, on_ray, under_torchrun):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with scratch() as home:
                part(Report(), home)
