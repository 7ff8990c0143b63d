"""Readers of published weights: late and slow ones, damage, and the commands."""

import gc
import json
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import (
    assert_refused,
    assert_same,
    command,
    consolidate,
    exported,
    flip_byte,
    listed,
    save_steps,
    steps_of,
    value_of,
    warm_start,
)
from publishing import counting_reads, kinds, nudge, policy, read, redraw, weights_of
from safetensors import safe_open

import orchestrator
from orchestrator import Checkpointer, CheckpointError, CheckpointWarning, follow
from orchestrator.export import following
from orchestrator.export.latest import Latest
from orchestrator.publish import choosing
from orchestrator.publish.writer import VersionWriter
from orchestrator.storage import locate


class Job:
    def __init__(self, checkpoints, model, dst):
        self._checkpoints, self.model, self._dst = checkpoints, model, dst
        self.weights, self.folders = {}, {}

    def publish(self, *steps, change=nudge, **options):
        for step in steps:
            self.weights[step] = weights_of(change(self.model, step, **options))
            self.folders[step] = Path(self._checkpoints.publish(step, self._dst).wait())

    def check(self, weights, step=None):
        assert step in (None, weights.step)
        assert_same(dict(weights.items()), self.weights[weights.step])


@pytest.fixture
def job(run, dst):
    with Checkpointer(run, model := policy()) as checkpoints:
        yield Job(checkpoints, model, dst)


def test_a_follower_fetches_only_patches_and_knows_what_has_changed(job, dst):
    versions = follow(dst, timeout=0)
    job.publish(1)
    assert next(versions).changed == job.model.state_dict().keys()
    job.publish(2, only="1.weight")
    job.publish(3, share=0)
    job.model[2].weight.data[-1, -1] += 1
    job.publish(4, share=0)
    with counting_reads() as reads:
        later = [*versions]
    assert [weights.changed for weights in later] == [{"1.weight"}, set(), {"2.weight"}]
    assert {file.suffix for file, _ in reads} == {".json", ".zpatch"}
    for step, weights in enumerate(later, 2):  # none is disturbed by those after it
        job.check(weights, step)


def test_what_has_changed_is_known_across_a_restart(run, dst):
    model, versions = policy(), follow(dst)
    for step in (1, 2):
        with Checkpointer(run, nudge(model, step, only="0.weight")) as checkpoints:
            checkpoints.publish(step, dst)
        weights = next(versions)
    assert weights.changed == {"0.weight"}


def test_a_consumer_may_change_the_tensors_that_it_gets(job, dst):
    job.publish(1)
    for tensor in next(versions := follow(dst)).values():
        tensor.zero_()
    job.publish(2)
    job.check(next(versions), 2)


def test_a_follower_frees_each_version_without_the_collector(job, dst):
    versions, loaded, load = follow(dst), [], following.load_version

    def noting(*arguments):
        loaded.append(weakref.ref(version := load(*arguments)))
        return version

    gc.disable()
    try:
        with patch.object(following, "load_version", noting):
            for step in range(4):
                job.publish(step)
                job.check(next(versions), step)
        assert [bool(each()) for each in loaded] == [False, False, False, True]
    finally:
        gc.enable()


@pytest.mark.parametrize("newest_only", [False, True])
def test_a_slow_follower_catches_up(job, dst, newest_only):
    job.publish(1)
    job.check(next(versions := follow(dst, timeout=0, newest_only=newest_only)), 1)
    with patch.object(choosing, "MOST_PATCHES", 2):
        job.publish(2, 3, 4, 5)
        with counting_reads() as reads:
            for step in [5] if newest_only else [2, 3, 4, 5]:
                job.check(next(versions), step)
        assert not any(file.suffix == ".whole" for file, _ in reads)
        job.publish(*range(6, 15))
    assert not job.folders[6].exists()
    job.check(next(versions), 14)


def test_a_late_follower_reads_no_more_than_a_newcomer(job, dst):
    job.publish(1)
    next(late := follow(dst, newest_only=True))
    job.publish(2, change=redraw)
    with (
        patch.object(choosing, "MOST_PATCHES", 2),
        patch.object(VersionWriter, "prune", lambda *_: None),
    ):
        job.publish(3, 4, 5, 6)
    with counting_reads() as reads:
        job.check(next(late), 6)
    fetched = {file.parent for file, _ in reads if file.suffix != ".json"}
    assert fetched == {job.folders[5], job.folders[6]}


