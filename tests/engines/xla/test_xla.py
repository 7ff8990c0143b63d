"""Real torch_xla on its CPU runtime, with four virtual devices for SPMD."""

import os
import pickle
import re
import subprocess
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, assert_refused, assert_same, command, exported, listed, steps_of
from safetensors.torch import load_file
from training import Setup

import orchestrator
from orchestrator.actors import cluster
from orchestrator.actors.driver import Driver
from orchestrator.actors.placement import ResourceRequest
from orchestrator.actors.program import pack
from orchestrator.storage.local import LocalPath


@pytest.fixture(scope="module")
def on_spmd():
    cluster.connect()
    with patch.dict(os.environ, CPU_NUM_DEVICES="4"):
        job = Driver("spmd", ResourceRequest(1))
    with job:
        yield lambda *call: job.attempt(pack(*call)).results()[0]


@pytest.fixture
def on_xla(on_ranks, on_spmd):
    def run(function, setup, *arguments):
        if setup.engine.startswith("spmd"):
            return on_spmd(function, setup, *arguments)
        return on_ranks(1, function, setup, *arguments)[0]

    return run


def xla_training(setup, seed):
    from on_xla import XlaTraining

    return XlaTraining(setup, seed)


def save_and_resume(setup, run):
    unbroken = xla_training(setup, seed=1).steps(1, 5)
    saving, with_saves = xla_training(setup, seed=1), []
    with saving.checkpointer(run) as checkpoints:
        for step in range(1, 6):
            with_saves.append(saving.step(step))
            checkpoints.save(step)
    resumed = xla_training(setup, seed=2)
    with resumed.checkpointer(run) as checkpoints:
        checkpoints.restore(step=3)
        fresh = resumed.steps(4, 5)
        checkpoints.restore(step=3)  # now into optimizer state that exists
    return unbroken, with_saves, fresh, resumed.steps(4, 5)


@pytest.mark.parametrize(
    "engine", ["xla", "spmd", "spmd-fsdp", "fsdp", "fsdp-flattened", "fsdp-dim0"]
)
def test_neither_saving_nor_resuming_changes_a_loss(on_xla, run, engine):
    unbroken, with_saves, fresh, again = on_xla(save_and_resume, Setup(engine, 1, dropout=0.3), run)
    assert with_saves == unbroken
    assert fresh == again == unbroken[3:]


def save_before_the_sync(setup, run):
    import torch_xla

    def train(save):
        training, losses = xla_training(setup, seed=1), []
        with training.checkpointer(run) as checkpoints:
            for step in range(1, 4):
                loss = training.step(step, sync=False)
                if save:
                    checkpoints.save(step)
                torch_xla.sync(wait=True)
                losses.append(loss.item())
        return losses, training.full_state().weights

    return train(save=False), train(save=True)


@pytest.mark.parametrize("engine", ["xla", "spmd"])
def test_a_save_holds_the_step_that_is_still_pending(on_xla, run, tmp_path, engine):
    (unbroken, _), (with_saves, weights) = on_xla(
        save_before_the_sync, Setup(engine, 1, dropout=0.3), run
    )
    assert with_saves == pytest.approx(unbroken, rel=1e-5)  # the step compiles in two parts
    command("consolidate", run, tmp_path / "out")
    assert_same(exported(tmp_path / "out"), weights)


def shardings_and_transfers(setup, run):
    from torch_xla.debug import metrics

    saved = xla_training(setup, seed=1)
    saved.steps(1, 2)
    with saved.checkpointer(run) as checkpoints:
        metrics.clear_all()
        checkpoints.save(2)
        transfers = metrics.metric_data("TransferFromDeviceTime")[0]
        compiled = metrics.metric_data("CompileTime")
    resumed = xla_training(setup, seed=2)
    before = resumed.shardings()
    with resumed.checkpointer(run) as checkpoints:
        checkpoints.restore()
    return (
        before,
        resumed.shardings(),
        saved.full_state(),
        resumed.full_state(),
        transfers,
        compiled,
    )


