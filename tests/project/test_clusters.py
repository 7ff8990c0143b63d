"""The files in clusters/, through Ray's own validators and KubeRay's schemas."""

import math
import os
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml
from helpers import ROOT
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.util.tpu import get_tpu_worker_resources

from orchestrator.cli.run import run as run_command
from orchestrator.control.world import World
from orchestrator.save.planning import Capacity, _check_memory


def load(name):
    return yaml.safe_load((ROOT / "clusters" / name).read_text())


CLUSTER, JOB = load("kuberay/ray-cluster.yaml"), load("kuberay/ray-job.yaml")
SPOT = load("kuberay/ray-job-spot.yaml")
GIB = 1 << 30
# As PyPI's wheels are built. A new pin needs a new row, and then perhaps another base image.
CUDA_OF_TORCH = {"2.13.0": "13.0"}


def options_of(job):
    _, _, *arguments = shlex.split(
        job["spec"]["entrypoint"].replace("/opt/orchestrator", str(ROOT))
    )
    return run_command.make_context("run", arguments).params


def test_the_job_brings_the_same_cluster_and_a_command_that_parses():
    assert JOB["spec"]["rayClusterSpec"] == CLUSTER["spec"]
    assert options_of(JOB)["ranks"] == (8, 8)


def test_the_spot_job_can_grow_to_its_whole_pool():
    options, cluster = options_of(SPOT), CLUSTER | {"spec": SPOT["spec"]["rayClusterSpec"]}
    pool = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]["gpu"]
    assert options["ranks"] == (8, pool["max_workers"] * pool["resources"]["GPU"])
    assert options["standby"] and options["max_restarts"]


@pytest.mark.parametrize(("group", "ranks", "state"), [(0, 4, 32), (1, 1, 115)])
def test_pods_have_room_for_the_snapshots_that_the_manual_says(group, ranks, state):
    def free(spec, processes):
        limit = spec["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"]
        store = int(spec["rayStartParams"]["object-store-memory"])
        return int(0.95 * int(limit.removesuffix("Gi")) * GIB) - store - processes * 5 * GIB

    assert f" for {state} GiB" in (ROOT / "docs/clusters.md").read_text()
    further = state * GIB * (2 if group else 1)  # the borrowed share, and XLA's copy on the host
    room = Capacity(free(CLUSTER["spec"]["workerGroupSpecs"][group], ranks) - further, 0, None)
    _check_memory({0: room, 1: room}, [state * GIB] * 2, World(("one", "another")))
    assert group or free(CLUSTER["spec"]["headGroupSpec"], 1) >= state * GIB


def test_the_gpu_image_has_the_cuda_of_the_pinned_torch():
    pinned = re.search(r"^torch==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    base = f"-py311-cu{CUDA_OF_TORCH[pinned].replace('.', '')} AS gpu"
    assert base in (ROOT / "clusters/images/Dockerfile").read_text()


def test_rays_autoscaler_understands_both_pools():
    pools = _derive_autoscaling_config_from_ray_cr(CLUSTER)["available_node_types"]
    assert pools["gpu"]["resources"]["GPU"] == 4 and pools["headgroup"]["resources"]["CPU"] == 0
    assert pools["tpu"]["resources"].items() >= {"TPU": 4, "TPU-v6e-16-head": 1}.items()
    tpu = CLUSTER["spec"]["workerGroupSpecs"][1]
    topology = tpu["template"]["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"]
    assert get_tpu_worker_resources(topology, "v6e") == (tpu["numOfHosts"], {"CPU": 1, "TPU": 4})
    assert math.prod(map(int, topology.split("x"))) == 4 * tpu["numOfHosts"]


@pytest.mark.parametrize("spec", [CLUSTER["spec"], SPOT["spec"]["rayClusterSpec"]])
def test_every_pod_has_the_volume_the_metrics_port_and_time_for_a_last_save(spec):
    claim = load("kuberay/storage.yaml")["metadata"]["name"]
    (first,) = spec["headGroupSpec"]["template"]["spec"]["initContainers"]
    assert first["command"] == ["chown", "1000:100", first["volumeMounts"][0]["mountPath"]]
    (endpoint,) = load("kuberay/pod-monitor.yaml")["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"]["credentials"]["name"] == spec["authOptions"]["secretName"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == claim
        assert endpoint["port"] in [port["name"] for port in container["ports"]]
        if "lifecycle" in container:
            _, script, seconds = container["lifecycle"]["preStop"]["exec"]["command"]
            assert (ROOT / script.removeprefix("/opt/orchestrator/")).is_file()
        else:
            seconds = container["env"][0]["value"]
        assert int(seconds) < pod["terminationGracePeriodSeconds"]


@pytest.mark.parametrize("kind", ["gpu", "tpu"])
def test_rays_launcher_accepts_the_gcp_files(kind):
    config = prepare_config(load(f"gcp/{kind}.yaml"))
    validate_config(config)
    assert config["available_node_types"][kind]["resources"][kind.upper()] == 4
    assert f"AS {kind}" in (ROOT / "clusters/images/Dockerfile").read_text()


def test_all_files_name_the_ray_that_is_tested():
    pinned = re.search(r"^ray==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert CLUSTER["spec"]["rayVersion"] == pinned
    assert f"ARG RAY={pinned}" in (ROOT / "clusters/images/Dockerfile").read_text()


def closed(schema):
    """Kubernetes drops unknown fields, so its schemas let a typo pass."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    is_record = schema.get("type") == "object" and "properties" in schema
    inner = {name: closed(part) for name, part in schema.items()}
    return {"additionalProperties": False} | inner if is_record else inner


@pytest.mark.skipif("KUBERAY_CRDS" not in os.environ, reason="set KUBERAY_CRDS to KubeRay's CRDs")
@pytest.mark.parametrize("resource", [CLUSTER, JOB, SPOT], ids=lambda resource: resource["kind"])
def test_kuberays_schemas_accept_the_files(resource):
    (file,) = Path(os.environ["KUBERAY_CRDS"]).glob(f"*{resource['kind'].lower()}s.yaml")
    versions = yaml.load(file.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    schema = next(v["schema"]["openAPIV3Schema"] for v in versions if v["name"] == "v1")
    validator = jsonschema.Draft7Validator(closed(schema))
    validator.validate(resource)
    assert not validator.is_valid(resource | {"spec": resource["spec"] | {"tpyo": 1}})
