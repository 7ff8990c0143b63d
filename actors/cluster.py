"""Joins or starts a Ray cluster, and says what the driver hands down to its actors."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.exceptions import AuthenticationError

from orchestrator.control.liveness import NODE_TIMEOUT, node_timeout
from orchestrator.control.rpc import PORTS, allowed_ports
from orchestrator.errors import CheckpointError

# Those of NVIDIA, AMD and Intel. On AMD, the second wins over the first, and Ray sets only that.
VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
# Ray's ids for GPUs hold only under the values that these had when it started.
_GPU_FILTERS = (*VISIBLE_GPUS, "ROCR_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR")


@dataclass(frozen=True)
class DriverContext:
    """What an actor takes over from the driver, as a child process would."""

    environment: dict[str, str]
    directory: str | None
    import_path: list[str]

    def apply(self) -> None:
        os.environ.update(self.environment)
        if self.directory:
            os.chdir(self.directory)
        sys.path[:0] = [entry for entry in self.import_path if entry not in sys.path]


def say(message: str) -> None:
    print(f"orchestrator: {message}", file=sys.stderr, flush=True)


@dataclass
class _Embedded:
    node: str | None = None


_embedded = _Embedded()


def connect(address: str | None = None, is_observer: bool = False) -> None:
    address = address or os.environ.get("RAY_ADDRESS")
    if ray.util.client.ray.is_connected() or (address or "").startswith("ray://"):
        raise CheckpointError(
            "Ray Client (ray://) is not supported, because the driver must run on a node of the "
            "cluster. Run this through `ray job submit`, or on a node with RAY_ADDRESS=HOST:6379."
        )
    if ray.is_initialized():
        return
    address = address or _cluster_of_this_node() or "local"
    if address.startswith(("http://", "https://")):
        raise CheckpointError(
            f"{address} is a dashboard's address. Give the cluster's own (HOST:6379), or run "
            "this command through `ray job submit`."
        )
    rays_log = logging.getLogger("ray")
    level = rays_log.level  # `init` sets it for good
    try:
        _check_listening(address)
        with _embedding() if address == "local" else nullcontext():
            ray.init(address, logging_level=logging.WARNING, log_to_driver=not is_observer)
    except (OSError, ValueError, AuthenticationError) as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(f"cannot join the Ray cluster at {address}: {reason}") from None
    finally:
        rays_log.setLevel(level)


def _cluster_of_this_node() -> str | None:
    """Return the address that `ray start` has noted, if that node still runs.

    Ray's own "auto" would also take another job's embedded Ray, which ends with that job.
    """
    noted = ray._private.utils.read_ray_address  # Ray has no public way to ask
    for raylet in (each for each in psutil.process_iter(["name"]) if each.info["name"] == "raylet"):
        with suppress(psutil.Error, OSError, KeyError):  # it has ended, or is not ours to join
            flags = dict(word.partition("=")[::2] for word in raylet.cmdline())
            if (address := flags["--gcs-address"]) in (noted(), noted(flags["--temp_dir"])):
                _check_listening(address)
                return str(address)
    return None


@contextmanager
def _embedding() -> Iterator[None]:
    """Start Ray on loopback alone. Its one switch for that is a variable, read on import."""
    os.environ.setdefault("RAY_worker_niceness", "0")  # or any busy process starves the ranks
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    constants: Any = ray._private.ray_constants
    switch, was_on = constants.ENABLE_RAY_CLUSTERS_ENV_VAR, constants.ENABLE_RAY_CLUSTER
    if is_ours := switch not in os.environ:
        os.environ[switch], constants.ENABLE_RAY_CLUSTER = "0", False
    try:
        yield
        _embedded.node = ray.get_runtime_context().get_node_id()
    finally:
        if is_ours:
            del os.environ[switch]
            constants.ENABLE_RAY_CLUSTER = was_on


def _check_listening(address: str) -> None:
    """Ray itself would try a mistyped address for many minutes."""
    if address == "auto":  # it may mean a cluster that has died; Ray has no public way to ask
        address = str(ray._private.services.get_ray_address_from_environment(address, None))
    host, _, port = address.rpartition(":")
    if port.isdecimal() and "://" not in host:
        socket.create_connection((host.strip("[]"), int(port) % 65536), timeout=10).close()


def is_embedded() -> bool:
    return _embedded.node == ray.get_runtime_context().get_node_id()


def driver_context() -> DriverContext:
    """On a cluster, the job's runtime environment decides.

    Embedded ranks act as child processes, and see what the driver has changed since Ray began.
    """
    allowed_ports(), node_timeout()  # to refuse mistyped ones before any actor starts
    if not is_embedded():
        ours = {name: os.environ[name] for name in (PORTS, NODE_TIMEOUT) if name in os.environ}
        return DriverContext(ours, None, [])
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("RAY_") and name not in _GPU_FILTERS
    }
    return DriverContext(environment, os.getcwd(), [os.path.abspath(entry) for entry in sys.path])
