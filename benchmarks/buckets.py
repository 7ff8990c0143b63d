"""`s3://bucket` on a local S3 server, behind a proxy that can slow it down."""

import math
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import boto3

sys.path.append(str(Path(__file__).parent.parent / "tools"))
import seaweedfs


class Proxy:
    def __init__(self, upstream):
        (self.port,), script = seaweedfs.free_ports(1), Path(__file__).with_name("delaying.py")
        command = [sys.executable, script, str(self.port), str(upstream)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, text=True, **pipes)  # it ends with its input
        self.delay, self.rate = 0, math.inf
        self.requests()

    def requests(self):
        """So far. It also passes `delay` and `rate` on."""
        print(self.delay, self.rate, file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())


@contextmanager
def bucket():
    """Give the proxy, and a boto3 client."""
    with tempfile.TemporaryDirectory() as home, seaweedfs.serving(Path(home)) as port:
        proxy = Proxy(port)
        seaweedfs.point_clients_at(proxy.port)
        (client := boto3.client("s3")).create_bucket(Bucket="bucket")
        yield proxy, client
