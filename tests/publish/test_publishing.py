"""What a job publishes, what that costs, and what it refuses. The live weights are the oracle."""

import errno
import shutil
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import assert_same, exported, on_threads, on_write, steps_of
from publishing import counting_reads, kinds, nudge, policy, read, redraw, size_of, weights_of
from torch import nn

from orchestrator import Checkpointer, CheckpointError, declare, follow
from orchestrator.formats.published.versions import Version
from orchestrator.publish import choosing, copies


@pytest.mark.parametrize("width", [127, 1500])  # within one frame, and across several
def test_each_version_is_the_models_weights_and_a_patch_is_small(run, dst, width):
    model, expected = policy(width=width), {}
    model.register_buffer("odd", torch.arange(7, dtype=torch.uint8))
    model.register_buffer("empty", torch.zeros(0, 3))
    with Checkpointer(run, model) as checkpoints:
        for step in range(4):
            nudge(model, step).odd[-1] = step
            handle, weights = checkpoints.publish(step, dst), weights_of(model)
            nudge(model, 100 + step, share=0.001)  # the call has made its copy
            expected[handle.wait()] = weights
    for folder, weights in expected.items():
        assert_same(read(folder), weights)
    assert_same(read(dst), weights)
    full, *patches = map(size_of, expected)
    assert kinds(dst) == ["full", "patch", "patch", "patch"] and max(patches) < full / 30
    assert not [*run.glob("step-*")]


@pytest.mark.parametrize("dtype", ["bf16", torch.float16, "fp32", "fp64", None])
@pytest.mark.parametrize("live", [torch.float32, torch.bfloat16, torch.float64])
def test_a_cast_has_the_bits_of_an_export(run, dst, tmp_path, live, dtype):
    model = policy(dtype=live)
    edges = [1e-40, -1e-39, 6e-8, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11 + 2**-30, -0.0]
    model[0].weight.data[0, :70] = torch.tensor(edges * 10, dtype=torch.float64)
    model.register_buffer(
        "mask", torch.tensor([0, torch.finfo(live).min, -torch.inf, torch.inf], dtype=live)
    )
    model.register_buffer("count", torch.tensor(3))
    with Checkpointer(run, model) as checkpoints:
        for step in range(2):
            checkpoints.publish(step, dst, dtype=dtype)
            checkpoints.export(tmp_path / "out", dtype=dtype)
            checkpoints.wait()
            as_bits = [
                {
                    name: (t.dtype, t.reshape(-1).view(torch.uint8).tolist())
                    for name, t in each.items()
                }
                for each in (read(dst), exported(tmp_path / "out"))
            ]
            assert as_bits[0] == as_bits[1]
            nudge(model, step)
    assert kinds(dst) == ["full", "patch"]


def test_a_change_that_the_cast_rounds_away_costs_nothing(run, dst):
    model = policy().float()
    with Checkpointer(run, model) as checkpoints:
        checkpoints.publish(1, dst, dtype="bf16")
        model[0].weight.data *= 1 + 2**-12
        folder = Path(checkpoints.publish(2, dst, dtype="bf16").wait())
    assert [file.name for file in folder.iterdir()] == ["published.json"]


@pytest.mark.parametrize("share", [0.1, 0.4, 0.9, None])
def test_no_version_costs_more_than_a_copy_nor_a_newcomer_more_than_two(run, dst, share):
    model = policy()
    size = sum(weight.nbytes for weight in model.parameters())
    with Checkpointer(run, model) as checkpoints:
        full = size_of(checkpoints.publish(0, dst).wait())
        for step in range(1, 40 if share == 0.1 else 16):
            nudge(model, step, share) if share else redraw(model, step)
            assert size_of(checkpoints.publish(step, dst).wait()) <= full + 20
            with counting_reads() as reads:
                assert_same(dict(next(follow(dst))), weights_of(model))
            assert sum(length for _, length in reads) <= 2 * size
            # A chain of these lengths is deleted within two versions.
            assert kinds(dst)[0] == "full" and kinds(dst)[:-1].count("full") <= 2
    assert steps_of(dst)[0] > 0
    for folder in dst.glob("version-*"):  # no base has been pruned
        assert read(folder).keys() == model.state_dict().keys()


