"""An export costs its destination no good weights: it replaces the like, or it is refused."""

import json
import math
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers import (
    assert_same,
    command,
    consolidate,
    contents,
    exported,
    fill,
    filled,
    on_threads,
    value_of,
    warm_start,
)
from safetensors.torch import load_file, save_file
from torch import nn
from training import adapted, transformer

from orchestrator import Checkpointer, CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore:.*has diverged", "ignore::UserWarning")


def export(model, out, **options):
    with Checkpointer(out.parent / "unused-run", model) as checkpoints:
        checkpoints.export(out, **options).wait()


@contextmanager
def untouched(folder):
    before = contents(folder)
    yield
    assert contents(folder) == before
    assert not list(folder.parent.glob(".orchestrator-export-*"))


@contextmanager
def refused(folder, words):
    with untouched(folder), pytest.raises(CheckpointError, match=words):
        yield


def assert_fails(folder, words, *arguments):
    with untouched(folder):
        result = command(*arguments)
    assert result.exit_code == 1 and words in result.stderr, result.output


class WritesItself(nn.Linear):
    def __init__(self, file):
        super().__init__(2, 2)
        self.file = file

    def save_pretrained(self, folder):
        path, state = Path(folder) / self.file, self.state_dict()
        if path.suffix == ".json":
            path.write_text(json.dumps({name: tensor.tolist() for name, tensor in state.items()}))
        else:
            (save_file if path.suffix == ".safetensors" else torch.save)(state, path)


