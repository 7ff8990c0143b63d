"""A real S3 server (SeaweedFS) on loopback, behind a proxy that can fail requests."""

import http.client
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs
import seaweedfs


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
    with seaweedfs.serving(tmp_path_factory.mktemp("seaweedfs")) as port:
        proxy = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
        proxy.upstream, proxy.seen, proxy.fail = port, [], lambda request: None
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        seaweedfs.point_clients_at(proxy.server_port)
        proxy.client = s3fs.S3FileSystem(use_listings_cache=False)
        proxy.client.mkdir("bucket")
        yield proxy
        proxy.shutdown()


@pytest.fixture
def s3(server):
    """`.client` is s3fs, `.seen` lists the requests, and `.fail` may give one a status."""
    server.seen.clear()
    yield server
    server.fail = lambda request: None


@pytest.fixture
def run(s3):
    return f"s3://bucket/{secrets.token_hex(4)}/mon run [é]"
