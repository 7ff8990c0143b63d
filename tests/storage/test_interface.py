"""What a back end must supply is enough for all that we do with storage."""

from pathlib import Path
from unittest.mock import patch

import fsspec
import pytest
import safetensors.torch
from dict_storage import DictPath, stored_in
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options
from helpers import assert_same, fill, filled, restored_value

from orchestrator import Checkpointer, CheckpointError
from orchestrator.storage import Location, locate

DISKS = {}  # by host and port
OVERWRITE = MemoryFileSystem.pipe_file


def test_six_methods_are_enough_to_save_prune_export_and_restore():
    assert {name for name in vars(DictPath) if name[0] != "_"} == Location.__abstractmethods__
    assert len(Location.__abstractmethods__) == 6
    root, model = DictPath("store"), filled(0)
    with stored_in(root):
        with Checkpointer("run", model, keep_last=1) as checkpoints:
            checkpoints.export("out", max_shard_size=300).wait()
            for step in (1, 2):
                fill(model, step)
                checkpoints.save(step, export="out").wait()
        assert restored_value("run") == (2, 2)
    assert (root / "run").names() == [".orchestrator", "step-00000002_e1_s2"]
    assert (root / "out").names() == ["model.safetensors"]
    weights = safetensors.torch.load((root / "out/model.safetensors").read())
    assert_same(weights, dict(model.state_dict()))


class WithHosts(MemoryFileSystem):
    """Like the client of HDFS, it takes a host and a port from the URI, and keeps the rest."""

    protocol = "hosts"

    def __init__(self, host="default", port=0, **options):
        super().__init__(**options)
        self.store, self.pseudo_dirs = DISKS.setdefault((host, port), ({}, [""]))

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(infer_storage_options(path)["path"])

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {n: v for n, v in infer_storage_options(path).items() if n in ("host", "port")}


@pytest.fixture
def hosts():
    fsspec.register_implementation("hosts", WithHosts, clobber=True)
    yield
    for files, _ in DISKS.values():
        files.clear()


def test_another_client_parses_its_own_uris(hosts):
    steps = {"hosts://one:8020/run": 1, "hosts://two:8020/run": 2, "hosts:///run": 3}
    for run, step in steps.items():
        with Checkpointer(run, filled(step)) as checkpoints:
            assert checkpoints.save(step).wait().startswith(f"{run}/step-")
    assert [restored_value(run) for run in steps] == [(1, 1), (2, 2), (3, 3)]
    assert WithHosts("two", 8020).exists("/run/step-00000002_e1_s1/manifest.json")
    assert WithHosts().exists("/run/step-00000003_e1_s1/manifest.json")


def test_a_uri_that_pathlib_has_shortened_is_no_local_folder():
    with pytest.raises(CheckpointError, match="a URI has two; write hdfs://"):
        locate(Path("hdfs://node:8020/run"))


@pytest.mark.parametrize(
    ("method", "faulty", "message"),
    [
        ("pipe_file", lambda self, path, data, **_: OVERWRITE(self, path, data), "conditional"),
        ("ls", lambda *_, **__: [], "is not listed"),
    ],
)
def test_another_client_that_cannot_fence_is_refused_on_opening(hosts, method, faulty, message):
    with patch.object(WithHosts, method, faulty), pytest.raises(CheckpointError, match=message):
        Checkpointer("hosts://one:8020/run", filled(1))


@pytest.mark.parametrize("uri", ["sftp://me:hunter2@127.0.0.1/run", "abfs://box/run?sig=hunter2"])
def test_a_secret_in_a_uri_is_refused_and_not_shown(uri):
    with pytest.raises(CheckpointError, match="has a password|SAS token") as refusal:
        locate(uri)
    assert "hunter2" not in str(refusal.value)
