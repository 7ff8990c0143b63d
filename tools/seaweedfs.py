"""A real S3 server on loopback, for tests and benchmarks. `make .venv-s3/.ready` installs it."""

import json
import os
import secrets
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

WEED = Path(__file__).parent.parent / ".venv-s3/bin/weed"
KEY, OTHER_KEY, SECRET = "tests", "renewed", secrets.token_hex(16)


def free_ports(count):
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def serving(home, host=None):
    """Gives its port. `host` is one of tests/support/hosts.py, to run it there."""
    address = host.address if host else "127.0.0.1"
    keys = [{"accessKey": key, "secretKey": SECRET} for key in (KEY, OTHER_KEY)]
    identity = {"name": KEY, "credentials": keys}
    identity["actions"] = ["Admin", "Read", "Write", "List", "Tagging"]
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [WEED, "server", "-s3", f"-dir={home}", f"-s3.config={home}/s3.json"]
    command += [f"-ip={address}", f"-ip.bind={address}", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-volume.max=200", "-master.volumeSizeLimitMB=256"]
    command += ["-volume.preStopSeconds=0", *(f"-{name}={port}" for name, port in ports.items())]
    command = host.command(*command, cwd=home) if host else command
    with listening(command, ports["s3.port"], home, address=address):
        yield ports["s3.port"]


@contextmanager
def listening(command, port, home, environment=None, address="127.0.0.1"):
    """Runs a server for as long as the block, which begins once it accepts connections."""
    log = home / "log"
    process = subprocess.Popen(
        command, cwd=home, env=environment, stdout=subprocess.DEVNULL, stderr=log.open("w")
    )
    try:
        deadline = time.monotonic() + 90
        while socket.socket().connect_ex((address, port)):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield
    finally:
        process.kill()
        process.wait()


def point_clients_at(port, address="127.0.0.1"):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{address}:{port}",
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