def test_a_follower_beside_a_fast_job_never_gets_wrong_weights(job, dst):
    def consume():
        steps = []
        for weights in follow(dst, timeout=60):
            job.check(weights)
            steps.append(weights.step)
            if weights.step == 59:
                break
        return steps

    with ThreadPoolExecutor(1) as pool, patch.object(choosing, "MOST_PATCHES", 3):
        consuming = pool.submit(consume)
        for step in range(60):
            job.publish(step, change=redraw if step % 7 < 3 else nudge)
        steps = consuming.result()
    assert steps == sorted(set(steps)) and steps[-1] == 59


def test_a_follower_goes_on_after_the_folder_was_emptied(run, dst):
    versions = follow(dst, timeout=0)
    for seed in (1, 2):
        shutil.rmtree(dst, ignore_errors=True)
        with Checkpointer(run, model := policy(seed)) as checkpoints:
            checkpoints.publish(1, dst)
        assert_same(dict(next(versions)), weights_of(model))


DAMAGE = {
    "flipped": lambda file: flip_byte(file, file.stat().st_size // 2),
    "cut": lambda file: os.truncate(file, file.stat().st_size - 3),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_named_by_every_reader(job, dst, tmp_path, damage):
    job.publish(1, 2, 3)
    files = [file for step in (1, 2) for file in job.folders[step].iterdir()]
    assert len(files) == 5
    for file in files:
        sound = file.read_bytes()
        DAMAGE[damage](file)
        for reader in (lambda: read(dst), lambda: next(follow(dst))):
            with pytest.raises(CheckpointError) as caught:
                reader()
            assert str(file) in str(caught.value)
        assert_refused(command("verify", dst), file)
        assert_refused(command("follow", dst, tmp_path / "live"), file)
        file.write_bytes(sound)
    assert not (tmp_path / "live/latest").exists()


def test_a_follower_that_meets_damage_catches_up_from_a_full_version(job, dst):
    job.publish(1)
    each, newest = follow(dst), follow(dst, newest_only=True)
    next(each), next(newest)
    with patch.object(choosing, "MOST_PATCHES", 2):
        job.publish(2, 3, 4, 5)
    flip_byte(damaged := next(job.folders[2].glob("*.zpatch")), -1)
    job.check(next(newest), 5)
    with pytest.warns(CheckpointWarning, match=damaged.name):
        job.check(next(each), 5)


def test_a_patch_on_another_base_is_refused(job, dst, tmp_path):
    job.publish(1, 2)
    with Checkpointer(tmp_path / "other", policy(9)) as checkpoints:
        other = checkpoints.publish(1, tmp_path / "elsewhere").wait()
    shutil.copytree(other, job.folders[1], dirs_exist_ok=True)
    for reader in (lambda: read(dst), lambda: next(follow(dst))):
        with pytest.raises(CheckpointError, match=job.folders[1].name):
            reader()


def test_a_reader_outlasts_the_pruning_of_its_version(job, dst):
    job.publish(1, 2)
    weights = orchestrator.read(dst)
    job.publish(3, 4, 5, change=redraw)
    assert not job.folders[2].exists()
    job.check(weights, 2)


def test_every_command_takes_published_weights(job, dst, run, tmp_path):
    job.publish(1, 2, 3)
    assert [(v["step"], v["kind"]) for v in listed(dst)] == [
        (1, "full"),
        (2, "patch"),
        (3, "patch"),
    ]
    assert listed(dst)[2]["parent"] == job.folders[2].name and "KIND" in command("list", dst).stdout
    facts = json.loads(command("inspect", dst, "--json").stdout)
    assert (facts["format"], facts["step"], facts["parameters"]) == ("published", 3, 3 * 128 * 129)
    assert "is whole" in command("verify", dst).stdout
    consolidate(dst, tmp_path / "out")
    assert_same(exported(tmp_path / "out"), job.weights[3])
    assert command("diff", dst, tmp_path / "out").exit_code == 0
    assert command("diff", job.folders[2], tmp_path / "out").exit_code == 1
    consolidate(dst, tmp_path / "dcp", "--format", "dcp")
    assert_same(read(tmp_path / "dcp"), job.weights[3])
    assert command("average", dst, tmp_path / "mean", "--last", 2).exit_code == 0
    second, third = (job.weights[step]["0.weight"].float() for step in (2, 3))
    assert_same(exported(tmp_path / "mean")["0.weight"], ((second + third) / 2).bfloat16())
    assert_same(weights_of(warm_start(tmp_path / "warm", policy(5), dst)), job.weights[3])
    assert_refused(command("consolidate", tmp_path / "out", dst), "holds published weights")


def test_a_version_is_found_by_its_step_and_an_average_passes_over_a_rollback(job, dst, tmp_path):
    job.publish(1, 8, 9, 2)
    assert [each.step for each in orchestrator.list_checkpoints(dst)] == [1, 8, 9, 2]
    assert steps_of(job.folders[8]) == [8]
    assert_same(weights_of(warm_start(tmp_path / "warm", policy(5), dst, step=8)), job.weights[8])
    said = command("average", dst, tmp_path / "mean", "--last", 2).stdout
    assert f"reading {job.folders[1]}\nreading {job.folders[2]}\n" in said


def test_a_models_folder_may_have_a_file_of_our_manifests_name(job, dst, tmp_path):
    job.publish(1)
    consolidate(dst, tmp_path / "out")
    (tmp_path / "out/published.json").write_text("{}")
    assert_same(read(tmp_path / "out"), job.weights[1])
    assert_same(read(shutil.copytree(job.folders[1], tmp_path / "renamed")), job.weights[1])


def test_prune_keeps_the_bases(job, dst):
    with patch.object(choosing, "MOST_PATCHES", 2):
        job.publish(1, 2, 3, 4, 5)
    assert command("prune", dst, "--keep-last", 3).stdout == "nothing to delete\n"
    assert command("prune", dst, "--keep-best", "loss:min").exit_code == 2
    assert command("prune", dst, "--keep-last", 1).exit_code == 0
    assert steps_of(dst) == [4, 5]
    job.publish(6)
    assert kinds(dst) == ["full", "patch", "patch"]
    job.check(orchestrator.read(dst), 6)


def follow_once(source, live, *options):
    result = command("follow", source, live, "--timeout", 0, *options)
    assert result.exit_code == 0, result.output


def test_the_command_switches_latest_and_leaves_a_reader_alone(job, dst, tmp_path):
    live = tmp_path / "live"
    job.publish(1)
    follow_once(dst, live)
    first = (live / "latest").resolve()
    (first / "notes.txt").write_text("mine")
    with safe_open(live / "latest/model.safetensors", "pt") as server:
        job.publish(2)
        follow_once(dst, live)
        assert_same(exported(first), job.weights[1])
        job.publish(3, 4)
        follow_once(dst, live)
        assert_same(server.get_tensor("0.weight"), job.weights[1]["0.weight"])
    assert_same(exported(live / "latest"), job.weights[4])
    assert [file.name for file in first.iterdir()] == ["notes.txt"]
    assert len([*live.glob("model-*/model.safetensors")]) == 2


def test_latest_stays_if_the_switch_fails(job, dst, tmp_path):
    job.publish(1)
    follow_once(dst, live := tmp_path / "live")
    before = sorted(live.iterdir())
    job.publish(2)
    with patch("os.replace", side_effect=OSError("No space left on device")):
        assert_refused(command("follow", dst, live), "No space")
    assert sorted(live.iterdir()) == before
    assert_same(exported(live / "latest"), job.weights[1])


def test_the_command_follows_a_run_too(tmp_path, run):
    save_steps(run, [1, 2])
    follow_once(run, tmp_path / "live")
    assert value_of(exported(tmp_path / "live/latest").values()) == 2


def test_the_commands_refusals(job, dst, tmp_path):
    live = tmp_path / "live"
    result = command("follow", dst, live, "--timeout", 0)
    assert result.exit_code == 1 and "no weights came" in result.stderr
    job.publish(1)
    with Latest(locate(live), 2).locked():
        assert_refused(command("follow", dst, live), "another `orchestrator follow`")
    assert_refused(command("follow", dst, live, "--select", "critic"), "Leave out --select")
    assert_refused(command("follow", job.folders[1], live), "is one version")
    assert_refused(command("follow", dst, "memory://live"), "not a local folder")
    follow_once(dst, other := tmp_path / "other")
    for taken in (dst, other / "latest"):
        assert_refused(command("follow", dst, taken), "name another folder")
    (live / "latest").mkdir()
    assert_refused(command("follow", dst, live), "did not make it")
    assert command("follow", dst, live, "--timeout", "soon").exit_code == 2
