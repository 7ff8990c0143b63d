"""What is found out on opening: whether a store can fence, and what a URI means."""

import re
from unittest.mock import patch

import azurite
import pytest
from helpers import command, fill, filled, restored_value, steps_of, value_of
from stores import in_ci, only_az, only_s3, save

import orchestrator
from orchestrator import Checkpointer, CheckpointError

NO_FENCING = r"conditional writes \(If-None-Match\) do not work"


def is_conditional(request):
    return "If-None-Match" in request.headers or "ifGenerationMatch" in request.path


def refusing(request):
    return is_conditional(request) and (501, "NotImplemented", "We never built that")


def ignoring(store):
    """The header is signed, so the proxy cannot drop it. It reports the write as done instead."""
    answer = store.RequestHandlerClass.answer

    def accept(request):
        status, headers, reply = answer(request)
        if status in (409, 412):
            return (
                (201, [], b"")
                if store.protocol == "az"
                else (200, [], b"{}" * (store.protocol == "gs"))
            )
        return status, headers, reply

    return patch.object(store.RequestHandlerClass, "answer", accept)


def test_a_store_without_conditional_writes_is_refused_on_opening(store, run):
    with ignoring(store), pytest.raises(CheckpointError, match=f"{NO_FENCING}.*overwrote"):
        Checkpointer(run, filled(1))
    store.fail = refusing
    with pytest.raises(CheckpointError, match=f"{NO_FENCING}.*never built that"):
        Checkpointer(run, filled(1))
    assert not [path for path in store.client.find(run) if "probe" in path]


@only_s3
def test_a_botocore_that_drops_the_condition_is_refused_on_opening(store, run):
    """s3fs passes on only the arguments that the installed botocore knows."""
    known_keys = type(store.client._kwargs_helper)._get_valid_keys
    with patch.object(
        type(store.client._kwargs_helper),
        "_get_valid_keys",
        lambda *arguments: known_keys(*arguments) - {"IfNoneMatch"},
    ):
        with pytest.raises(CheckpointError, match=f"{NO_FENCING}.*botocore 1.35.20"):
            Checkpointer(run, filled(1))


@only_s3
def test_a_run_on_such_a_store_is_restored_but_takes_no_save(store, run, caplog):
    save(run, 1)
    with ignoring(store):
        with Checkpointer(run, filled(0)) as checkpoints:
            assert re.search(f"restored from, but not saved to .*{NO_FENCING}", caplog.text)
            assert checkpoints.restore() == 1
            with pytest.raises(CheckpointError, match=NO_FENCING):
                checkpoints.save(2).wait()
        assert command("consolidate", run, f"{run}/out").exit_code == 0  # an export needs no fence
    assert value_of(orchestrator.read(f"{run}/out").values()) == 1
    assert steps_of(run) == [1]


@in_ci("gs")
def test_a_run_that_can_only_be_read_is_restored(store, run, caplog):
    save(run, 1)
    denied = 403, "AccessDenied", "Read only"
    store.fail = lambda request: request.command not in ("GET", "HEAD") and denied
    assert restored_value(run) == (1, 1)
    assert re.search("can be restored from, but not saved to .*Read only", caplog.text)


@only_az
def test_each_spelling_of_an_azure_uri_is_the_same_run(store, run):
    host, folder = f"{azurite.ACCOUNT}.dfs.core.windows.net", run.removeprefix("az://bucket/")
    save(f"abfss://bucket@{host}/{folder}", 5)
    for root in ("az://bucket", "abfs://bucket", f"abfs://{host}/bucket", f"abfs:/bucket@{host}"):
        assert steps_of(f"{root}/{folder}") == [5]
    assert restored_value(f"abfs://bucket@{host}/{folder}") == (5, 5)
    with pytest.raises(CheckpointError, match="names the account 'other'.*are for 'tests'"):
        Checkpointer(f"abfs://bucket@other.dfs.core.windows.net/{folder}", filled(0))


def test_a_rollback_holds_however_the_checkpoint_is_spelt(store, run):
    other = {
        "s3": "s3a://bucket",
        "gs": "gcs://bucket",
        "az": f"abfs://bucket@{azurite.ACCOUNT}.dfs.core.windows.net",
    }
    with Checkpointer(run, model := filled(1)) as checkpoints:
        first = checkpoints.save(1).wait()
        fill(model, 2), checkpoints.save(2)
    source = first.replace(f"{store.protocol}://bucket", other[store.protocol])
    assert restored_value(run, source=source) == (1, 1)