def test_a_follower_needs_only_a_patch_where_a_full_version_is_due(run, dst):
    model, versions = policy(), follow(dst)
    with Checkpointer(run, model) as checkpoints, patch.object(choosing, "MOST_PATCHES", 2):
        for step in range(5):
            nudge(model, step)
            checkpoints.publish(step, dst).wait()
            with counting_reads() as reads:
                assert_same(dict(next(versions)), weights_of(model))
            assert any(file.suffix == ".whole" for file, _ in reads) == (step == 0)
    assert kinds(dst) == ["full", "patch", "patch", "full", "patch"]


def test_publishing_does_not_wait_for_a_save_nor_change_it(run, dst):
    model, may_write = policy(), threading.Event()
    saved = weights_of(model)

    def held(chunks):
        assert may_write.wait(60)
        return chunks

    with Checkpointer(run, model) as checkpoints:
        checkpoints.publish(0, dst).wait()
        with on_write("tensors.json", held):
            saving = checkpoints.save(1)
            nudge(model, 1)
            checkpoints.publish(2, dst).wait()
            assert not saving.done()
            may_write.set()
            assert_same(read(saving.wait()), saved)
    assert_same(read(dst), weights_of(model))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_weights_that_are_not_finite_are_not_published(run, dst, value):
    model = policy(dtype=torch.float32)
    with Checkpointer(run, model) as checkpoints:
        checkpoints.publish(1, dst, dtype="fp16").wait()
        before, model[2].weight.data[5, 5] = read(dst), value
        with pytest.raises(CheckpointError, match="'2.weight' (is not finite|holds 1e.30)"):
            nudge(model, 2)
            checkpoints.publish(2, dst, dtype="fp16").wait()
        assert_same(read(dst), before)
        model[2].weight.data[5, 5] = 0
        checkpoints.publish(3, dst, dtype="fp16")
    assert_same(read(dst), weights_of(model.half()))
    assert steps_of(dst) == [1, 3]


def test_a_failure_that_nobody_waited_for_is_raised_by_the_next_call_or_on_closing(run, dst):
    model = policy().requires_grad_(False)
    model[0].bias[0] = torch.nan
    with pytest.raises(CheckpointError, match=r"publish\(step=3.*not finite"):
        with Checkpointer(run, model) as checkpoints:
            checkpoints.publish(1, dst)
            with pytest.raises(CheckpointError, match=r"publish\(step=1.*not finite"):
                checkpoints.publish(2, dst)
            checkpoints.publish(3, dst)
    with pytest.raises(CheckpointError, match="nothing has been published"):
        read(dst)


@pytest.mark.parametrize("file", ["rank-00000", "published.json"])
def test_a_version_that_fails_to_be_written_is_never_seen_and_is_no_base(run, dst, file):
    def full_disk(chunks):
        yield next(iter(chunks))[:9]
        raise OSError(errno.ENOSPC, "No space left on device")

    model, versions = policy(), follow(dst, timeout=0)
    with Checkpointer(run, model) as checkpoints:
        checkpoints.publish(1, dst).wait()
        first = dict(next(versions))
        with on_write(file, full_disk), pytest.raises(CheckpointError, match="No space"):
            nudge(model, 2)
            checkpoints.publish(2, dst).wait()
        assert_same(read(dst), first)
        nudge(model, 3)
        checkpoints.publish(3, dst)
    (last,) = versions
    assert_same(dict(last), weights_of(model))
    assert last.step == 3 and len(kinds(dst)) == 2


