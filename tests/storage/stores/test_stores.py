"""Saves, restores, exports and every command, on SeaweedFS and on emulators of GCS and Azure."""

import gc
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import AsyncMock, patch
from urllib.parse import parse_qsl, urlsplit

import pytest
import torch
from helpers import (
    ROOT,
    assert_refused,
    assert_same,
    command,
    exported,
    filled,
    listed,
    on_threads,
    restored_value,
    steps_of,
    value_of,
)
from publishing import nudge, policy, redraw, weights_of
from stores import download, in_ci, only_gs, only_s3, save, writes
from training import Setup, restore_and_train, train_and_save

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning, annotate, follow, read
from orchestrator.formats.limits import read_small
from orchestrator.storage import locate
from orchestrator.storage.objects import PART_BYTES


@in_ci("s3", "gs")
def test_a_run_resumes_on_other_ranks_and_every_command_reads_it(store, on_ranks, run, tmp_path):
    (saved, losses), _ = on_ranks(2, train_and_save, Setup("fsdp2"), run)
    with pytest.warns(CheckpointWarning):
        restored, later = restore_and_train(Setup("plain", 1), run)
    assert_same(restored.weights | restored.optimizer, saved.weights | saved.optimizer)
    assert later == pytest.approx(losses, rel=1e-5)
    assert steps_of(f"{run}/") == [2]
    for arguments in (
        ("inspect", run),
        ("inspect", run, "--timeline"),
        ("verify", run),
        ("consolidate", run, f"{run}-model", "--max-shard-size", "2KB"),
        ("consolidate", f"{run}-model", tmp_path / "out"),
        ("diff", run, f"{run}-model"),
    ):
        assert (result := command(*arguments)).exit_code == 0, result.output
    assert_same(exported(tmp_path / "out"), saved.weights)


@in_ci("s3", "gs")
def test_another_tools_checkpoint_consolidates_from_the_store(store, run, tmp_path):
    local = ROOT / "tests/fixtures/foreign/zero3"
    for file in (path for path in local.rglob("*") if path.is_file()):
        store.client.pipe_file(f"{run}/{file.relative_to(local)}", file.read_bytes())
    assert command("consolidate", run, tmp_path / "out").exit_code == 0
    assert command("diff", local, tmp_path / "out").exit_code == 0


@in_ci("s3", "gs")
def test_scores_pins_and_rollbacks_reach_a_live_job(store, run):
    with Checkpointer(run, filled(1), keep_best="score:max") as checkpoints:
        paths = [checkpoints.save(step).wait() for step in (1, 2, 3)]
        for path, score in zip(paths, [1, 3, 2], strict=True):
            annotate(path, {"score": score}, pinned=score == 1)
        checkpoints.save(4).wait()
        assert steps_of(run) == [1, 2, 4]
        assert command("rollback", run, "--to", 2).exit_code == 0
        with pytest.raises(CheckpointError, match="rolled back to step 2"):
            checkpoints.save(5).wait()
    assert restored_value(run)[0] == 2 and read(run).metrics == {"score": 3}


@in_ci("s3", "gs")
def test_retention_prune_and_exports_delete_only_what_is_theirs(store, run):
    store.client.pipe_file(f"{run}/notes/mine.txt", b"mine")
    store.client.pipe_file(f"{run}/out/mine.txt", b"mine")
    save(run, 1, 2, 3, keep_last=2)
    assert steps_of(run) == [2, 3]
    assert command("prune", run, "--keep-last", 1).exit_code == 0
    for value, size in ((4, 300), (5, "1GB")):
        with Checkpointer(run, filled(value)) as checkpoints:
            checkpoints.export(f"{run}/out", max_shard_size=size)
    names = [Path(path).name for folder in ("", "/out") for path in store.client.ls(run + folder)]
    assert sorted(names) == [
        ".orchestrator",
        "mine.txt",
        "model.safetensors",
        "notes",
        "out",
        "step-00000003_e3_s1",
    ]
    assert value_of(download(store, f"{run}/out/model.safetensors").values()) == 5


