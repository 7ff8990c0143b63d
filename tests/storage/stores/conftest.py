"""A real S3 server (SeaweedFS), a GCS emulator and Azurite, each behind a faulty proxy."""

import http.client
import json
import os
import secrets
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

import azurite
import fsspec
import pytest
import seaweedfs
from gcp_storage_emulator.server import create_server


class Proxy(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, len(self.body)))
        status, headers, reply = self.server.fail(self), [], b""
        if status == "reset":
            self.close_connection = True
            return
        if isinstance(status, tuple):
            status, headers, reply = self.refusal(*status)
        elif not status:
            status, headers, reply = self.answer()
            if self.server.lose_answer(self):
                status, headers, reply = 503, [], b""
        self.send_response_only(status)
        headers = [(name.title() if name[:2] != "x-" else name, text) for name, text in headers]
        lengths = [("Content-Length", dict(headers).get("Content-Length", 0))]
        if self.command != "HEAD":
            lengths = [("Content-Length", len(reply))]
        skipped = ("Transfer-Encoding", "Content-Length", "Connection")
        for header in [pair for pair in headers if pair[0] not in skipped] + lengths:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def refusal(self, status, code, message):
        """An error as S3 and Azure word it."""
        text = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        headers = [("Content-Type", "application/xml"), ("x-ms-error-code", code)]
        return status, headers, text.encode()

    def answer(self):
        sent = {name: value for name, value in self.headers.items() if name != "Expect"}
        return self.ask(self.command, self.path, self.body, sent)

    def ask(self, *request):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(*request)
        response = upstream.getresponse()
        answer = response.status, response.getheaders(), response.read()
        upstream.close()
        return answer


class GcsProxy(Proxy):
    """Adds the two things that the emulator lacks: conditional writes, and pages."""

    one_at_a_time = threading.Lock()

    def refusal(self, status, code, message):
        error = {"code": status, "message": message, "errors": [{"reason": code}]}
        return status, [], json.dumps({"error": error}).encode()

    def answer(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if query.get("uploadType") == "multipart":
            # gcsfs ends the data with a bare LF, so the emulator's parser would eat a last CR.
            self.body = b"\r\n--".join(self.body.rsplit(b"\n--", 1))
            self.headers.replace_header("Content-Length", str(len(self.body)))
        with self.one_at_a_time:
            if query.get("ifGenerationMatch") == "0":
                name = json.loads(self.body[self.body.index(b"{") :].partition(b"\n--")[0])["name"]
                if self.ask("GET", f"/storage/v1/b/bucket/o/{quote(name, safe='')}")[0] == 200:
                    return 412, [], b'{"error": {"code": 412, "message": "Precondition Failed"}}'
            status, headers, reply = super().answer()
        if self.command == "GET" and url.path.endswith("/o") and status == 200:
            listing, start = json.loads(reply), int(query.get("pageToken", 0))
            items, prefixes = listing.get("items", []), listing.get("prefixes", [])
            is_last = start + 1000 >= len(items)
            listing = {"kind": listing["kind"], "items": items[start : start + 1000]}
            listing |= {"prefixes": prefixes} if is_last else {"nextPageToken": str(start + 1000)}
            reply = json.dumps(listing).encode()
        return status, headers, reply


@contextmanager
def proxy_for(port, handler):
    proxy = ThreadingHTTPServer(("127.0.0.1", 0), handler, bind_and_activate=False)
    proxy.request_queue_size, proxy.upstream = 128, port
    proxy.handle_error = lambda *_: None  # gcsfs asks two things at once, and hangs up on one
    proxy.server_bind(), proxy.server_activate()
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    yield mended(proxy)
    proxy.shutdown()


def mended(proxy):
    proxy.seen, proxy.fail, proxy.lose_answer = [], lambda request: None, lambda request: False
    return proxy


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    (gcs_port,) = seaweedfs.free_ports(1)
    emulator = create_server("127.0.0.1", gcs_port, in_memory=True, default_bucket="bucket")
    emulator.start()
    with (
        seaweedfs.serving(tmp_path_factory.mktemp("seaweedfs")) as s3_port,
        azurite.serving(tmp_path_factory.mktemp("azurite")) as azure_port,
        proxy_for(azure_port, Proxy) as az,
        proxy_for(s3_port, Proxy) as s3,
        proxy_for(gcs_port, GcsProxy) as gs,
    ):
        seaweedfs.point_clients_at(s3.server_port)
        azurite.point_clients_at(az.server_port)
        os.environ["STORAGE_EMULATOR_HOST"] = f"http://127.0.0.1:{gs.server_port}"
        os.environ["FSSPEC_GS_TOKEN"] = "anon"  # or gcsfs would look for a metadata server
        fsspec.config.set_conf_env(fsspec.config.conf)
        for protocol, proxy in (proxies := {"s3": s3, "gs": gs, "az": az}).items():
            proxy.protocol = protocol
            proxy.client = fsspec.filesystem(protocol, use_listings_cache=False)
        s3.client.mkdir("bucket")
        az.client.mkdir("bucket")
        yield proxies
    emulator.stop()


@pytest.fixture(params=["s3", "gs", "az"])
def store(servers, request):
    """`.client` is fsspec's, and `.seen` lists the requests.

    `.fail` may refuse one with a status, with a status, a code and a message, or with "reset".
    `.lose_answer` may have it fail after it has taken effect.
    """
    yield mended(servers[request.param])
    mended(servers[request.param])


@pytest.fixture
def run(store):
    return f"{store.protocol}://bucket/{secrets.token_hex(4)}/mon run [é]"
