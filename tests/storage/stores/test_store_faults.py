"""Outages, refusals, credentials that change, and forks."""

import itertools
import os
import socket
import subprocess
import sys
import threading
from unittest.mock import patch

import azurite
import fsspec
import pytest
import seaweedfs
import torch
from agents import JobWithAgents
from google.oauth2.credentials import Credentials
from helpers import assert_refused, assert_same, command, filled, restored_value, steps_of, value_of
from stores import download, in_ci, only_az, only_gs, only_s3, save, writes

from orchestrator import Checkpointer, CheckpointError, read
from orchestrator.storage import clients, locate, retries
from orchestrator.storage.objects import PART_BYTES
from orchestrator.util import waiting

BUSY = 503, "ServerBusy", "Come back after lunch"
DENIED = 403, "AccessDenied", "The policy forbids this"
MANY = 30  # more tries than any client makes by itself


@pytest.fixture(autouse=True)
def short_pauses():
    with patch.object(retries, "_LONGEST_PAUSE", 0.005):
        yield


def at_first(count, fault, applies):
    """Fail the first requests of a kind. The list holds the faults yet to come."""
    left = [fault] * count
    return left, lambda request: applies(request) and left and left.pop()


def reads(request, name):
    is_data = request.server.protocol != "gs" or "alt=media" in request.path
    return request.command == "GET" and name in request.path and is_data


def copies(request):
    return "rewriteTo" in request.path or any("copy-source" in name for name in request.headers)


def partly_frozen():
    return torch.nn.Sequential(
        torch.nn.Linear(400, 400).requires_grad_(False), torch.nn.Linear(2, 2)
    )


