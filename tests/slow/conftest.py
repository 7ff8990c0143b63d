import os
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import free_port

BIN = Path(sys.executable).parent


@pytest.fixture(scope="session")
def distilgpt2():
    from huggingface_hub import snapshot_download

    return snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    """A head with token authentication, started as the README says."""
    token = tmp_path_factory.mktemp("head") / "token"
    token.write_text(secrets.token_hex(32))
    port, dashboard, agent, metrics = (free_port() for _ in range(4))
    environment = os.environ | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token),
        "RAY_JOB_STOP_WAIT_TIME_S": "60",
    }
    environment.pop("RAY_AUTH_TOKEN", None)
    process = subprocess.Popen(
        [
            *(BIN / "ray", "start", "--head", "--block", "--num-cpus=2", f"--port={port}"),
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
        yield SimpleNamespace(
            url=f"http://127.0.0.1:{dashboard}",
            address=f"127.0.0.1:{port}",
            metrics_port=metrics,
            token=token.read_text(),
            environment=environment,
        )
    finally:
        process.terminate()
        process.wait(60)
