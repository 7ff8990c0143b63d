"""`consolidate --base`, against PEFT's own merge and the live model."""

from functools import cache

import peft
import pytest
import torch
from helpers import assert_refused, assert_same, command, consolidate, contents, exported
from splits import tokens
from training import Net, adapted, transformer
from transformers import AutoModelForCausalLM

from orchestrator import Checkpointer


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    """Gives the folder of a base model. Each is written once, so no test may change it."""

    @cache
    def write(kind, seed=1):
        torch.manual_seed(seed)
        transformer(kind).save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder

    return write


def save(run, model, **options):
    with Checkpointer(run, model, **{"save_frozen": False} | options) as checkpoints:
        checkpoints.save(1)


@pytest.mark.parametrize("source", ["run", "adapter"])
@pytest.mark.parametrize(
    ("kind", "method"),
    [("llama", "dora"), ("llama", "lora+head"), ("gpt2", "lora"), ("mixtral", "lora")],
)
def test_the_merge_is_that_of_peft(base_of, tmp_path, source, kind, method):
    """GPT-2 has a tie, and Mixtral other names on disk."""
    base = base_of(kind)
    torch.manual_seed(1)
    model = adapted(AutoModelForCausalLM.from_pretrained(base), method)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += torch.randn_like(parameter) / 10
    save(tmp_path / "run", model)
    model.save_pretrained(tmp_path / "adapter")
    said = consolidate(tmp_path / source, tmp_path / "ours", "--merge-adapter", "--base", base)
    assert ("only the names and shapes" in said) == (source == "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "theirs")
    assert contents(tmp_path / "ours").keys() == contents(tmp_path / "theirs").keys()
    torch.testing.assert_close(exported(tmp_path / "ours"), exported(tmp_path / "theirs"))


@pytest.mark.parametrize("source", ["run", "adapter"])
def test_a_grown_vocabulary_and_an_adapter_on_a_tie(base_of, tmp_path, source):
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base := base_of("gpt2"))
    model.resize_token_embeddings(30)
    config = peft.LoraConfig(target_modules=["c_attn", "lm_head"], init_lora_weights=False)
    save(tmp_path / "run", model := peft.get_peft_model(model, config).eval())
    model.save_pretrained(tmp_path / "adapter")
    consolidate(tmp_path / source, tmp_path / "ours", "--merge-adapter", "--base", base)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(merged(tokens(0)).logits, model(tokens(0)).logits)


def test_a_base_that_was_loaded_in_another_dtype(base_of, run, tmp_path):
    base = base_of("llama")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    model.model.requires_grad_(False)
    save(run, model)
    consolidate(run, tmp_path / "ours", "--base", base)
    assert_same(exported(tmp_path / "ours"), model.state_dict())


def test_a_model_without_a_library_takes_an_earlier_checkpoint_as_its_base(run, tmp_path):
    (model := Net(0.0)).embed.requires_grad_(False)
    save(tmp_path / "base", model, save_frozen=True)
    model.six.data += 1
    save(run, model)
    consolidate(run, tmp_path / "ours", "--base", tmp_path / "base")
    assert_same(exported(tmp_path / "ours"), model.state_dict())


def test_what_cannot_be_completed_says_why(base_of, run, tmp_path):
    base, out = base_of("llama"), tmp_path / "out"
    save(run, model := adapted(AutoModelForCausalLM.from_pretrained(base), "lora"))
    save(tmp_path / "whole", model, save_frozen=True)
    model.save_pretrained(adapter := tmp_path / "adapter")
    retrained, gpt2 = base_of("llama", 2), base_of("gpt2")
    before, merge = contents(base), "--merge-adapter"
    for arguments, words in [
        ((run, out, merge), "with --base"),
        ((adapter, out, merge), "with --base"),
        ((run, out, "--base", base), "add --merge-adapter"),
        ((run, out, merge, "--base", retrained), "other values in 'lm_head.weight'"),
        ((run, out, merge, "--base", gpt2), "the base lacks"),
        ((adapter, out, merge, "--base", gpt2), "cannot use --base"),
        ((run, out, merge, "--base", tmp_path / "nowhere"), "nowhere"),
        ((tmp_path / "whole", out, merge, "--base", base), "leave out --base"),
        ((run, base, merge, "--base", base), "Name another folder"),
    ]:
        assert_refused(command("consolidate", *arguments), words)
    assert not out.exists() and contents(base) == before