def test_a_job_rides_out_errors_at_each_stage(store, run):
    saved, loaded = torch.nn.Linear(1500, 1500), torch.nn.Linear(1500, 1500)  # two parts
    outages = [
        at_first(MANY, "reset", lambda request: True),
        at_first(MANY, 429, lambda request: writes(request, b"epoch-")),
        at_first(MANY, 500, lambda request: writes(request, b"manifest.json")),
        at_first(3, 502, lambda request: len(request.body) > PART_BYTES // 2),
        at_first(MANY, BUSY, lambda request: reads(request, "model.safetensors")),
    ]
    store.fail = lambda request: next(filter(None, (fail(request) for _, fail in outages)), None)
    with Checkpointer(run, saved) as checkpoints:
        assert checkpoints.save(1).wait().endswith("step-00000001_e1_s1")
    with Checkpointer(run, loaded) as checkpoints:
        assert checkpoints.restore() == 1
    assert_same(loaded.state_dict(), saved.state_dict())
    assert not any(left for left, _ in outages)


@pytest.mark.release
def test_exports_and_pruning_ride_out_scattered_errors(store, run):
    faults = itertools.cycle([None] * 5 + [BUSY] + [None] * 7 + ["reset"] + [None] * 3 + [429])
    store.fail = lambda request: next(faults)
    save(run, 1, 2)
    assert command("consolidate", run, f"{run}/out").exit_code == 0
    assert command("prune", run, "--keep-last", 1).exit_code == 0
    store.fail = lambda request: None
    assert steps_of(run) == [2]
    assert value_of(download(store, f"{run}/out/model.safetensors").values()) == 2


@in_ci("s3")
def test_a_lasting_failure_ends_the_save_with_the_stores_words(store, run):
    save(run, 1)
    with Checkpointer(run, filled(2), keep_last=1, timeout=4) as checkpoints:
        checkpoints.restore(skip=["model", "rng"])
        store.fail = lambda request: writes(request, b"manifest.json") and BUSY
        with pytest.raises(CheckpointError, match="'commit'.*after lunch.*manifest.json"):
            checkpoints.save(2).wait()
        assert steps_of(run) == [1]
        store.fail = lambda request: None
        checkpoints.save(3).wait()
    assert restored_value(run) == (3, 2)


@only_s3
@pytest.mark.release
def test_a_restore_in_an_outage_fails_with_the_stores_words_and_takes_no_older_step(store, run):
    save(run, 1, 2)
    with Checkpointer(run, filled(0), timeout=4) as checkpoints:
        store.fail = lambda request: reads(request, "e2_s1/rank-") and BUSY
        with pytest.raises(CheckpointError, match="after lunch"):
            checkpoints.restore()


@only_s3
def test_the_emergency_save_retries_as_long_as_the_job_and_must_fence_too(store, run):
    def train(rank):
        with Checkpointer(run, filled(7)) as checkpoints:
            checkpoints.snapshot(7).wait()

    (job := JobWithAgents()).attempt("a", train)
    store.fail = lambda request: "If-None-Match" in request.headers and 501
    with pytest.raises(CheckpointError, match="conditional writes"):
        job.emergency_save()
    left, store.fail = at_first(MANY, BUSY, lambda request: writes(request, b".safetensors"))
    with patch.object(waiting._OUTSIDE_A_JOB, "seconds", 0):
        ((step, _),) = job.emergency_save()
    assert not left and (step, value_of(read(run).values())) == (7, 7)


def test_a_command_gives_up_with_the_stores_words(store, run):
    store.fail = lambda request: BUSY
    with patch.multiple(waiting._OUTSIDE_A_JOB, seconds=0.2, gave_up_at=-1e9):
        assert_refused(command("prune", run, "--keep-last", 1), "after lunch")


@only_s3
def test_a_request_without_an_answer_is_given_up(store, run):
    released = threading.Event()
    store.fail = lambda request: released.wait() and 503
    with waiting.retrying_for(1, limit=1), pytest.raises(OSError, match="no answer"):
        (locate(run) / "file").write([b"x"])
    released.set()


@only_s3
def test_a_server_that_is_down_is_waited_for(store, run, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(clients, "_clients", {})
        tries = []
        with waiting.reporting_progress(lambda: tries.append(1)), waiting.retrying_for(1):
            with pytest.raises(OSError, match="Could not connect"):
                locate(run).names()
    assert tries


def test_a_refusal_is_not_waited_out_and_says_what_the_store_said(store, run):
    with Checkpointer(run, filled(1)) as checkpoints:
        refused = []
        store.fail = lambda r: writes(r, b"manifest.json") and not refused.append(1) and DENIED
        with pytest.raises(CheckpointError, match="no access to .*manifest.json.*policy forbids"):
            checkpoints.save(1).wait()
    assert len(refused) == 2  # the second with credentials that were read anew


@pytest.mark.parametrize(
    ("applies", "fault"),
    [
        (lambda request: reads(request, "frozen"), DENIED),
        (copies, DENIED),
        pytest.param(copies, BUSY, marks=pytest.mark.release),
    ],
    ids=["read-denied", "copy-denied", "copy-fails"],
)
@in_ci("s3")
def test_a_refused_shortcut_falls_back_to_the_upload(store, run, applies, fault):
    model, refused = partly_frozen(), []
    with Checkpointer(run, model, keep_last=1) as checkpoints:
        checkpoints.save(1).wait()
        store.fail = lambda request: applies(request) and not refused.append(1) and fault
        folder = checkpoints.save(2).wait()
    store.fail = lambda request: None
    stored = download(store, f"{folder}/rank-00000-frozen.safetensors")
    assert refused and torch.equal(stored["model/0.weight"], model[0].weight)


@in_ci("az")
def test_an_export_is_published_where_copies_are_refused(store, run):
    store.fail = lambda request: copies(request) and (501, "NotImplemented", "No copies")
    with Checkpointer(run, filled(4)) as checkpoints:
        checkpoints.export(f"{run}/out")
    assert value_of(download(store, f"{run}/out/model.safetensors").values()) == 4
    assert len(store.client.find(f"{run}/out")) == 1


@only_az
@pytest.mark.parametrize("last", ["success", "failed"])
def test_a_pending_copy_is_waited_for(store, run, last):
    statuses, answer = ["pending", "pending", last], store.RequestHandlerClass.answer

    def pending(request):
        status, headers, reply = answer(request)
        if request.command == "HEAD" and request.path.endswith("/copy") and statuses:
            headers = (dict(headers) | {"x-ms-copy-status": statuses.pop(0)}).items()
        return status, headers, reply

    store.client.pipe_file(f"{run}/file", b"data")
    with patch.object(store.RequestHandlerClass, "answer", pending):
        (locate(run) / "file").move_to(locate(run) / "copy")
    uploads = [path for _, path, _, size in store.seen if size and path.endswith("/copy")]
    assert not statuses and len(uploads) == (last == "failed")
    assert store.client.cat_file(f"{run}/copy") == b"data"


@only_s3
@pytest.mark.parametrize("first", ["GET", "HEAD"])  # whose answer has no body to say why
def test_a_rewritten_credentials_file_is_read(store, run, first, tmp_path, monkeypatch):
    def issue(token):
        (tmp_path / "credentials").write_text(
            f"[default]\naws_access_key_id={token}\naws_secret_access_key={seaweedfs.SECRET}\n"
        )

    def expired(request):
        if f"Credential={seaweedfs.KEY}/" not in request.headers["Authorization"]:
            return None
        refused.append(request.command)
        if len(refused) == 3:  # the renewal comes late
            issue(seaweedfs.OTHER_KEY)
        return 400, "ExpiredToken", "The provided token has expired."

    refused = []
    issue(seaweedfs.KEY)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setattr(clients, "_clients", {})
    with Checkpointer(run, filled(1)) as checkpoints:
        folder = checkpoints.save(1).wait()
        store.fail = expired
        assert first == "GET" or (locate(folder) / "manifest.json").is_file()
        checkpoints.save(2).wait()
    assert refused[:3] == [first] * 3 and steps_of(run) == [1, 2]


@only_s3
def test_a_missing_token_file_does_not_pass_for_an_empty_run(store, run, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/tests")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setattr(clients, "_clients", {})
    monkeypatch.setattr(retries, "_have_answered", set())
    with pytest.raises(CheckpointError, match=f"no access.*{tmp_path}/token"):
        locate(run).names()


@only_gs
def test_a_renewed_token_is_read(store, run, monkeypatch):
    def expired(request):
        settings["token"] = Credentials("new")
        return request.headers["Authorization"] != "Bearer new" and (401, "authError", "Too old")

    monkeypatch.setitem(fsspec.config.conf, "gs", settings := {"token": Credentials("old")})
    monkeypatch.setattr(clients, "_clients", {})
    store.client.pipe_file(f"{run}/file", b"data")
    assert locate(run).names() == ["file"]
    store.fail = expired
    assert locate(run).names() == ["file"]


@only_az
def test_a_changed_connection_string_is_read(store, run, monkeypatch):
    monkeypatch.setattr(clients, "_clients", {})
    monkeypatch.setattr(retries, "_have_answered", set())
    with monkeypatch.context() as wrong:
        text = azurite.connection_string(store.server_port, key="d3Jvbmc=")
        wrong.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
        assert_refused(command("list", run), "no access")
        clients.client_for(run)
    save(run, 1)
    assert value_of(read(run).values()) == 1


FORKING = """
import os, signal, sys
from orchestrator.storage import locate

files = [locate(uri) for uri in sys.argv[1:]]
assert not any(file.is_file() for file in files)
if not os.fork():
    signal.alarm(120)
    for file in files:
        file.write([b"child"])
    sys.exit()  # with the clean-up that each client does at exit
assert os.wait()[1] == 0
assert [file.read() for file in files] == [b"child"] * 3
"""


def test_a_forked_child_and_its_parent_both_use_each_store(servers):
    uris = [f"{protocol}://bucket/{os.urandom(4).hex()}/file" for protocol in servers]
    subprocess.run([sys.executable, "-c", FORKING, *uris], check=True)