KINDS = {
    "plain": (lambda: filled(1), {}),
    "sharded": (lambda: filled(1), {"max_shard_size": 300}),
    "cast": (lambda: filled(1), {"dtype": "bf16"}),
    "adapter": (lambda: adapted(transformer("llama"), "lora"), {}),
    "merged": (lambda: adapted(transformer("llama"), "lora"), {"merge": True}),
    "own safetensors": (lambda: WritesItself("mine.safetensors"), {}),
    "own pickle": (lambda: WritesItself("pytorch_model.bin"), {}),
    "own format": (lambda: WritesItself("weights.json"), {}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_values_that_are_not_finite_replace_no_finite_export(tmp_path, kind):
    (build, options), out = KINDS[kind], tmp_path / "out"
    export(model := build(), out, **options)
    export(model, out, **options)
    for value in (math.nan, math.inf):
        [p for p in model.parameters() if p.requires_grad][-1].data.view(-1)[-1] = value
        with refused(out, "is not finite .* another folder"):
            export(model, out, **options)
    export(model, tmp_path / "fresh", **options)


def test_a_diverged_save_is_committed_and_its_export_refused_on_every_rank(run, tmp_path):
    def train(rank):
        model = filled(1)
        with Checkpointer(run, model) as checkpoints:
            checkpoints.save(1, export=tmp_path / "out").wait()
            model[2].bias.data[0] = math.nan
            checkpoints.save(2, export=tmp_path / "out").wait()

    for error in on_threads(2, train):
        assert "'2.bias' is not finite" in str(error) and "itself is committed" in str(error)
    assert value_of(exported(tmp_path / "out").values()) == 1


@pytest.mark.parametrize("how", ["hf", "dcp", "average", "over a pickle"])
def test_no_command_replaces_finite_weights_with_others(tmp_path, how):
    good, bad, out = tmp_path / "good.pt", tmp_path / "bad.pt", tmp_path / "out"
    torch.save({"w": torch.ones(2)}, good)
    torch.save({"w": torch.tensor([1, -math.inf])}, bad)
    verb, options = ["average", good] if how == "average" else ["consolidate"], []
    if how == "over a pickle":
        out.mkdir()
        torch.save({"w": torch.ones(2)}, out / "pytorch_model.bin")
    else:
        options = ["--format", "dcp"] * (how == "dcp")
        for _ in range(2):
            assert command(*verb, good, out, *options).exit_code == 0
    assert_fails(out, "w' is not finite (it holds -inf)", *verb, bad, out, *options)


def test_a_mask_keeps_exporting_until_it_holds_a_nan(tmp_path):
    model, out = filled(1), tmp_path / "out"
    export(model, out)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    for dtype in (None, "fp16", "bf16"):
        export(fill(model, 2), out, dtype=dtype)
    assert exported(out)["mask"].tolist() == [0, -math.inf]
    model.mask[0] = math.nan
    with refused(out, "'mask' is not finite"):
        export(model, out)


def test_a_damaged_export_is_replaced(tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "model.safetensors").write_text("cut short")
    export(filled(1), out)
    assert value_of(exported(out).values()) == 1


def test_a_cast_that_overflows_is_refused(run, tmp_path):
    model, out = filled(1), tmp_path / "out"
    export(model, out)
    model[1].weight.data[0, 0] = -1e5
    words = "'1.weight' holds 100000, which overflows float16. Export it with a wider dtype"
    with refused(out, words):
        export(model, out, dtype="fp16")
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
    torch.save(model.state_dict(), tmp_path / "wide.pt")
    torch.save(filled(1).half().state_dict(), tmp_path / "half.pt")
    new = tmp_path / "new"
    assert_fails(new, words, "consolidate", run, new, "--dtype", "fp16")
    assert_fails(new, words, "consolidate", run, new, "--dtype", "fp16", "--format", "dcp")
    assert_fails(new, "overflows", "average", run, tmp_path / "wide.pt", tmp_path / "half.pt", new)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_mask_of_the_lowest_float_gets_the_lowest_of_its_new_type(tmp_path, dtype):
    model = filled(1)
    model.register_buffer("mask", torch.tensor([0, torch.finfo().min]))
    export(model, tmp_path / "out", dtype=dtype)
    assert exported(tmp_path / "out")["mask"].tolist() == [0, torch.finfo(dtype).min]


def test_a_merge_that_overflows_is_refused_and_fits_a_wider_dtype(tmp_path):
    config = peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"])
    model = fill(peft.get_peft_model(filled(1, layers=1).half(), config), 512)
    with refused(tmp_path / "out", "'0.weight' holds 262656, which overflows float16"):
        export(model, tmp_path / "out", merge=True)
    export(model, tmp_path / "out", merge=True, dtype="fp32")
    assert value_of([exported(tmp_path / "out")["0.weight"]]) == 512 + 512 * 512


@pytest.mark.parametrize(("merge", "words"), [(True, "holds an adapter"), (False, "merged model")])
def test_an_adapter_and_a_merged_model_do_not_replace_each_other(tmp_path, merge, words):
    model, out = adapted(transformer("llama"), "lora"), tmp_path / "out"
    export(model, out, merge=not merge)
    with refused(out, words):
        export(model, out, merge=merge)


def test_an_adapter_with_a_name_leaves_the_default_one(tmp_path):
    export(adapted(transformer("llama"), "lora"), out := tmp_path / "out")
    before = contents(out)
    config = peft.LoraConfig(target_modules=["q_proj"])
    export(peft.get_peft_model(transformer("llama"), config, "mine"), out)
    assert before.items() < contents(out).items()


def test_a_merged_model_may_be_the_next_base_and_is_then_not_merged_over(run, tmp_path):
    export(adapted(transformer("llama"), "lora"), base := tmp_path / "base", merge=True)
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(base), "lora")
    with refused(base, "the adapter's base model"):
        export(model, base, merge=True)
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
    assert_fails(base, "adapter's base model", "consolidate", run, base, "--merge-adapter")
    export(model, base)

    # The folder now holds a model and its adapter, and loads as both.
    fresh = warm_start(tmp_path / "next", fill(adapted(transformer("llama"), "lora"), 0), base)
    assert_same(fresh.state_dict(), model.state_dict())
    with pytest.raises(CheckpointError, match="adapter beside the model.*strict=False"):
        warm_start(tmp_path / "next", transformer("llama"), base)


@pytest.mark.parametrize("options", [[], ["--format", "dcp"], ["--dry-run"]], ids=str)
def test_a_part_does_not_replace_the_whole(run, tmp_path, options):
    with Checkpointer(run, transformer("llama")) as checkpoints:
        checkpoints.save(1)
    consolidate(run, out := tmp_path / "out", *options[: 2 * ("dcp" in options)])
    part = ["--select", "model.model.layers", *options]
    assert_fails(out, "tensors that this export lacks", "consolidate", run, out, *part)


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_model_of_another_class_is_not_replaced(tmp_path, variant):
    (model := transformer("llama")).save_pretrained(out := tmp_path / "out", variant=variant)
    for other in (transformer("gpt2"), transformers.LlamaForSequenceClassification(model.config)):
        with refused(out, "tensors that this export lacks.*'lm_head.weight'"):
            export(other, out)


def test_a_model_of_the_same_class_replaces_it_whatever_its_tensors(tmp_path):
    (model := transformer("llama")).save_pretrained(out := tmp_path / "out")
    model.config.tie_word_embeddings = True
    export(type(model)(model.config), out)
    assert "lm_head.weight" not in exported(out)


def test_a_load_that_spans_a_swap_gets_no_shard_of_the_new_export(run, tmp_path):
    out = tmp_path / "out"
    export(filled(1), out, max_shard_size=300)
    for value in (2, 3, 4):
        old = set(out.glob("model-*"))
        if value < 4:
            export(filled(value), out, max_shard_size=300)
        else:
            torch.save(filled(value).state_dict(), tmp_path / "source.pt")
            consolidate(tmp_path / "source.pt", out, "--max-shard-size", 300)
        assert len(old) > 1 and not any(file.exists() for file in old)
        assert_same(exported(out), dict(filled(value).state_dict()))
        assert all(map(load_file, out.glob("model-*")))
