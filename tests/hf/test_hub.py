"""`hub_strategy`, with the real client and a local stand-in for the Hub."""

import huggingface_hub
import pytest
import transformers
from helpers import assert_same, exported
from hub_server import PUSHING, serving_hub
from mounts import mounted
from trainers import LONE, Managed, train

from orchestrator import list_checkpoints


@pytest.fixture
def hub(tmp_path, monkeypatch):
    real = huggingface_hub.constants.ENDPOINT
    with serving_hub(tmp_path / "hub") as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        # On the class, since clients that were made earlier have an endpoint of their own.
        endpoint = property(lambda api: server.url, lambda api, _: vars(api).update(endpoint=real))
        monkeypatch.setattr(huggingface_hub.HfApi, "endpoint", endpoint, raising=False)
        yield server.folder


@pytest.mark.parametrize(
    ("strategy", "folders"),
    [
        ("every_save", set()),
        ("checkpoint", {"last-checkpoint"}),
        ("all_checkpoints", {"checkpoint-4", "checkpoint-8"}),
    ],
)
def test_the_hub_gets_the_model_and_checkpoints_that_resume(hub, run, tmp_path, strategy, folders):
    options = PUSHING | {"hub_strategy": strategy, "hub_always_push": True}
    losses = train(Managed, LONE, run, save_steps=4, **options)
    assert {path.name for path in hub.iterdir() if path.is_dir()} == folders
    assert_same(exported(hub), exported(run / "checkpoint-8"))
    transformers.AutoModelForCausalLM.from_pretrained(hub)
    for folder in folders:
        assert len(list((hub / folder).glob("*/manifest.json"))) == 1
        assert train(Managed, LONE, tmp_path / folder, seed=2, resume=str(hub / folder)) == losses


@pytest.mark.slow
def test_pushes_from_a_mount_that_cannot_overwrite(hub, tmp_path):
    with mounted("Mountpoint", tmp_path) as (host, *_):
        train(Managed, LONE, host / "run", max_steps=4, hub_always_push=True, **PUSHING)
        assert_same(exported(hub), exported(host / "run/checkpoint-4"))


def test_only_the_first_rank_pushes(hub, run):
    class OnAnotherRank(Managed):
        def is_world_process_zero(self):
            return False

    train(OnAnotherRank, LONE, run, max_steps=2, **PUSHING)
    assert not hub.exists()


def test_a_push_does_not_fail_a_run_in_an_object_store(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the Trainer takes the URL for a relative path, and makes that
    run = f"memory://{tmp_path.name}/run"
    train(Managed, LONE, run, max_steps=4, **PUSHING)
    assert [commit.step for commit in list_checkpoints(run)] == [2, 4]