def test_large_files_go_in_parts_are_read_in_ranges_and_copied_on_the_server(store, run):
    def build():
        return torch.nn.Linear(3200, 3200).requires_grad_(False)

    saved, loaded = build(), build()
    with Checkpointer(run, saved, keep_last=1) as checkpoints:
        checkpoints.save(1).wait()
        parts = [size for _, path, _, size in store.seen if size > 1 << 20]
        assert sorted(size >> 20 for size in parts)[1:] == [PART_BYTES >> 20] * 4 >= [5] * 4
        store.seen.clear()
        folder = checkpoints.save(2).wait()
        assert sum(size for *_, size in store.seen) < 100_000
    store.seen.clear()
    with Checkpointer(run, loaded) as checkpoints:
        checkpoints.restore()
    reads = [
        headers
        for method, path, headers, _ in store.seen
        if method == "GET" and "frozen" in path and (store.protocol != "gs" or "alt=media" in path)
    ]
    assert len(reads) > 10 and all(
        "Range" in headers or "x-ms-range" in headers for headers in reads
    )
    assert_same(loaded.state_dict(), saved.state_dict())
    assert_same(
        download(store, f"{folder}/rank-00000-frozen.safetensors")["model/weight"],
        saved.weight.data,
    )


@only_s3
def test_parts_go_side_by_side_and_are_put_together_in_order(store, run):
    data, together = os.urandom(5 * PART_BYTES + 7), threading.Barrier(3, timeout=60)

    def hold_parts(request):
        if "partNumber" in request.path:
            together.wait()

    store.fail = hold_parts
    (file := locate(run) / "file").write(
        data[at : at + 999_999] for at in range(0, len(data), 999_999)
    )
    with patch("orchestrator.storage.services._COPY_BYTES", PART_BYTES):
        file.link_to(locate(run) / "copy")
    assert store.client.cat_file(f"{run}/file") == data == store.client.cat_file(f"{run}/copy")


@only_s3
def test_requests_grow_neither_with_small_tensors_nor_with_the_files_to_prune(store, run):
    def requests(ranks, tensors):
        def train(rank):
            model = torch.nn.ParameterList(torch.ones(tensors, 4).unbind())
            with Checkpointer(f"{run}/{ranks}-{tensors}", model, keep_last=1) as checkpoints:
                for step in (1, 2):
                    checkpoints.save(step).wait()
                checkpoints.restore()

        store.seen.clear()
        assert on_threads(ranks, train) == [None] * ranks
        return [(method, path) for method, path, *_ in store.seen]

    assert len(requests(1, 200)) == len(requests(1, 2))
    deletes = [
        sum(m == "DELETE" or "?delete" in path for m, path in requests(n, 8)) for n in (1, 4)
    ]
    assert deletes[0] == deletes[1]


@only_s3
def test_a_restore_opens_its_shards_side_by_side_and_asks_once_for_each_chunk(store, run):
    def build():  # its chunks of 4 MiB end within the checksums' blocks
        model = torch.nn.Linear(1000, 3000, bias=False)
        return model, torch.optim.SGD(model.parameters())

    def meet(request):
        if request.command == "HEAD" and request.path.endswith(".safetensors"):
            together.wait()

    saved, loaded, together = build(), build(), threading.Barrier(2, timeout=60)
    with Checkpointer(run, *saved) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, *loaded) as checkpoints:
        store.seen.clear()
        store.fail = meet
        checkpoints.restore()
    asked = Counter((method, path.rpartition("/")[2]) for method, path, *_ in store.seen)
    assert asked["GET", "rank-00000-model.safetensors"] == 2 + 3  # the header and the table first
    assert (asked["HEAD", "tensors.json"], asked["GET", "tensors.json"]) == (0, 1)
    assert not together.broken
    assert_same(loaded[0].state_dict(), saved[0].state_dict())


@pytest.mark.parametrize("size", [0, 5, 1 << 20, (1 << 20) + 1])
@in_ci("s3", "gs")
def test_small_files_of_any_size_are_read_whole(store, run, size):
    store.client.pipe_file(f"{run}/file", data := (b"\0\r" * size)[size:])
    assert read_small(locate(run) / "file") == data
    with pytest.raises(FileNotFoundError):
        read_small(locate(run) / "other")


