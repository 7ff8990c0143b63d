"""The plug-in under verl's own trainer, workers and engines. verl's checkpoints are the oracle."""

import os
import subprocess
import sys
from unittest.mock import patch

import fsspec
import pytest
import seaweedfs
import verl_rig
from helpers import assert_same, consolidate, exported

import orchestrator

pytestmark = pytest.mark.slow

ENGINE = "actor_rollout_ref.actor.strategy="
# What must not change when a run is resumed: the prompts, and the rates.
POSITION = ("prompt_length/mean", "actor/lr", "critic/lr")


def train(work, *overrides, **options):
    result = verl_rig.train(work, "trainer.save_freq=2", *overrides, **options)
    assert result.returncode == 0, result.stdout[-6000:]
    assert "also holds" not in result.stdout
    return verl_rig.metrics(work)[-1]


def steps_in(run):
    return [each.step for each in orchestrator.list_checkpoints(run)]


def assert_like_verls(run, folder, models=("actor", "critic")):
    for name in models:
        ours, theirs = orchestrator.read(run, name), orchestrator.read(folder / name)
        assert_same(dict(ours), dict(theirs))


def positions(metrics):
    return {step: [own.get(name) for name in POSITION] for step, own in metrics.items()}


@pytest.mark.ray
def test_a_run_goes_on_from_verls_own_checkpoint_and_then_on_three_ranks(tmp_path):
    run, folder = tmp_path / "checkpoints", tmp_path / "checkpoints/global_step_4"
    unbroken = train(tmp_path, "trainer.total_training_steps=6", plugin=False)
    (run / "latest_checkpointed_iteration.txt").write_text("2")
    keep = "trainer.max_actor_ckpt_to_keep=1", "trainer.max_critic_ckpt_to_keep=1"
    assert [*train(tmp_path, *keep)] == [3, 4]
    assert_like_verls(run, folder)

    resumed = train(tmp_path, *keep, "trainer.total_training_steps=6", "trainer.n_gpus_per_node=3")
    assert positions(resumed) == {step: positions(unbroken)[step] for step in (5, 6)}
    assert resumed[5]["critic/score/mean"] == unbroken[5]["critic/score/mean"]
    for name in ("critic/vf_loss", "actor/entropy"):  # step 6 shows the optimizers' moments too
        assert resumed[6][name] == pytest.approx(unbroken[6][name], rel=0.02)
    assert steps_in(run) == [6] and folder.is_dir()

    consolidate(run, tmp_path / "model-out", "--select", "actor")
    assert exported(tmp_path / "model-out").keys() == exported(tmp_path / "model").keys()
    assert (tmp_path / "model-out/tokenizer.json").is_file()


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with seaweedfs.serving(tmp_path_factory.mktemp("s3")) as port, patch.dict(os.environ):
        seaweedfs.point_clients_at(port)
        fsspec.filesystem("s3", skip_instance_cache=True).mkdir("tests")
        yield "s3://tests"


@pytest.mark.release
@pytest.mark.parametrize(
    "overrides",
    [
        [f"{ENGINE}fsdp", "algorithm.use_kl_in_reward=True"],
        [
            "algorithm.adv_estimator=grpo",
            "actor_rollout_ref.rollout.n=2",
            "actor_rollout_ref.actor.fsdp_config.param_offload=True",
            "actor_rollout_ref.actor.fsdp_config.optimizer_offload=True",
        ],
    ],
    ids=["fsdp1", "grpo"],
)
@pytest.mark.ray
def test_a_run_on_s3_resumes_exactly_and_on_three_ranks(tmp_path, bucket, overrides):
    train(tmp_path, *overrides, plugin=False)
    run = f"{bucket}/{tmp_path.name}"
    overrides = [*overrides, f"trainer.default_local_dir={run}"]
    train(tmp_path, *overrides, "trainer.total_training_steps=2")
    assert [*train(tmp_path, *overrides)] == [3, 4]
    models = ["actor"] if "grpo" in overrides[0] else ["actor", "critic"]
    assert_like_verls(run, tmp_path / "checkpoints/global_step_4", models)
    wider = "trainer.n_gpus_per_node=3", "trainer.total_training_steps=5"
    assert [*train(tmp_path, *overrides, *wider)] == [5]
    assert steps_in(run) == [2, 4, 5]


REFUSALS = """
import pytest, verl, verl.trainer.config as folder
from hydra import compose, initialize_config_dir
from verl.trainer.ppo.v1 import get_trainer_cls
from orchestrator import CheckpointError

for override, words in [
    ("model_engine=megatron", "strategy is 'megatron', and the plug-in covers only fsdp"),
    ("critic.strategy=veomni", "critic.strategy is 'veomni'"),
    ("trainer.default_hdfs_dir=hdfs://runs", "writes to one place"),
    ("critic.checkpoint.save_contents=[model]", "always holds the whole state"),
    ("trainer.resume_mode=resume_path", "needs trainer.resume_from_path"),
]:
    with initialize_config_dir(folder.__path__[0], version_base=None):
        config = compose("ppo_trainer", [override])
    with pytest.raises(CheckpointError, match=words):
        get_trainer_cls("orchestrator")(config)

from verl.trainer.ppo.ray_trainer import RayPPOTrainer

legacy = {"tokenizer": None, "role_worker_mapping": {}, "resource_pool_manager": None}
with pytest.raises(AssertionError, match="role_worker_mapping"):  # verl's own check is reached
    RayPPOTrainer(config=config, **legacy)
config.trainer.v1.trainer_mode = "orchestrator"
with pytest.raises(CheckpointError, match="Set trainer.use_v1=True"):
    RayPPOTrainer(config=config, **legacy)

from orchestrator.verl.settings import options_of

for actors, critics, kept in [(None, 1, None), (2, None, 2), (2, 3, 3)]:
    config.trainer.max_actor_ckpt_to_keep, config.trainer.max_critic_ckpt_to_keep = actors, critics
    assert options_of(config, has_critic=True)["keep_last"] == kept
"""


def test_other_engines_and_settings_are_refused_before_any_worker_starts(monkeypatch):
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "orchestrator.verl")
    result = subprocess.run([sys.executable, "-c", REFUSALS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