def test_a_rollback_and_a_restart_are_followed_in_the_order_of_publishing(run, dst):
    model, expected = policy(), []
    versions = follow(dst, timeout=0)

    def publish(step):
        checkpoints.publish(step, dst).wait()
        expected.append((step, weights_of(model)))

    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(60)
        publish(60)
        seen = [next(versions)]
        nudge(model, 1)
        publish(100)
        publish(checkpoints.restore())
    with Checkpointer(run, nudge(model, 2)) as checkpoints:
        publish(5)
    seen += versions
    assert [weights.step for weights in seen] == [60, 100, 60, 5]
    assert_same([(weights.step, dict(weights)) for weights in seen], expected)


def test_a_second_publisher_takes_over_and_the_first_is_refused(tmp_path, dst):
    old, new = policy(1), policy(2)
    with Checkpointer(tmp_path / "a", old) as first, Checkpointer(tmp_path / "b", new) as second:
        first.publish(1, dst).wait()
        second.publish(1, dst).wait()
        for step in (2, 3):
            with pytest.raises(CheckpointError, match="a newer job is publishing"):
                nudge(old, step)
                first.publish(step, dst).wait()
            nudge(new, step)
            second.publish(step, dst).wait()
            assert_same(read(dst), weights_of(new))


@pytest.mark.parametrize(
    "victim", ["*_full", "*step-2_*", "", "*_full/*.json", "*step-3_*/*.zpatch"]
)
def test_the_version_after_a_base_was_deleted_is_a_full_one(run, dst, victim):
    model = policy()
    with Checkpointer(run, model) as checkpoints:
        for step in (1, 2, 3):
            nudge(model, step)
            checkpoints.publish(step, dst).wait()
        lost = next(dst.glob(victim)) if victim else dst
        shutil.rmtree(lost) if lost.is_dir() else lost.unlink()
        assert checkpoints.publish(4, dst).wait().endswith("_full")
    assert_same(read(dst), weights_of(model))


def test_a_file_that_is_lost_in_the_middle_is_found_soon(run, dst):
    with Checkpointer(run, model := policy(width=512)) as checkpoints:
        for step in range(30):
            nudge(model, step, share=0.0001)
            checkpoints.publish(step, dst).wait()
            if step == 5:
                next(dst.glob("*step-2_*/*.zpatch")).unlink()
    assert_same(read(dst), weights_of(model))


def test_refused_weights_cost_no_memory_and_a_restore_is_the_cure(run, dst):
    model = policy()
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
        checkpoints.publish(1, dst).wait()
        model[2].bias.data[0] = torch.nan
        with patch.object(copies, "HostBuffer", wraps=copies.HostBuffer) as allocating:
            for _ in range(3):
                with pytest.raises(CheckpointError, match="not finite"):
                    checkpoints.publish(2, dst).wait()
            checkpoints.publish(2, dst)
            checkpoints.publish(checkpoints.restore(), dst).wait()
        assert not allocating.called
    assert_same(read(dst), weights_of(model))


def test_a_takeover_just_before_a_commit_leaves_no_version_without_its_files(tmp_path, dst):
    def take_over(chunks):
        with on_write("rank-00000", lambda chunks: 1 / 0), pytest.raises(CheckpointError):
            second.publish(1, dst).wait()
        return chunks

    model = policy()
    with (
        Checkpointer(tmp_path / "a", model) as first,
        Checkpointer(tmp_path / "b", policy(1)) as second,
    ):
        first.publish(1, dst).wait()
        nudge(model, 1)
        with on_write("published.json", take_over):
            first.publish(2, dst).wait()
    assert_same(read(dst), weights_of(model))


def test_a_long_chain_is_pruned_a_little_at_a_time_and_a_failure_to_only_warns(run, dst, caplog):
    with Checkpointer(run, model := policy(width=512)) as checkpoints:
        counts = []
        for step in range(44):
            if step in (39, 40):
                redraw(model, step)
            checkpoints.publish(step, dst).wait()
            counts.append(len(kinds(dst)))
        assert counts[39:] == [40, 25, 10, 4, 5]
        redraw(model, 0)
        with patch.object(Version, "delete", side_effect=PermissionError("not yours")):
            checkpoints.publish(44, dst).wait()
    assert "could not delete an old version: PermissionError: not yours" in caplog.text


