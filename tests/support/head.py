"""Fixtures for tests that submit jobs as users do."""

import os
import socket
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from helpers import ROOT, free_port


@pytest.fixture(scope="session")
def distilgpt2():
    from huggingface_hub import snapshot_download

    return snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )


class Head(SimpleNamespace):
    def call(self, *command, **variables):
        return subprocess.run(
            list(map(str, command)),
            env=self.environment | variables,
            cwd=ROOT,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def submit(self, *command, options=("--working-dir", "examples")):
        return self.call("ray", "job", "submit", "--address", self.url, *options, "--", *command)


@pytest.fixture(scope="module")  # even an idle head takes a good share of a core
def head(tmp_path_factory):
    """A head with token authentication, started as the manual says."""
    token = tmp_path_factory.mktemp("head") / "token"
    port, dashboard, agent, metrics = (free_port() for _ in range(4))
    environment = os.environ | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "RAY_metrics_report_interval_ms": "1000",
    }
    environment.pop("RAY_AUTH_TOKEN", None)
    del environment["RAY_ADDRESS"]
    process = subprocess.Popen(
        [
            *(ROOT / "clusters/local-head.sh", "--num-cpus=2", f"--port={port}"),
            *(f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"),
            f"--metrics-export-port={metrics}",
        ],
        env=environment,
        stdout=subprocess.DEVNULL,
    )
    try:
        deadline = time.monotonic() + 90
        for listening in (dashboard, agent):
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", listening)) == 0:
                        break
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.5)
        yield Head(
            url=f"http://127.0.0.1:{dashboard}",
            address=f"127.0.0.1:{port}",
            pid=process.pid,
            metrics_port=metrics,
            token=token.read_text(),
            environment=environment,
        )
    finally:
        for part in (*psutil.Process(process.pid).children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                part.kill()  # a gentle end takes half a minute
        process.wait()
