"""What a failure costs, on Ray nodes of this machine: a small Llama under FSDP2 on two of them.

Name parts to run only those: `python benchmarks/recovering.py restarts goodput`.
"""

import json
import logging
import os
import signal
import statistics
import sys
import time
from contextlib import contextmanager
from itertools import count, pairwise
from pathlib import Path

import ray
import torch
import torch.distributed as dist
from measuring import Report, scratch, sharded, sized, train_step
from ray.cluster_utils import Cluster

import orchestrator
from orchestrator.storage.local import LocalPath
from orchestrator.util.threads import spawn

KILLS = int(os.environ.get("KILLS", sized(3, 1)))
KILL_SECONDS = sized(60, 1)
SAVE_STEPS = 10  # for DCP. Ours takes a snapshot at each step, and saves ten times as seldom.
TOKENS = sized(1024, 16)


def build():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = sharded(LlamaForCausalLM(LlamaConfig(vocab_size=5000, num_hidden_layers=4, **sizes)))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5)


def note(folder, **facts):
    with (folder / f"log-{dist.get_rank()}").open("a") as log:
        log.write(json.dumps({"at": time.time(), "pid": os.getpid(), **facts}) + "\n")


def loop(folder, model, optimizer, done, keep, read=0):
    """The same for both contenders. It ends at the step that the file `last` names."""
    note(folder, restored=done, read=read, node=ray.get_runtime_context().get_node_id())
    for step in count(done + 1):
        began = time.time()
        train_step(model, optimizer, TOKENS)
        note(folder, step=step, began=began)
        keep(step)
        if (folder / "last").exists() and step >= int((folder / "last").read_text()):
            return


def ours(folder, snapshots=True):
    model, optimizer = build()
    read, read_into = [], LocalPath.read_into

    def counting(file, offset, out):
        read.append(len(out) * file.name.endswith(".safetensors"))
        read_into(file, offset, out)

    def keep(step):
        if snapshots:
            (checkpoints.snapshot if step % (10 * SAVE_STEPS) else checkpoints.save)(step)

    LocalPath.read_into = counting
    with orchestrator.Checkpointer(folder / "run", model, optimizer, keep_last=1) as checkpoints:
        if not (done := checkpoints.restore()):
            checkpoints.save(0).wait()  # so that storage has something to be read
        loop(folder, model, optimizer, done, keep, sum(read))


def with_dcp(config):
    import torch.distributed.checkpoint as dcp
    from saving import async_savers, ready_for_dcp
    from torch.distributed.checkpoint.state_dict import set_state_dict

    folder, (model, optimizer) = config["folder"], build()
    state, writing = ready_for_dcp(model, optimizer), []
    done = max((int(file.parent.name) for file in folder.glob("dcp/*/.metadata")), default=0)
    if done:
        dcp.load(state, checkpoint_id=folder / f"dcp/{done}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
    save = async_savers(state)["dcp thread"]

    def keep(step):
        if step % SAVE_STEPS == 0:
            while writing:
                writing.pop().result()
            writing.append(save(folder / f"dcp/{step}"))

    loop(folder, model, optimizer, done, keep)
    for future in writing:
        future.result()


def on_ray_train(folder):
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(
        with_dcp,
        train_loop_config={"folder": folder},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(folder), failure_config=FailureConfig(2 * KILLS)),
    ).fit()


def on_ours(**options):
    return lambda folder: orchestrator.launch(ours, folder, ranks=2, max_restarts=99, **options)


class Running:
    def __init__(self, folder, start):
        folder.mkdir()
        self._folder, self._job = folder, spawn(lambda: start(folder))
        self.wait_for_a_step()

    def events(self, key, rank=1):
        log = self._folder / f"log-{rank}"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [event for event in map(json.loads, lines) if key in event]

    def wait_for_a_step(self, not_by=None):
        while not (steps := self.events("step")) or steps[-1]["pid"] == not_by:
            assert not self._job.done(), self._job.result()
            time.sleep(0.2)

    def strike(self, cluster=None):
        """Rank 1 or, given the cluster, its node. Returns the seconds, steps and bytes it cost."""
        victim, struck_at = self.events("restored")[-1], time.time()
        if cluster:
            (node,) = (node for node in cluster.worker_nodes if node.node_id == victim["node"])
            cluster.remove_node(node, allow_graceful=False)
        else:
            os.kill(victim["pid"], signal.SIGKILL)
        self.wait_for_a_step(not_by=victim["pid"])
        steps, restores = self.events("step"), [self.events("restored", r)[-1] for r in (0, 1)]
        before, after = next(p for p in reversed([*pairwise(steps)]) if p[0]["pid"] != p[1]["pid"])
        lost = before["step"] - restores[0]["restored"]
        return after["began"] - struck_at, lost, sum(restore["read"] for restore in restores)

    def end(self):
        (self._folder / "next").write_text(str(self.events("step")[-1]["step"] + 3))
        (self._folder / "next").replace(self._folder / "last")
        self._job.result()


def restarts(report, folder, cluster):
    costs = {}
    for name, rest in (("cold", sized(3, 0)), ("standby", sized(30, 0))):
        job, costs[name] = Running(folder / name, on_ours(standby=name == "standby")), []
        for _ in range(KILLS):
            time.sleep(rest)
            costs[name].append(job.strike())
        if name == "standby":
            cluster.add_node(num_cpus=1)
            time.sleep(rest)
            costs["node"] = [job.strike(cluster)]
        job.end()
    took = {name: statistics.median(cost[0] for cost in own) for name, own in costs.items()}
    report.ratio("SIGKILL to the next step, standby", took["standby"], "cold", took["cold"], 0.25)
    report.ratio("A lost node to the next step", took["node"], "cold", took["cold"])
    every = [cost for own in costs.values() for cost in own]
    report.figure("Most steps lost", f"{max(cost[1] for cost in every):9}     target 1")
    report.figure("Tensor bytes read from storage", f"{sum(c[2] for c in every):9}     target 0")


def goodput(report, folder, cluster):
    job = Running(folder / "unbroken", on_ours(snapshots=False))
    time.sleep(sized(30, 0))
    job.end()
    pace = statistics.median(b["at"] - a["at"] for a, b in pairwise(job.events("step")))
    report.figure("A step, with no saves and no failures", f"{pace:9.3f} s")
    for name, start in (("ours", on_ours(standby=True)), ("Ray Train and DCP", on_ray_train)):
        job, began = Running(folder / name, start), time.time()
        for kill in range(KILLS):
            time.sleep(max(began + (kill + 0.5) * KILL_SECONDS - time.time(), 0))
            job.strike()
        time.sleep(max(began + KILLS * KILL_SECONDS - time.time(), 0))
        steps = job.events("step")
        job.end()
        wall, kept = steps[-1]["at"] - steps[0]["began"], {s["step"]: s for s in steps}.values()
        share = sum(step["at"] - step["began"] for step in kept) / wall
        text = f"{share:9.1%} of wall time in kept steps, {len(kept) * pace / wall:.1%} of the pace"
        report.figure(f"Goodput, {name}", text)


@contextmanager
def two_nodes():
    """And a head that takes no ranks."""
    os.environ.update(PYTHONPATH=str(Path(__file__).parent), RAY_worker_niceness="0")
    cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1)
        ray.init(cluster.address, log_to_driver=False, logging_level=logging.ERROR)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    for part in (restarts, goodput):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with scratch() as home, two_nodes() as nodes:
                part(Report(f"recovering-{part.__name__}"), home, nodes)
