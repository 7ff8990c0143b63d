"""Saves under ZeRO-3 on real ranks: the faults that this project exists to end."""

import json
import os
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, command, exported, listed
from safetensors.torch import load_file
from training import Setup, Training, restore_and_train, train_and_save

import orchestrator
from orchestrator.storage.local import LocalPath


def losses_with_and_without_saves(setup, run):
    unbroken = Training(setup, seed=1).steps(1, 6)
    saving = Training(setup, seed=1)
    with saving.checkpointer(run) as checkpoints:
        with_saves = []
        for step in range(1, 7):
            with_saves.append(saving.step(step))
            checkpoints.save(step)
    resumed = Training(setup, seed=2)
    with resumed.checkpointer(run) as checkpoints:
        assert checkpoints.restore(step=3) == 3
    return unbroken, with_saves, resumed.steps(4, 6)


@pytest.mark.parametrize("engine", ["zero3", "zero3+bf16"])
@pytest.mark.parametrize("method", ["prompt", "p-tuning", None])
def test_neither_saving_nor_resuming_changes_a_loss(on_ranks, run, engine, method):
    setup = Setup(engine, model="gpt2", peft=method, dropout=0.2)
    results = on_ranks(2, losses_with_and_without_saves, setup, run)
    for unbroken, with_saves, resumed in results:
        assert with_saves == unbroken
        assert resumed == unbroken[3:]
    assert results[0][0] != results[1][0], "dropout should differ between the ranks"


def watch_saves(setup, run):
    """Count the prompt encoder's forwards and list the files written, during saves alone."""
    training, forwards, written = Training(setup, seed=1), [], []
    training.module.prompt_encoder["default"].register_forward_hook(lambda *_: forwards.append(1))
    write = LocalPath.write
    spy = patch.object(
        LocalPath, "write", lambda *call: written.append(call[0].name) or write(*call)
    )
    during_saves = 0
    with training.checkpointer(run) as checkpoints, spy:
        for step in range(1, 4):
            training.steps(step, step + 2)  # a forward on one rank alone deadlocks a later step
            forwards.clear()
            checkpoints.save(step).wait()
            during_saves += len(forwards)
    return during_saves, written.count("adapter_model.safetensors")


@pytest.mark.parametrize("engine", ["zero3", "fsdp2", "fsdp1"])
def test_prompt_encoder_runs_on_every_rank_and_only_the_main_rank_writes(on_ranks, run, engine):
    setup = Setup(engine, model="gpt2", peft="p-tuning")
    assert on_ranks(2, watch_saves, setup, run) == [(3, 3), (3, 0)]
    for entry in listed(run):
        adapter = load_file(Path(entry["path"]) / "adapter_model.safetensors")
        assert adapter["prompt_embeddings"].shape == (3, 16)


def step_while_the_writer_waits(setup, run):
    training, release, write = Training(setup, seed=1), threading.Event(), LocalPath.write
    with training.checkpointer(run) as checkpoints:
        training.steps(1, 2)
        at_call = training.full_state()
        with patch.object(LocalPath, "write", lambda *call: release.wait(60) and write(*call)):
            handle = checkpoints.save(2)
            training.steps(3, 5)
            assert not handle.done()
            release.set()
            handle.wait()
    return at_call


@pytest.mark.parametrize("engine", ["zero3", "ddp"])
def test_every_value_is_as_at_the_call_while_the_writer_is_slow(on_ranks, run, engine):
    at_call, _ = on_ranks(2, step_while_the_writer_waits, Setup(engine), run)
    (restored, _), _ = on_ranks(2, restore_and_train, Setup(engine), run)
    assert_same(restored.weights, at_call.weights)
    assert_same(restored.optimizer, at_call.optimizer)
    assert restored.optimizer["six/step"] == 2


def count_on_one_rank(setup, run, out):
    training = Training(setup, seed=1)
    assert sum(parameter.numel() for parameter in training.module.parameters()) == 0
    count = orchestrator.count_parameters(training.model) if dist.get_rank() == 0 else None
    with training.checkpointer(run) as checkpoints:
        checkpoints.save(1)
        checkpoints.export(out, max_shard_size="1KB")
    return count and (count, orchestrator.count_parameters(training.module))


def test_parameter_counts_are_right_under_zero3_without_a_gather(on_ranks, run, tmp_path):
    parameters = list(Setup("plain").plain_model(0).parameters())
    total = sum(parameter.numel() for parameter in parameters)
    trainable = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    counts, _ = on_ranks(2, count_on_one_rank, Setup("zero3"), run, tmp_path / "out")
    assert [(count.total, count.trainable) for count in counts] == [(total, trainable)] * 2
    manifest = json.loads(next(run.glob("*/manifest.json")).read_text())
    assert manifest["parameters"] == {"total": total, "trainable": trainable}
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_parameters"] == total


def watch_export(setup, run, out, shard_size):
    training, written, deleted = Training(setup, seed=1), [], []
    write, remove = LocalPath.write, LocalPath.remove

    def spy_on_write(file, chunks):
        written.extend([file.name] if file.name.startswith("model") else [])
        write(file, chunks)

    def spy_on_remove(file):
        if file.parent.path == str(out):
            assert list(out.parent.glob(".orchestrator-export-*/output/model*.safetensors"))
            deleted.append(file.name)
        remove(file)

    training.step(1)
    with (
        training.checkpointer(run) as checkpoints,
        patch.multiple(LocalPath, write=spy_on_write, remove=spy_on_remove),
    ):
        checkpoints.export(out, max_shard_size=shard_size).wait()
    return training.full_state().weights, written, deleted


def test_consolidation_is_spread_and_only_the_main_rank_deletes(on_ranks, run, tmp_path):
    out, setup = tmp_path / "out", Setup("zero3", ranks=4)
    weights, written, _ = zip(*on_ranks(4, watch_export, setup, run, out, "1KB"), strict=True)
    assert all(written), "every rank should have been given a file"
    many = sorted(os.listdir(out))
    assert sorted(name for names in written for name in names) == many
    assert_same(exported(out), weights[0])

    _, written, deleted = zip(*on_ranks(4, watch_export, setup, run, out, "1GB"), strict=True)
    assert written == (["model.safetensors"], [], [], [])
    assert [sorted(names) for names in deleted] == [many, [], [], []]
    assert os.listdir(out) == ["model.safetensors"]
    assert_same(exported(out), weights[0])


def test_six_elements_on_four_ranks_consolidate_without_a_live_model(on_ranks, run, tmp_path):
    (saved, _), *_ = on_ranks(4, train_and_save, Setup("zero3", ranks=4), run)
    assert command("consolidate", run, tmp_path / "out").exit_code == 0
    assert_same(exported(tmp_path / "out"), saved.weights)
    assert saved.weights["six"].shape == torch.Size([2, 3])
