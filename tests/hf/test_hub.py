"""`hub_strategy`, with the real client and a local stand-in for the Hub."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import transformers
from helpers import assert_same, exported
from mounts import mounted
from trainers import LONE, Managed, train

from orchestrator import list_checkpoints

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


@pytest.fixture
def hub(tmp_path, monkeypatch):
    real = huggingface_hub.constants.ENDPOINT
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.folder = f"http://127.0.0.1:{server.server_port}", tmp_path / "hub"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        # On the class, since clients that were made earlier have an endpoint of their own.
        endpoint = property(lambda api: server.url, lambda api, _: vars(api).update(endpoint=real))
        monkeypatch.setattr(huggingface_hub.HfApi, "endpoint", endpoint, raising=False)
        yield server.folder
        server.shutdown()


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [
        ("every_save", set()),
        ("checkpoint", {"last-checkpoint"}),
        ("all_checkpoints", {"checkpoint-4", "checkpoint-8"}),
    ],
)
def test_the_hub_gets_the_model_and_checkpoints_that_resume(hub, run, tmp_path, strategy, folders):
    options = PUSHING | {"hub_strategy": strategy, "hub_always_push": True}
    losses = train(Managed, LONE, run, save_steps=4, **options)
    assert {path.name for path in hub.iterdir() if path.is_dir()} == folders
    assert_same(exported(hub), exported(run / "checkpoint-8"))
    transformers.AutoModelForCausalLM.from_pretrained(hub)
    for folder in folders:
        assert len(list((hub / folder).glob("*/manifest.json"))) == 1
        assert train(Managed, LONE, tmp_path / folder, seed=2, resume=str(hub / folder)) == losses


@pytest.mark.slow
def test_pushes_from_a_mount_that_cannot_overwrite(hub, tmp_path):
    with mounted("Mountpoint", tmp_path) as (host, *_):
        train(Managed, LONE, host / "run", max_steps=4, hub_always_push=True, **PUSHING)
        assert_same(exported(hub), exported(host / "run/checkpoint-4"))


def test_only_the_first_rank_pushes(hub, run):
    class OnAnotherRank(Managed):
        def is_world_process_zero(self):
            return False

    train(OnAnotherRank, LONE, run, max_steps=2, **PUSHING)
    assert not hub.exists()


def test_a_push_does_not_fail_a_run_in_an_object_store(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the Trainer takes the URL for a relative path, and makes that
    run = f"memory://{tmp_path.name}/run"
    train(Managed, LONE, run, max_steps=4, **PUSHING)
    assert [commit.step for commit in list_checkpoints(run)] == [2, 4]
