"""A Ray cluster of several nodes on this machine. Each has a disk that the others cannot see."""

import os
import shlex
from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import ray
from helpers import ROOT
from ray._private import services
from ray.cluster_utils import Cluster

NOTICES_LOST_NODES_SOON = {
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 3000,
    "health_check_failure_threshold": 3,
}


class Nodes:
    def __init__(self, home):
        self.local = home / "local"  # on each node, its own disk is mounted here
        self.local.mkdir()
        self._home = home
        self._numbers = count()
        self.cluster = Cluster(initialize_head=False)

    def add(self, environment=(), **options):
        disk = self._home / f"disk-{next(self._numbers)}"
        disk.mkdir()
        raylet = disk.with_suffix(".sh")
        inside = shlex.join(["mount", "--bind", str(disk), str(self.local)]) + ' && exec "$@"'
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", inside, "-"]
        raylet.write_text(
            f'#!/bin/sh\nexec {shlex.join([*command, services.RAYLET_EXECUTABLE])} "$@"'
        )
        raylet.chmod(0o700)
        with (
            patch.object(services, "RAYLET_EXECUTABLE", str(raylet)),
            patch.dict(os.environ, environment),
        ):
            node = self.cluster.add_node(**{"num_cpus": 1, "num_gpus": 0} | options)
        node.disk = disk
        return node

    def add_tpu_host(self, name, worker, **options):
        """One of the two hosts of the v4:2x2x2 slice of that name."""
        described = {"TPU_ACCELERATOR_TYPE": "v4-16", "TPU_NAME": name, "TPU_TOPOLOGY": "2x2x2"}
        return self.add(described | {"TPU_WORKER_ID": str(worker)}, resources={"TPU": 4}, **options)

    def remove(self, *nodes):
        for node in nodes:
            self.cluster.remove_node(node, allow_graceful=False)


@contextmanager
def cluster_in(home):
    """Starts with a head that takes no ranks."""
    nodes = Nodes(home)
    paths = [
        str(ROOT / "tests/support"),
        str(ROOT / "tests/actors"),
        os.environ.get("PYTHONPATH", ""),
    ]
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        try:
            nodes.add(num_cpus=0, include_dashboard=False, _system_config=NOTICES_LOST_NODES_SOON)
            ray.init(nodes.cluster.address)
            yield nodes
        finally:
            ray.shutdown()
            nodes.cluster.shutdown()
