"""A real S3 server (SeaweedFS) on loopback, behind a proxy that can fail requests."""

import http.client
import json
import os
import secrets
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs
from helpers import ROOT, free_port

KEY, SECRET = "tests", secrets.token_hex(16)


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, len(body)))
        status, headers, reply = self.server.fail(self), [("Content-Length", "0")], b""
        if not status:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            sent = {name: value for name, value in self.headers.items() if name != "Expect"}
            upstream.request(self.command, self.path, body, sent)
            response = upstream.getresponse()
            status, reply = response.status, response.read()
            headers = [pair for pair in response.getheaders() if pair[0] != "Transfer-Encoding"]
            headers += (
                [] if response.getheader("Content-Length") else [("Content-Length", len(reply))]
            )
            upstream.close()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("seaweedfs")
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    identity["actions"] = ["Admin", "Read", "Write", "List", "Tagging"]
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    process = subprocess.Popen(
        [
            *(
                ROOT / ".venv-s3/bin/weed",
                "server",
                "-s3",
                f"-dir={home}",
                f"-s3.config={home}/s3.json",
            ),
            *(
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-master.telemetry=false",
                "-s3.port.iceberg=0",
            ),
            *("-volume.max=200", "-master.volumeSizeLimitMB=256", "-volume.preStopSeconds=0"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ],
        cwd=home,
        stdout=subprocess.DEVNULL,
        stderr=(home / "log").open("w"),
    )
    proxy = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
    proxy.upstream, proxy.seen, proxy.fail = ports["s3.port"], [], lambda request: None
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_port}",
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    try:
        deadline = time.monotonic() + 90
        while socket.socket().connect_ex(("127.0.0.1", proxy.upstream)):
            assert process.poll() is None and time.monotonic() < deadline, (
                home / "log"
            ).read_text()
            time.sleep(0.2)
        proxy.client = s3fs.S3FileSystem(use_listings_cache=False)
        proxy.client.mkdir("bucket")
        yield proxy
    finally:
        proxy.shutdown()
        process.kill()
        process.wait()


@pytest.fixture
def s3(server):
    """`.client` is s3fs, `.seen` lists the requests, and `.fail` may give one a status."""
    server.seen.clear()
    yield server
    server.fail = lambda request: None


@pytest.fixture
def run(s3):
    return f"s3://bucket/{secrets.token_hex(4)}/mon run [é]"
