"""These tests run in a network of their own, so run them apart: `pytest tests/hosts`."""

import os
import secrets

import pytest
from helpers import ROOT, eventually
from hosts import Host, enter_own_network

os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))


def pytest_configure(config):
    config.pluginmanager.getplugin("capturemanager").suspend_global_capture(in_=True)
    enter_own_network()
    paths = [str(ROOT / "tests/support"), str(ROOT / "tests/hosts"), os.environ["PYTHONPATH"]]
    os.environ.update(PYTHONPATH=os.pathsep.join(paths), PYTHONUNBUFFERED="1")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    from nodes import cluster_in

    with cluster_in(tmp_path_factory.mktemp("nodes")) as nodes:
        yield nodes


@pytest.fixture
def nodes(cluster):
    from ray.experimental.internal_kv import _internal_kv_del
    from recovering import our_actors

    yield cluster
    try:
        eventually(lambda: not our_actors(), 30, "the end of all actors")
    finally:
        cluster.shut_down(*cluster.workers)
        # The next test uses the same folder on other nodes' disks, as a new run.
        _internal_kv_del("/", del_by_prefix=True, namespace="orchestrator-writers")


@pytest.fixture
def add_host(tmp_path):
    """For hosts without Ray."""
    hosts = []

    def add():
        hosts.append(Host(tmp_path))
        return hosts[-1]

    yield add
    for host in hosts:
        host.power_off()