@pytest.mark.parametrize("size", [10, 3 * PART_BYTES + 10])
@in_ci("s3", "gs")
def test_an_interrupted_upload_leaves_nothing(store, run, size):
    def chunks():
        yield bytes(size)
        raise CheckpointError("interrupted")

    with pytest.raises(CheckpointError, match="interrupted"):
        (locate(run) / "file").write(chunks())
    gc.collect()
    assert not store.client.find(run)
    assert store.protocol != "s3" or not store.client.list_multipart_uploads("bucket")


def test_one_of_many_claims_wins_and_fences_the_older_job(run):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: (locate(run) / "claim").claim(), range(8))) == 1
    with Checkpointer(run, filled(1)) as old:
        old.save(1).wait()
        save(run, 2)
        with pytest.raises(CheckpointError, match="superseded"):
            old.save(3).wait()
    assert steps_of(run) == [1, 2]


def test_a_commit_past_the_first_page_of_a_listing_is_found(store, run):
    files = range(5100 if store.protocol == "az" else 1100)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: store.client.pipe_file(f"{run}/log-{n}", b""), files))
    save(run, 7)
    assert restored_value(run) == (7, 7)
    assert any(
        re.search("continuation-token|pageToken|marker=", path) for _, path, *_ in store.seen
    )


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-50], lambda data: data[:4100] + b"x" + data[4101:]]
)
@in_ci("s3", "gs")
def test_damage_is_passed_over(store, run, damage):
    save(run, 1, 2)
    shard = f"{listed(run)[-1]['path']}/rank-00000-model.safetensors"
    store.client.pipe_file(shard, damage(store.client.cat_file(shard)))
    assert_refused(command("verify", run), "rank-00000-model.safetensors")
    with pytest.warns(CheckpointWarning, match="damaged"):
        assert restored_value(run) == (1, 1)


def test_a_missing_bucket_is_named_and_not_created(store, run):
    save(run, 1)
    typo = f"{store.protocol}://typo"
    with pytest.raises(CheckpointError, match=f"bucket of {typo}/run.* does not exist"):
        save(f"{typo}/run", 1)
    assert_refused(
        command("list", f"{typo}/run"), "does not exist" if store.protocol == "gs" else "bucket"
    )
    assert_refused(command("consolidate", run, f"{typo}/out"), "bucket")
    assert_refused(command("list", f"{store.protocol}://bucket/typo"), "does not exist")
    assert not store.client.exists("typo")


