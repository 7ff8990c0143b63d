"""A local stand-in for the Hugging Face Hub, which keeps one repository in a folder."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PUSHING = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": "none"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = (each for each in self.server.folder.rglob("*") if each.is_file())
        paths = (str(file.relative_to(self.server.folder)) for file in files)
        tree = [{"type": "file", "path": path, "size": 0, "oid": "0"} for path in paths]
        self._reply(tree if "/tree/" in self.path else {"id": "me/model", "sha": "0" * 40})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        repo = f"{self.server.url}/me/model"
        if "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self._reply({"files": [file | mode for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            self.server.messages.append(json.loads(body.splitlines()[0])["value"]["summary"])
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    file = self.server.folder / line["value"]["path"]
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(base64.b64decode(line["value"]["content"]))
                elif line["key"] == "deletedFile":
                    (self.server.folder / line["value"]["path"]).unlink()
            self._reply({"commitUrl": f"{repo}/commit/{'1' * 40}", "commitOid": "1" * 40})
        else:
            self._reply({"url": repo})

    def _reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving_hub(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.folder = f"http://127.0.0.1:{server.server_port}", folder
        server.messages = []  # of its commits
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