def test_a_restore_keeps_the_sharding(on_xla, run):
    before, after, saved, restored, transfers, compiled = on_xla(
        shardings_and_transfers, Setup("spmd", 1), run
    )
    assert_same(restored.weights, saved.weights)
    assert_same(restored.optimizer, saved.optimizer)
    marked = {name: spec for name, spec in before.items() if "devices" in spec}
    assert len(marked) == 7 and any("last_tile_dim_replicate" in s for s in marked.values())
    for name, spec in marked.items():
        assert after[name] == after.get(f"{name}/exp_avg", spec) == spec
    assert after["blocks.0.norm.weight"] == before["blocks.0.norm.weight"] == "{replicated}"
    assert transfers <= 2, "one for the sharded tensors, and one for the others"
    assert compiled is None


def adapter_and_plain_copy(setup, run, out):
    training = xla_training(setup, seed=1)
    with training.checkpointer(run) as checkpoints:
        for step in (1, 2):
            training.step(step)
            folder = checkpoints.save(step).wait()
    plain = setup.plain_model(seed=3).eval()
    plain.load_state_dict(training.full_state().weights)
    plain.save_pretrained(out)
    return Path(folder)


@pytest.mark.parametrize(
    ("engine", "method"), [("xla", "p-tuning"), ("spmd", "prompt"), ("spmd", "lora")]
)
def test_the_adapter_is_what_peft_saves_from_the_cpu(on_xla, run, tmp_path, engine, method):
    folder = on_xla(
        adapter_and_plain_copy, Setup(engine, 1, model="llama", peft=method), run, tmp_path
    )
    assert_same(*(load_file(each / "adapter_model.safetensors") for each in (folder, tmp_path)))


def two_masters(setup, run, out):
    import torch_xla.core.xla_model as xm

    training, written, write = xla_training(setup, seed=1), [], LocalPath.write
    spy = patch.object(LocalPath, "write", lambda *c: written.append(c[0].name) or write(*c))
    with spy, training.checkpointer(run) as checkpoints:
        training.step(1)
        checkpoints.save(1, export=out)
    return xm.is_master_ordinal(local=False), written.count("adapter_model.safetensors")


def test_our_own_ranks_decide_who_writes(on_ranks, run, tmp_path):
    setup = Setup("xla", 2, model="llama", peft="prompt")
    assert on_ranks(2, two_masters, setup, run, tmp_path / "out") == [(True, 2), (True, 0)]


def shard_with_fsdp(engine, run, foreign):
    """XLA's collectives do nothing across CPU processes, so these ranks shard but cannot train."""
    import torch_xla.core.xla_model as xm
    from on_xla import fsdp, to_device

    rank, size = dist.get_rank(), dist.get_world_size()

    def build(seed):
        return fsdp(to_device(Setup("xla").plain_model(seed)), engine, rank, size)

    saved, loaded = build(1), build(2)
    with orchestrator.Checkpointer(run, saved) as checkpoints:
        checkpoints.save(1)
    with orchestrator.Checkpointer(run, loaded) as checkpoints:
        checkpoints.restore()
    assert_same(*([p.detach().cpu() for p in model.parameters()] for model in (loaded, saved)))
    state = {"model": saved.state_dict(), "shard_metadata": saved.get_shard_metadata()}
    xm.save(state, f"{foreign}/final_rank-{rank:08}-of-{size:08}.pth", master_only=False)
    return orchestrator.count_parameters(saved).total


@pytest.mark.parametrize("engine", ["fsdp", "fsdp-flattened", "fsdp-dim0"])
def test_fsdp_shards_of_ours_and_of_torch_xla_consolidate(on_ranks, run, tmp_path, engine):
    (foreign := tmp_path / "foreign").mkdir()
    counts = on_ranks(2, shard_with_fsdp, engine, run, foreign)
    plain = Setup("xla").plain_model(1)
    assert counts == [sum(p.numel() for p in plain.parameters())] * 2
    weights = dict(plain.state_dict())
    assert command("consolidate", run, tmp_path / "ours").exit_code == 0
    assert_same(exported(tmp_path / "ours"), weights)
    del weights["head.weight"]  # torch_xla's files keep no record of a tie
    assert command("consolidate", foreign, tmp_path / "theirs").exit_code == 0
    assert_same(exported(tmp_path / "theirs"), weights)


def write_spmd_dcp(setup, folder):
    import torch.distributed.checkpoint as dcp
    from torch_xla.experimental.distributed_checkpoint import SPMDSavePlanner

    training = xla_training(setup, seed=1)
    training.step(1)
    dcp.save(
        {"model": training.model.state_dict()}, checkpoint_id=folder, planner=SPMDSavePlanner()
    )
    return training.full_state().weights


