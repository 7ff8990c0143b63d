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


def load(name):
    return yaml.safe_load((ROOT / "clusters" / name).read_text())


CLUSTER, JOB = load("kuberay/ray-cluster.yaml"), load("kuberay/ray-job.yaml")


def test_the_job_brings_the_same_cluster_and_a_command_that_parses(monkeypatch):
    assert JOB["spec"]["rayClusterSpec"] == CLUSTER["spec"]
    monkeypatch.chdir(ROOT)
    _, _, *arguments = shlex.split(JOB["spec"]["entrypoint"].replace("/opt/orchestrator/", ""))
    assert run_command.make_context("run", arguments).params["ranks"] == (8, 8)


def test_rays_autoscaler_understands_both_pools():
    pools = _derive_autoscaling_config_from_ray_cr(CLUSTER)["available_node_types"]
    assert pools["gpu"]["resources"]["GPU"] == 4 and pools["headgroup"]["resources"]["CPU"] == 0
    assert pools["tpu"]["resources"].items() >= {"TPU": 4, "TPU-v6e-16-head": 1}.items()
    tpu = CLUSTER["spec"]["workerGroupSpecs"][1]
    topology = tpu["template"]["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"]
    assert get_tpu_worker_resources(topology, "v6e") == (tpu["numOfHosts"], {"CPU": 1, "TPU": 4})
    assert math.prod(map(int, topology.split("x"))) == 4 * tpu["numOfHosts"]


def test_every_pod_has_the_volume_the_metrics_port_and_time_for_a_last_save():
    spec, claim = CLUSTER["spec"], load("kuberay/storage.yaml")["metadata"]["name"]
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
@pytest.mark.parametrize("resource", [CLUSTER, JOB], ids=lambda resource: resource["kind"])
def test_kuberays_schemas_accept_the_files(resource):
    (file,) = Path(os.environ["KUBERAY_CRDS"]).glob(f"*{resource['kind'].lower()}s.yaml")
    versions = yaml.load(file.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    schema = next(v["schema"]["openAPIV3Schema"] for v in versions if v["name"] == "v1")
    validator = jsonschema.Draft7Validator(closed(schema))
    validator.validate(resource)
    assert not validator.is_valid(resource | {"spec": resource["spec"] | {"tpyo": 1}})
