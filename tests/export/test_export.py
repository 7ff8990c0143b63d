"""Exports, judged by what transformers and PEFT make of them."""

import json
import os

import pytest
import torch
import transformers
from helpers import assert_same, command, contents, exported, fill, filled, value_of
from tokenizers import Tokenizer, models
from training import VOCABULARY, Setup, Training, adapted, transformer

from orchestrator import Checkpointer, CheckpointError

TOKENS = torch.arange(3, 9).unsqueeze(0)


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, labels=TOKENS).logits


def load(like, folder):
    model, report = type(like).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def tokenizer():
    words = models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def export_sharded(setup, run, out):
    training = Training(setup, seed=1)
    training.module.generation_config.max_length = 77
    with training.checkpointer(run, tokenizer=tokenizer()) as checkpoints:
        checkpoints.save(1)
        checkpoints.export(out, max_shard_size="4KB")


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "mixtral"])
def test_an_export_is_what_save_pretrained_writes(on_ranks, run, tmp_path, kind, engine):
    setup = Setup(engine, model=kind)
    on_ranks(2, export_sharded, setup, run, tmp_path / "live")
    assert command("consolidate", run, tmp_path / "offline").exit_code == 0
    plain = setup.plain_model(seed=1)
    plain.save_pretrained(tmp_path / "stock")
    for folder in (tmp_path / "live", tmp_path / "offline"):
        assert_same(exported(folder), exported(tmp_path / "stock"))
        assert (folder / "config.json").read_text() == (tmp_path / "stock/config.json").read_text()
        loaded = load(plain, folder)
        assert_same(logits(loaded), logits(plain))
        assert loaded.generation_config.max_length == 77
        assert transformers.AutoTokenizer.from_pretrained(folder).get_vocab()["w5"] == 5
    assert len(list((tmp_path / "live").glob("model-*"))) > 1


def test_a_cast_reaches_the_weights_and_the_config(run, tmp_path):
    model = transformer("llama")
    with Checkpointer(run, model) as checkpoints:
        checkpoints.export(tmp_path / "out", dtype=torch.bfloat16)
    assert_same(load(model, tmp_path / "out").state_dict(), model.bfloat16().state_dict())


def export_after_a_step(setup, run, out):
    training = Training(setup, seed=1)
    training.step(1)
    with training.checkpointer(run) as checkpoints:
        checkpoints.save(1, export=out)
    return training.full_state().weights


def test_bf16_training_exports_bf16_and_consolidates_its_masters(on_ranks, run, tmp_path):
    masters, _ = on_ranks(2, export_after_a_step, Setup("zero3+bf16"), run, tmp_path / "live")
    assert_same(exported(tmp_path / "live")["six"], masters["six"].bfloat16())
    command("consolidate", run, tmp_path / "offline")
    assert_same(exported(tmp_path / "offline"), masters)


@pytest.mark.parametrize("sizes", [("1GB", "4KB"), ("4KB", "1GB"), ("4KB", "9KB")])
def test_exporting_again_replaces_weights_and_nothing_else(run, tmp_path, sizes):
    out, model = tmp_path / "out", transformer("llama")
    fill(model, 1).save_pretrained(out, max_shard_size=sizes[0])
    bystanders = [
        "README.md",
        "model.fp16.safetensors",
        "model.fp16-00001-of-00002.safetensors",
        "model-00001-of-00002.safetensors.bak",
        "my_model-00001-of-00002.safetensors",
        "optimizer.safetensors",
        "old/model.safetensors",
    ]
    (out / "old").mkdir()
    for name in bystanders:
        (out / name).write_text("mine")
    with Checkpointer(run, fill(model, 2)) as checkpoints:
        checkpoints.export(out, max_shard_size=sizes[1])
        checkpoints.export(tmp_path / "fresh", max_shard_size=sizes[1])
    assert value_of(load(model, out).parameters()) == 2
    expected = {str(name): data for name, data in contents(tmp_path / "fresh").items()}
    assert {str(name): data for name, data in contents(out).items()} == expected | dict.fromkeys(
        bystanders, b"mine"
    )
    assert sorted(os.listdir(tmp_path)) == ["fresh", "out", "run"]


def test_an_adapter_never_replaces_a_base_model(run, tmp_path):
    transformer("llama").save_pretrained(tmp_path / "base")
    before = contents(tmp_path / "base")
    with Checkpointer(run, adapted(transformer("llama"), "lora")) as checkpoints:
        checkpoints.export(tmp_path / "base")
    assert before.items() < contents(tmp_path / "base").items()


def test_an_adapter_never_replaces_the_export_that_it_was_trained_on(run, tmp_path):
    with Checkpointer(run, model := transformer("llama")) as checkpoints:
        checkpoints.export(tmp_path / "out")
    before = contents(tmp_path / "out")
    with Checkpointer(run, adapted(model, "lora")) as checkpoints:
        checkpoints.export(tmp_path / "out")
    assert before.items() < contents(tmp_path / "out").items()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("engine", ["zero3", "fsdp2", "fsdp1"])
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("gpt2", "lora"),
        ("gpt2", "lora+head"),
        ("llama", "lora+embedding"),
        ("mixtral", "two-loras"),
    ],
)
def test_a_merged_export_has_the_logits_of_base_plus_adapter(
    on_ranks, run, tmp_path, engine, kind, method
):
    setup = Setup(engine, model=kind, peft=method)
    weights, _ = on_ranks(2, merge_after_a_step, setup, run, tmp_path / "out")
    plain = setup.plain_model(seed=1)
    plain.load_state_dict(weights)
    merged = load(plain.get_base_model(), tmp_path / "out")
    torch.testing.assert_close(logits(merged), logits(plain))
    with plain.disable_adapter():
        assert not torch.allclose(logits(merged), logits(plain), atol=1e-3)


def merge_after_a_step(setup, run, out):
    training = Training(setup, seed=1)
    training.step(1)
    with training.checkpointer(run) as checkpoints:
        checkpoints.export(out, merge=True)
    return training.full_state().weights


@pytest.mark.parametrize(
    ("method", "words"), [(None, "no LoRA"), ("prompt", "not LoRA"), ("ia3", "not LoRA")]
)
def test_what_cannot_be_merged_is_refused_at_the_call(run, tmp_path, method, words):
    model = adapted(transformer("llama"), method) if method else transformer("llama")
    with Checkpointer(run, model) as checkpoints, pytest.raises(CheckpointError, match=words):
        checkpoints.export(tmp_path / "out", merge=True)


def test_an_export_never_lands_in_a_checkpoint(run):
    with Checkpointer(run, filled(1)) as checkpoints:
        folder = checkpoints.save(1).wait()
        before = contents(folder)
        with pytest.raises(CheckpointError, match="is a checkpoint"):
            checkpoints.export(folder).wait()
    assert contents(folder) == before
    assert json.loads(command("list", run, "--json").stdout)[0]["step"] == 1