def test_spmds_own_dcp_checkpoint_consolidates(on_xla, tmp_path):
    weights = on_xla(write_spmd_dcp, Setup("spmd-fsdp", 1), tmp_path / "dcp")
    assert command("consolidate", tmp_path / "dcp", tmp_path / "out").exit_code == 0
    assert_same(exported(tmp_path / "out"), weights)


def test_tensors_that_spmds_own_planner_loses_are_named(on_xla, tmp_path):
    on_xla(write_spmd_dcp, Setup("spmd", 1), tmp_path / "dcp")
    assert_refused(command("consolidate", tmp_path / "dcp", tmp_path / "out"), "blocks.0.up.weight")


def cross(setup, source, run):
    """Resume from `source` if there is one, and save two steps later."""
    training = xla_training(setup, seed=4)
    with warnings.catch_warnings(action="ignore"), training.checkpointer(run) as checkpoints:
        done = checkpoints.restore(source)
        restored, losses = training.full_state(), training.steps(done + 1, done + 2)
        checkpoints.save(done + 2)
        return restored, losses, training.full_state(), training.steps(done + 3, done + 4)


def test_a_run_crosses_to_the_other_environment_and_back(on_xla, tmp_path):
    _, _, saved, later = on_xla(cross, Setup("spmd", 1), None, tmp_path / "spmd")
    script = [ROOT / ".venv/bin/python", ROOT / "tests/engines/xla/other_environment.py", tmp_path]
    subprocess.run(script, check=True)
    for engine, results in pickle.loads((tmp_path / "results").read_bytes()).items():
        restored, losses, saved_there, later_there = results
        assert_same(restored.weights | restored.optimizer, saved.weights | saved.optimizer)
        assert losses == pytest.approx(later, rel=1e-4)
        back, losses, *_ = on_xla(
            cross, Setup("spmd", 1), tmp_path / engine, tmp_path / f"{engine}-back"
        )
        assert_same(back.weights | back.optimizer, saved_there.weights | saved_there.optimizer)
        assert losses == pytest.approx(later_there, rel=1e-4)


def train_with_the_trainer(setup, run):
    import transformers
    from training import VOCABULARY

    from orchestrator.hf import ManagedSaves

    class Managed(ManagedSaves, transformers.Trainer):
        pass

    tokens = torch.randint(3, VOCABULARY, (16, 6), generator=torch.Generator().manual_seed(0))

    def train(kind, seed, resume=None):
        options = {"max_steps": 4, "save_steps": 2 if kind is Managed else 99, "logging_steps": 1}
        options |= {"save_strategy": "steps" if kind is Managed else "no", "learning_rate": 0.02}
        arguments = transformers.TrainingArguments(
            str(run), per_device_train_batch_size=2, optim="adamw_torch", **options
        )
        data = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = kind(model=setup.plain_model(seed), args=arguments, train_dataset=data)
        trainer.train(resume_from_checkpoint=resume)
        assert next(trainer.model.parameters()).device.type == "xla"
        return trainer, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    _, stock = train(transformers.Trainer, 1)
    _, managed = train(Managed, 1)
    trainer, resumed = train(Managed, 2, str(run / "checkpoint-2"))
    trainer.save_model(str(run / "adapter"))
    return stock, managed, resumed


def test_the_trainer(run):
    setup = Setup("xla", 1, model="llama", peft="prompt")
    ((stock, managed, resumed),) = orchestrator.launch(train_with_the_trainer, setup, run)
    assert stock == managed == resumed
    assert steps_of(run) == [2, 4]  # `checkpoint-4` is replaced, as by the stock Trainer
    last = Path(listed(run)[-1]["path"])
    assert_same(*(load_file(f / "adapter_model.safetensors") for f in (run / "adapter", last)))


def test_the_tpu_example_resumes_on_another_number_of_chips(tmp_path):
    def losses(run, steps, chips):
        call = [sys.executable, ROOT / "examples/tpu_spmd.py", tmp_path / run, f"--steps={steps}"]
        output = subprocess.check_output(
            call, env=os.environ | {"CPU_NUM_DEVICES": chips}, text=True
        )
        return [float(loss) for loss in re.findall("loss (.+)", output)]

    unbroken = losses("unbroken", 6, "4")
    assert losses("run", 3, "4") + losses("run", 6, "2") == pytest.approx(unbroken, rel=1e-4)
    assert len(unbroken) == 6 and unbroken[-1] < unbroken[0]
