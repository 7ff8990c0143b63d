"""Several nodes: placement on declared GPUs and TPUs, node-local disks, and draining."""

import os
import time
import warnings
from pathlib import Path

import pytest
import ray
import torch.distributed as dist
import yaml
from helpers import ROOT, assert_same, eventually, exported, filled, steps_of
from nodes import drain
from ray._private.accelerators import tpu as ray_tpu
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from training import Setup, Training

from orchestrator import Checkpointer, CheckpointError, launch
from orchestrator.util.threads import spawn


def surroundings(*names):
    (name,) = (name for name in ray.util.list_named_actors() if name.endswith("/coordinator"))
    ask = ray.get_actor(name).__ray_call__.remote
    coordinators = ray.get(ask(lambda _: ray.get_runtime_context().get_accelerator_ids()))
    assert not any(coordinators.values()), "the coordinator should take no accelerator"
    (head,) = (n["NodeID"] for n in ray.nodes() if "node:__internal_head__" in n["Resources"])
    assert ray.get(ask(lambda _: ray.get_runtime_context().get_node_id())) == head
    return ray.get_runtime_context().get_node_id(), *(os.environ.get(name) for name in names)


def test_a_cluster_that_lacks_a_slice_says_so(nodes):
    with pytest.raises(CheckpointError, match="2 ranks need 8 TPU, but the cluster has 0"):
        launch(print, topology="v4:2x2x2", placement_timeout=1)
    with pytest.raises(CheckpointError, match="write it like"):
        launch(print, topology="big")


