"""Adapters under sharding, against what PEFT itself saves from an unsharded copy."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, command
from peft import PeftModel
from safetensors.torch import load_file
from traffic import Traffic
from training import Setup, Training, adapted, restore_and_train, transformer
from transformers import LlamaForCausalLM

from orchestrator import Checkpointer, list_checkpoints
from orchestrator.save import exchange

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

METHODS = [
    "prompt",
    "p-tuning",
    "p-lstm",
    "prefix",
    "lora",
    "lora+head",
    "two-loras",
    "dora",
    "ia3",
]


def adapters_in(folder):
    found = {}
    for file in Path(folder).rglob("adapter_model.safetensors"):
        config = json.loads(file.with_name("adapter_config.json").read_text())
        config = {name: sorted(v) if isinstance(v, list) else v for name, v in config.items()}
        found[file.relative_to(folder)] = (load_file(file), config)
    return found


def assert_same_adapters(actual, expected):
    actual, expected = adapters_in(actual), adapters_in(expected)
    assert actual.keys() == expected.keys() != set()
    for name, (tensors, config) in expected.items():
        assert_same(actual[name][0], tensors)
        assert actual[name][1] == config


def save_export_and_train_on(setup, run, out):
    training = Training(setup, seed=1)
    training.steps(1, 2)
    with training.checkpointer(run) as checkpoints:
        folder = checkpoints.save(2).wait()
        checkpoints.export(out)
        return folder, training.full_state().weights, training.steps(3, 4)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2", "fsdp1"])
@pytest.mark.parametrize("method", METHODS)
def test_the_adapter_is_what_peft_saves_and_the_run_resumes(
    on_ranks, run, tmp_path, engine, method
):
    setup = Setup(engine, model="llama", peft=method)
    (folder, weights, losses), _ = on_ranks(
        2, save_export_and_train_on, setup, run, tmp_path / "live"
    )
    plain = setup.plain_model(seed=2).eval()
    plain.load_state_dict(weights)
    plain.save_pretrained(tmp_path / "stock")
    assert command("consolidate", run, tmp_path / "offline").exit_code == 0
    for ours in (folder, tmp_path / "live", tmp_path / "offline"):
        assert_same_adapters(ours, tmp_path / "stock")
    PeftModel.from_pretrained(transformer("llama"), folder)
    assert on_ranks(2, restore_and_train, setup, run)[0][1] == losses


def count_received_bytes(setup, folder, mains):
    training, rank = Training(setup, seed=1), dist.get_rank()
    training.steps(1, 1)
    with training.checkpointer(folder) as checkpoints:
        checkpoints.save(1).wait()
        with Traffic() as traffic:
            path = checkpoints.save(2).wait()
    # With node-local disks there are several main ranks.
    messages = exchange.send_to(mains, np.full([2, 1, 5001][rank], rank, np.uint8), [])
    return traffic.received, path, training.full_state().weights, [m.tolist() for m in messages]


@pytest.mark.parametrize("method", ["lora+head", "p-tuning"])
def test_only_main_ranks_receive_the_adapter(on_ranks, run, tmp_path, method):
    """On three ranks, a matrix of two rows has an empty shard."""
    setup = Setup("fsdp2", 3, model="llama", peft=method)
    received, paths, weights, messages = zip(
        *on_ranks(3, count_received_bytes, setup, run, [0, 2]), strict=True
    )
    plain = setup.plain_model(seed=2).eval()
    plain.load_state_dict(weights[0])
    plain.save_pretrained(tmp_path / "stock")
    assert_same_adapters(paths[0], tmp_path / "stock")
    size, sizes = sum(p.nbytes for p in plain.parameters() if p.requires_grad), 3 * 8
    if method == "lora+head":
        assert size / 2 < received[0] < size + 2048
        assert received[1:] == (sizes, sizes)
    else:
        assert size < received[1] == received[2] < size + 1024
    whole = [[0] * 2, [1], [2] * 5001]
    assert messages == (whole, [], whole)


def save_with_a_nan_on_the_last_rank(setup, run):
    training = Training(setup, seed=1)
    if dist.get_rank() == 1:
        weight = next(p for name, p in training.model.named_parameters() if "lora_B" in name)
        weight.detach().to_local().fill_(torch.nan)
    with training.checkpointer(run) as checkpoints:
        checkpoints.save(1)


def test_a_nan_in_another_ranks_piece_of_the_adapter_is_found(on_ranks, run):
    on_ranks(2, save_with_a_nan_on_the_last_rank, Setup("fsdp2", model="llama", peft="lora"), run)
    (commit,) = list_checkpoints(run)
    assert not commit.is_finite


@pytest.mark.parametrize("method", ["lora", "lora+embedding"])
def test_changed_embeddings_go_into_the_adapter(run, tmp_path, method):
    transformer("llama").save_pretrained(tmp_path / "base")
    base = LlamaForCausalLM.from_pretrained(tmp_path / "base")
    if method == "lora":
        base.resize_token_embeddings(30)
    model = adapted(base, method)
    with Checkpointer(run, model) as checkpoints:
        checkpoints.export(tmp_path / "out")
    model.save_pretrained(tmp_path / "stock")
    assert_same_adapters(tmp_path / "out", tmp_path / "stock")
    assert any(
        "embed_tokens" in name for name in load_file(tmp_path / "out/adapter_model.safetensors")
    )


def test_saving_leaves_modes_and_rng_as_they_were(run):
    model = adapted(transformer("llama"), "p-lstm").train()
    rng = torch.get_rng_state()
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
    assert all(module.training for module in model.modules())
    assert not model.peft_config["default"].inference_mode
    assert_same(torch.get_rng_state(), rng)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=torch.arange(3, 9)[None]).logits


@pytest.mark.parametrize("method", ["lora", "dora", "ia3"])
@pytest.mark.parametrize("merged", [(True, False), (False, True), (True, True)], ids=str)
def test_a_merged_adapter_is_applied_once(run, method, merged):
    saved, loaded = (Setup("plain", model="llama", peft=method).plain_model(s) for s in (1, 2))
    expected = logits(saved)
    for model, is_merged in zip((saved, loaded), merged, strict=True):
        if is_merged:
            model.merge_adapter()
    with Checkpointer(run, saved) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, loaded) as checkpoints:
        checkpoints.restore()
    assert_same(logits(loaded), logits(saved))
    loaded.unmerge_adapter()
    torch.testing.assert_close(logits(loaded), expected)


def save_one_layer_of_two(run, out):
    model = Setup("plain", model="llama", peft="lora").plain_model(1)
    model.base_model.model.model.layers[1 - torch.distributed.get_rank()] = torch.nn.Identity()
    with Checkpointer(run, model) as checkpoints:
        folder = checkpoints.save(1).wait()
        checkpoints.export(out)
    return folder


def test_the_adapter_has_the_layers_of_all_ranks(on_ranks, run, tmp_path):
    folder, _ = on_ranks(2, save_one_layer_of_two, run, tmp_path / "live")
    whole, loaded = (Setup("plain", model="llama", peft="lora").plain_model(s) for s in (1, 2))
    whole.save_pretrained(tmp_path / "stock")
    for ours in (folder, tmp_path / "live"):
        assert_same_adapters(ours, tmp_path / "stock")
    with Checkpointer(run, loaded) as checkpoints:
        checkpoints.restore()
    assert_same(loaded.state_dict(), whole.state_dict())
    assert command("consolidate", run, tmp_path / "merged", "--merge-adapter").exit_code == 0
    merged = LlamaForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), logits(whole))