def test_pruning_leaves_what_is_not_ours(run, dst):
    model = policy()
    with Checkpointer(run, model) as checkpoints:
        first = Path(checkpoints.publish(0, dst).wait())
        for place in (dst, first):
            (place / "notes.txt").write_text("mine")
        for step in (1, 2, 3):
            redraw(model, step)
            checkpoints.publish(step, dst)
    assert [file.name for file in first.iterdir()] == ["notes.txt"] and (dst / "notes.txt").exists()
    assert steps_of(dst) == [2, 3]


def test_models_and_folders_may_alternate(run, tmp_path):
    models = {"policy": policy(1), "critic": policy(2, width=96)}
    with Checkpointer(run, models) as checkpoints:
        with pytest.raises(CheckpointError, match=r"publish\(model=...\): 'critic', 'policy'"):
            checkpoints.publish(0, tmp_path / "policy")
        for step in (1, 2):
            for name, model in models.items():
                nudge(model, step)
                checkpoints.publish(step, tmp_path / name, name)
        with pytest.raises(CheckpointError, match="give 'critic' another folder"):
            checkpoints.publish(3, tmp_path / "policy", "critic")
    for name, model in models.items():
        assert_same(read(tmp_path / name, name), weights_of(model))
        assert kinds(tmp_path / name) == ["full", "patch"]


def test_published_weights_get_a_folder_of_their_own(run, dst, tmp_path):
    (tmp_path / "file").write_text("")
    with Checkpointer(run, policy()) as checkpoints:
        saved = checkpoints.save(1, export=tmp_path / "out").wait()
        for taken in (run, saved, tmp_path / "out", tmp_path / "file"):
            with pytest.raises(CheckpointError, match="; publish to a folder"):
                checkpoints.publish(1, taken).wait()
        checkpoints.publish(1, run / "inside").wait()
        with pytest.raises(CheckpointError, match="holds published weights; export to another"):
            checkpoints.export(run / "inside").wait()
    with pytest.raises(CheckpointError, match="a run needs a folder of its own"):
        Checkpointer(run / "inside", policy())


def test_weights_beyond_the_memory_budget_are_refused(run, dst):
    with Checkpointer(run, policy(), memory_budget="8KiB") as checkpoints:
        with pytest.raises(CheckpointError, match="do not fit memory_budget"):
            checkpoints.publish(1, dst).wait()


def publish_columns(size, run, dst, whole, steps):
    def rank(index):
        width, model = whole.shape[1] // size, nn.Module()
        model.weight = nn.Parameter(whole[:, index * width :][:, :width].clone())
        declare(model.weight, shape=whole.shape, offset=(0, index * width))
        with Checkpointer(run, model) as checkpoints:
            for step in steps:
                model.weight.data[step] = step
                checkpoints.publish(step, dst)

    assert on_threads(size, rank) == [None] * size
    for step in steps:
        whole[step] = step


def test_each_rank_patches_its_own_pieces_at_any_world_size(run, dst):
    whole, versions = torch.randn(200, 120).bfloat16(), follow(dst, newest_only=True)
    for size, steps in ((2, [1, 2]), (3, [3, 4])):
        publish_columns(size, run, dst, whole, steps)
        weights = next(versions)
        assert_same(dict(weights), {"weight": whole})
        assert len([*Path(weights.path).glob("rank-*.zpatch")]) == size


def test_replicas_that_differ_are_not_published(run, dst):
    models = [policy(0), policy(1)]

    def rank(index):
        with Checkpointer(run, models[index]) as checkpoints:
            checkpoints.publish(1, dst).wait()

    assert all("should be the same on every rank" in str(e) for e in on_threads(2, rank))
    assert not kinds(dst)