def replicas_for_what_is_pending():
    """By Ray's own scheduler, for the cluster that we ship. KubeRay counts whole replicas."""
    resource = yaml.safe_load((ROOT / "clusters/kuberay/ray-cluster.yaml").read_text())
    state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
    types = AutoscalingConfig(_derive_autoscaling_config_from_ray_cr(resource), True)
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=types.get_node_type_configs(),
        resource_requests=list(state.pending_resource_requests),
        gang_resource_requests=list(state.pending_gang_resource_requests),
    )
    launches = ResourceDemandScheduler().schedule(request).to_launch
    hosts = {g["groupName"]: g.get("numOfHosts", 1) for g in resource["spec"]["workerGroupSpecs"]}
    return {each.instance_type: each.count // hosts[each.instance_type] for each in launches}


@pytest.mark.parametrize(
    ("options", "replicas"),
    [
        ({"topology": "v6e:4x4"}, {"tpu": 1}),
        ({"accelerator": "gpu", "ranks": 8}, {"gpu": 2}),
        ({"accelerator": "gpu", "ranks": (8, 16), "max_restarts": 1}, {"gpu": 2}),
    ],
    ids=str,
)
def test_the_shipped_pools_scale_from_zero_for_our_requests(nodes, options, replicas):
    waiting = spawn(lambda: launch(print, placement_timeout=8, **options))
    eventually(lambda: replicas_for_what_is_pending() == replicas, seconds=20)
    assert "no capacity" in str(waiting.exception())
    eventually(lambda: not replicas_for_what_is_pending(), seconds=20)


def test_a_job_asks_for_a_slice_once_another_has_taken_the_free_one(nodes, monkeypatch):
    looks = iter([{"TPU-v6e-16-head": 1}])
    monkeypatch.setattr(ray, "available_resources", lambda: next(looks, {}))
    waiting = spawn(lambda: launch(print, topology="v6e:4x4", placement_timeout=9))
    eventually(lambda: replicas_for_what_is_pending() == {"tpu": 1}, seconds=20)
    assert "no capacity" in str(waiting.exception())


def test_a_job_that_has_taken_the_free_slice_asks_for_no_other(nodes, monkeypatch):
    for worker in (1, 0):
        nodes.add_tpu_host("free", worker)
    fetch, earlier = ray_tpu.fetch_tpu_slice_name_from_pg, ray.util.placement_group_table()

    def fetch_by_a_cold_worker(group):
        time.sleep(3)
        return fetch(group)

    monkeypatch.setattr(ray_tpu, "fetch_tpu_slice_name_from_pg", fetch_by_a_cold_worker)
    assert launch(dist.get_rank, topology="v4:2x2x2") == [0, 1]
    asked = [g["bundles"] for k, g in ray.util.placement_group_table().items() if k not in earlier]
    assert sum("TPU-v4-16-head" in bundles[0] for bundles in asked) == 1


def wait_for(file):
    eventually(file.exists, seconds=60)


def test_a_job_that_could_grow_scales_the_pool(nodes, tmp_path):
    nodes.add(num_gpus=1)
    options = {"accelerator": "gpu", "ranks": (1, 9), "max_restarts": 1}
    job = spawn(lambda: launch(wait_for, tmp_path / "end", **options))
    eventually(lambda: replicas_for_what_is_pending() == {"gpu": 2}, seconds=40)
    (tmp_path / "end").touch()
    assert job.result(60) == [None]
    eventually(lambda: not replicas_for_what_is_pending(), seconds=20)


def test_gpu_ranks_are_packed_by_node_and_wait_for_a_pool_that_grows(nodes, capfd):
    first = nodes.add({"CUDA_VISIBLE_DEVICES": "4,6"}, num_cpus=2, num_gpus=2)
    with pytest.raises(CheckpointError, match="no capacity after 1 s: .*3 ranks need 3 GPU"):
        launch(print, ranks=3, placement_timeout=1)
    names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
    capfd.readouterr()
    waiting = spawn(lambda: launch(surroundings, *names, ranks=3))
    eventually(lambda: "waiting for capacity: 3 ranks need 3 CPU" in capfd.readouterr().err)
    nodes.add(num_gpus=1)
    ranks = waiting.result()
    on_first = [rank[1:] for rank in ranks if rank[0] == first.node_id]
    assert [(local, size, sorted(gpus.split(","))) for local, size, gpus in on_first] == [
        (local, "2", ["4", "6"]) for local in "01"
    ]
    assert on_first[0][2] == on_first[1][2] and ranks[1][0] == first.node_id
    assert [rank[1:] for rank in ranks if rank[0] != first.node_id] == [("0", "1", "0")]


def test_a_job_that_cannot_use_its_gpus_fails_without_a_restart(nodes, capfd):
    nodes.add({"SIMULATE_GPUS_IN_RANKS": ""}, num_gpus=1)
    with pytest.raises(CheckpointError, match="given a GPU that torch .* cannot use.*'cpu'"):
        launch(print, max_restarts=3)
    assert "restart 1 of 3" not in capfd.readouterr().err


def test_a_whole_tpu_slice_is_reserved_and_ranked_by_worker_id(nodes, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as in a submitted job
    hosts = {}
    for name, worker in (("b", 1), ("a", 1), ("a", 0)):  # slice b lacks its first host
        hosts[name, worker] = nodes.add_tpu_host(name, worker, num_cpus=3)
    names = ("RANK", "TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", "PJRT_DEVICE", "OMP_NUM_THREADS")
    assert launch(surroundings, *names, accelerator="tpu", topology="2x2x2") == [
        (
            hosts["a", rank].node_id,
            str(rank),
            str(rank),
            ",".join(hosts["a", worker].address for worker in (0, 1)),
            "TPU",
            "3",
        )
        for rank in (0, 1)
    ]
    with pytest.raises(CheckpointError, match="has 2 hosts and takes one rank on each"):
        launch(print, ranks=8, accelerator="tpu")
    deadline = time.monotonic() + 30
    while ray.available_resources().get("TPU-v4-16-head") != 1:
        assert time.monotonic() < deadline, "the slice should have been given back"
        time.sleep(0.2)


def test_a_job_takes_the_slice_that_comes_while_it_waits(nodes):
    waiting = spawn(lambda: launch(dist.get_rank, topology="v4:2x2x2", placement_timeout=90))
    eventually(
        lambda: any(g["state"] == "PENDING" for g in ray.util.placement_group_table().values())
    )
    for worker in (1, 0):
        nodes.add_tpu_host("new", worker)
    assert waiting.result() == [0, 1]


def train_on_local_disks(run, steps, exports=(), start=None):
    training = Training(Setup("fsdp2"), seed=steps)
    options = {"shared_storage": False, "keep_last": 1}
    with (
        warnings.catch_warnings(action="ignore"),
        training.checkpointer(run, **options) as checkpoints,
    ):
        done = checkpoints.restore(step=start)
        restored = training.full_state()
        for step in range(done + 1, steps + 1):
            training.step(step)
            checkpoints.save(step)
        for destination in exports:
            checkpoints.export(destination, max_shard_size="2KB")
    return done, restored, training.full_state(), sorted(p.name for p in run.glob("step-*/rank-*"))


def open_as_shared(run):
    dist.barrier()
    Checkpointer(run, filled(0), timeout=4)


def test_node_local_disks(nodes, tmp_path):
    run, old = nodes.local / "run", nodes.add_several(2)
    with pytest.raises(CheckpointError, match="rank 1.*shared_storage=False"):
        launch(open_as_shared, run, ranks=2)

    exports = [nodes.local / "out", tmp_path / "out"]
    results = launch(train_on_local_disks, run, 2, exports, ranks=2)
    for rank, (*_, seen) in enumerate(results):
        assert {name[:10] for name in seen} == {f"rank-0000{rank}"}
    saved = results[0][2]
    for out in (tmp_path / "out", *(node.disk / "out" for node in old)):
        assert_same(exported(out), saved.weights)
        assert not list(out.parent.glob(".orchestrator-export*"))
    assert [steps_of(node.disk / "run") for node in old] == [[2], [2]]

    # The next attempt lands on a node that has none of the files.
    occupied = ray.util.placement_group([{"CPU": 1}] * 2)
    assert occupied.wait(30)
    new = nodes.add()
    ((done, restored, *_),) = launch(train_on_local_disks, run, 3, ranks=1)
    assert done == 2 and steps_of(new.disk / "run") == [3]
    assert_same(restored.weights | restored.optimizer, saved.weights | saved.optimizer)

    ray.util.remove_placement_group(occupied)
    nodes.shut_down(new, old[0])
    with pytest.raises(CheckpointError, match=f"on the disk of {new.address}.*step= one of 2"):
        launch(train_on_local_disks, run, 4, ranks=1)
    with pytest.raises(
        CheckpointError, match=f"is missing .rank . wrote it on .*{old[0].node_id[:8]}"
    ):
        launch(train_on_local_disks, run, 4, (), 2, ranks=1)


def train_until_told(run):
    with Checkpointer(run, filled(1)) as checkpoints:
        step = 0
        while not checkpoints.should_stop():
            step += 1
            if step == 5 and dist.get_rank() == 1:
                Path(run, "node").write_text(ray.get_runtime_context().get_node_id())
            time.sleep(0.05)
        checkpoints.save(step)
    return step


def test_a_draining_node_makes_the_job_save_and_end(nodes, run):
    nodes.add_several(2)
    job = spawn(lambda: launch(train_until_told, run, ranks=2))
    node = eventually(lambda: (run / "node").exists() and (run / "node").read_text())
    drain(nodes.with_id(node))
    (saved,) = steps_of(run)  # by the time that the hook lets the pod go
    assert job.result(60) == [saved, saved]