@pytest.mark.parametrize("secret", ["wrong", None])
@only_s3
def test_wrong_or_missing_credentials_give_one_line(run, secret):
    environment = {n: v for n, v in os.environ.items() if secret or "ACCESS_KEY" not in n}
    environment |= {"AWS_SECRET_ACCESS_KEY": secret} if secret else {}
    call = [sys.executable, "-c", "from orchestrator.cli.main import main; main()", "list", run]
    result = subprocess.run(call, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
    assert "credentials" in result.stderr


@in_ci("s3", "gs")
def test_the_ways_in_and_out_work_on_the_store(store, run, tmp_path):
    save(run, 1, 3)
    assert value_of(read(run).values()) == 3
    assert [weights.step for weights in follow(run, timeout=0)] == [3]
    assert command("average", run, f"{run}/mean", "--last", 2).exit_code == 0
    assert value_of(read(f"{run}/mean").values()) == 2
    assert command("consolidate", run, f"{run}/dcp", "--format", "dcp").exit_code == 0
    assert value_of(read(f"{run}/dcp").values()) == 3
    torch.save(filled(5).state_dict(), file := tmp_path / "theirs.pt")
    store.client.pipe_file(f"{run}/theirs.pt", file.read_bytes())
    assert value_of(read(f"{run}/theirs.pt").values()) == 5


@pytest.mark.parametrize("name", [b"epoch-", b"job-", b"manifest.json", b"-model.safetensors"])
@in_ci("s3", "gs")
def test_a_write_whose_answer_is_lost_is_still_ours(store, run, name):
    model, lost = torch.nn.Linear(1500, 1500), set()  # two parts

    def lose_once(request):
        is_opening = request.path.endswith("?uploads")  # which would only be done again
        if writes(request, name) and not is_opening and request.path not in lost:
            return not lost.add(request.path)
        return False

    store.lose_answer = lose_once
    with Checkpointer(run, model) as checkpoints:
        assert checkpoints.save(1).wait().endswith("step-00000001_e1_s1") and lost
    assert_same(dict(read(run)), dict(model.state_dict()))


@only_s3
def test_a_store_that_cannot_delete_in_bulk_is_pruned(store, run):
    store.fail = lambda request: request.path.endswith("?delete") and 400
    save(run, 1, 2, keep_last=1)
    assert not [path for path in store.client.find(run) if "step-00000001" in path]


def test_deleting_a_folder_lists_it_once_and_never_its_parent(store, run):
    names = [f"{folder}/{number}" for folder in ("old", "old/inner") for number in range(10)]
    for name in (*names, "older/mine"):
        store.client.pipe_file(f"{run}/{name}", b"x")
    store.seen.clear()
    (locate(run) / "old").remove()
    (locate(run) / "absent").remove()
    prefixes = [dict(parse_qsl(urlsplit(path).query)).get("prefix") for _, path, *_ in store.seen]
    folders = [prefix.partition("[é]/")[2] for prefix in prefixes if prefix]
    assert sorted(folders) == ["absent/", "old/", "old/inner/"]
    assert len(store.seen) <= len(names) + 10
    assert [Path(path).name for path in store.client.find(run)] == ["mine"]


@only_gs
def test_more_parts_than_one_request_composes(store, run):
    data = os.urandom(70_000)
    with patch("orchestrator.storage.objects.PART_BYTES", 1000):
        (locate(run) / "file").write([data])
    assert store.client.cat_file(f"{run}/file") == data and len(store.client.find(run)) == 1


@only_gs
def test_the_parts_of_a_killed_upload_go_with_their_checkpoint(store, run):
    save(run, 1)
    folder = listed(run)[0]["path"]
    for name in ("rank-00007-model.safetensors", "tensors.json", "mine"):
        store.client.pipe_file(f"{folder}/{name}.orchestrator-part-3", b"left")
    save(run, 2, keep_last=1)
    assert [Path(path).name for path in store.client.find(folder)] == ["mine.orchestrator-part-3"]


@only_gs
def test_a_zonal_bucket_is_refused_and_a_hierarchical_one_loses_its_empty_folders(store, run):
    kind = type(store.client)
    with patch.object(kind, "_is_zonal_bucket", AsyncMock(return_value=True)):
        with pytest.raises(CheckpointError, match="zonal bucket.*regional"):
            save(run, 1)
    with patch.object(kind, "_hns_rmdir", AsyncMock()) as remove_folder:
        save(run, 1, 2, keep_last=1)
    assert any(call.args[0].endswith("step-00000001_e1_s1") for call in remove_folder.mock_calls)


@in_ci("s3", "gs")
def test_weights_are_published_followed_and_pruned_on_the_store(store, run, tmp_path):
    model, versions = policy(), follow(run, timeout=0)
    with Checkpointer(tmp_path / "run", model) as checkpoints:
        for step, change in enumerate([nudge, nudge, redraw, redraw, nudge]):
            change(model, step)
            checkpoints.publish(step, run).wait()
            assert_same(dict(next(versions).items()), weights_of(model))
        assert [(v["step"], v["kind"]) for v in listed(run)] == [
            (2, "full"),
            (3, "full"),
            (4, "patch"),
        ]
        assert len([name for name in locate(run).names() if name.startswith("version")]) == 3
        assert_same(dict(read(run)), weights_of(model))
        with Checkpointer(tmp_path / "other", model) as newer:
            newer.publish(9, run)
        with pytest.raises(CheckpointError, match="a newer job is publishing"):
            checkpoints.publish(5, run).wait()
    assert command("follow", run, tmp_path / "live", "--timeout", 0).exit_code == 0
    assert_same(exported(tmp_path / "live/latest"), weights_of(model))
