"""`orchestrator.follow`, and loads beside repeated exports."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
import transformers
from helpers import ROOT, assert_same, consolidate, exported, fill, filled, save_steps, value_of
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from training import VOCABULARY, Setup

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning, follow
from orchestrator.storage.local import LocalPath


def test_the_newest_and_then_each_commit(run):
    save_steps(run, [1, 2])
    each, newest = follow(run, timeout=0), follow(run, timeout=0, newest_only=True)
    assert next(each).step == next(newest).step == 2
    save_steps(run, [3, 4, 5])
    assert [(weights.step, value_of(weights.values())) for weights in each] == [
        (3, 3),
        (4, 4),
        (5, 5),
    ]
    assert [weights.step for weights in newest] == [5]


def test_beside_a_job_that_starts_later_and_prunes(run):
    def watch():
        seen = []
        for weights in follow(run, timeout=60):
            seen.append((weights.step, value_of(tensor for _, tensor in weights.items())))
            if weights.step == 40:
                break
        return seen

    with ThreadPoolExecutor() as pool:
        watching = pool.submit(watch)
        save_steps(run, range(1, 41), keep_last=1)
        steps, values = zip(*watching.result(), strict=True)
    assert steps == values == tuple(sorted(set(steps)))


def test_where_files_cannot_be_held_a_prune_is_named(run):
    save_steps(run, [1])
    with patch.object(LocalPath, "holding", lambda folder, names: folder):
        weights = next(follow(run))
    shutil.rmtree(weights.path)
    with pytest.raises(CheckpointError, match="deleted while it was read.*keep_last"):
        dict(weights.items())


@pytest.mark.filterwarnings("ignore:.*not finite")
def test_a_diverged_commit_is_not_served(run):
    save_steps(run, [1])
    followed = follow(run, timeout=0)
    next(followed)
    with Checkpointer(run, model := filled(float("nan"))) as checkpoints:
        checkpoints.save(2).wait()
        fill(model, 3)
        checkpoints.save(3)
    with pytest.warns(CheckpointWarning, match="passed over.*not finite"):
        assert [weights.step for weights in followed] == [3]


@pytest.mark.parametrize(("kind", "peft"), [("mixtral", None), ("gpt2", None), ("llama", "lora")])
def test_the_names_are_those_of_save_pretrained(run, tmp_path, kind, peft):
    model = Setup("plain", 1, kind, peft).plain_model(seed=1)
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
    model.save_pretrained(tmp_path / "oracle")
    oracle = load_file(next((tmp_path / "oracle").glob("*.safetensors")))
    assert_same(dict(next(follow(run)).items()), oracle)


def test_only_our_runs_can_be_followed(run, tmp_path):
    save_steps(run, [1])
    with pytest.raises(CheckpointError, match="is one checkpoint; name its run"):
        follow(next(run.glob("step-*")))
    torch.save({}, tmp_path / "step-1.pt")
    with pytest.raises(CheckpointError, match="another tool's"):
        follow(tmp_path)


@pytest.mark.parametrize(("size", "is_always_whole"), [("5GB", True), ("200B", False)])
def test_a_repeated_export_is_one_rename_or_never_a_mix(run, tmp_path, size, is_always_whole):
    save_steps(run, [1])
    consolidate(run, out := tmp_path / "out", "--max-shard-size", size)
    save_steps(run, [2])
    names, missing, replace = set(os.listdir(out)), set(), os.replace

    def looking(*paths):
        missing.update(names - set(os.listdir(out)))
        assert len({value_of(load_file(f).values()) for f in out.glob("*.safetensors")}) <= 1
        replace(*paths)

    with patch("os.replace", looking):
        consolidate(run, out, "--max-shard-size", size)
    assert (not missing, value_of(exported(out).values())) == (is_always_whole, 2)


@pytest.mark.slow
def test_the_example_serves_fresh_weights(run, tmp_path):
    model = Setup("plain", 1, "mixtral").plain_model(seed=1)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    for each in (tokenizer, model.config):
        each.save_pretrained(tmp_path / "base")
    script = [sys.executable, ROOT / "examples/serve.py", run, tmp_path / "base"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(script, **pipes) as server,
        Checkpointer(run, model, keep_last=1) as saves,
    ):
        for step in (1, 2):
            model.load_state_dict(Setup("plain", 1, "mixtral").plain_model(step).state_dict())
            saves.save(step).wait()
            assert server.stdout.readline() == f"serving step {step}\n"
            print("w5", file=server.stdin, flush=True)
            tokens = model.generate(torch.tensor([[5]]), max_new_tokens=8)
            assert server.stdout.readline() == f"step {step}: {tokenizer.decode(tokens[0])!r}\n"
    assert server.returncode == 0
