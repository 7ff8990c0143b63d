"""Each way of attaching PEFT, against PEFT's own files and its own merge."""

import copy
import json
import shutil

import peft
import pytest
import torch
from architectures import assert_same_folder, build, loaded, outputs, save_with_dcp, trained
from helpers import assert_refused, assert_same, command, consolidate, exported, warm_start

from orchestrator import Checkpointer, CheckpointError
from orchestrator.tensors import pieces

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "error::orchestrator.CheckpointWarning"
)

ATTENTION = ["q_proj", "v_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def lora(targets=ATTENTION, **options):
    return peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets, **options)


def wrap(config, name="default"):
    return lambda base: peft.get_peft_model(base, copy.deepcopy(config), name)


def attach(config, name="default"):
    return lambda base: base.add_adapter(copy.deepcopy(config), name) or base


def two(base):
    model = peft.get_peft_model(base, lora())
    model.add_adapter("second", lora(["up_proj"], init_lora_weights=False))
    return model


def grown(base):
    base.resize_token_embeddings(70, mean_resizing=False)
    return peft.get_peft_model(base, lora())


MERGEABLE = {
    "lora": ("llama", wrap(lora(task_type="CAUSAL_LM"))),
    "named": ("llama", wrap(lora(), "mine")),
    "two": ("llama", two),
    "add_adapter": ("llama", attach(lora(modules_to_save=["lm_head"]))),
    "add_adapter-named": ("mixtral", attach(lora(), "mine")),
    "grown": ("qwen3-tied", grown),
    "tokens": ("qwen3-tied", wrap(lora(trainable_token_indices=[9, 4, 5]))),
    "head-of-a-tie": ("qwen3-tied", wrap(lora(modules_to_save=["lm_head"]))),
    "patterns": (
        "llama",
        wrap(lora(alpha_pattern={"v_proj": 1}, rank_pattern={"q_proj": 3}, use_rslora=True)),
    ),
    "biases": ("bert", wrap(lora(["query"], lora_bias=True, bias="lora_only"))),
    "dora": ("llama", wrap(lora(["embed_tokens", "up_proj"], use_dora=True))),
    "dora-conv1d": ("gpt2", wrap(lora(["c_attn", "c_proj"], use_dora=True))),
    "convolutions": ("resnet", wrap(lora(["convolution"], use_dora=True))),
    "experts": ("qwen3-moe", wrap(lora(target_parameters=EXPERTS))),
    "transposed-experts": ("gpt-oss", wrap(lora([], target_parameters=EXPERTS))),
    "multimodal": ("llava", wrap(lora())),
}
OTHERS = {
    "ia3": ("llama", wrap(peft.IA3Config(task_type="CAUSAL_LM"))),
    "loha": ("llama", wrap(peft.LoHaConfig(target_modules=ATTENTION))),
    "prompt": ("llama", wrap(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))),
}
METHODS = MERGEABLE | OTHERS


def adapted(method, base_folder, seed=1):
    name, adapt = METHODS[method]
    model = build(name)
    if not base_folder.exists():
        model.save_pretrained(base_folder)
        model.from_pretrained(base_folder).config.save_pretrained(base_folder)  # with all dtypes
    base = model.from_pretrained(base_folder)
    torch.manual_seed(seed)
    return name, trained(adapt(base))


def as_another_tool(model, folder):
    """As the Trainer leaves it under FSDP: the shards, and the small files beside them."""
    model.save_pretrained(folder)
    for file in folder.rglob("*.safetensors"):
        file.unlink()
    save_with_dcp(model, folder / "pytorch_model_fsdp_0")
    return folder


@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_is_pefts_own_and_loads_back(run, tmp_path, method):
    name, model = adapted(method, tmp_path / "base")
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
        checkpoints.export(tmp_path / "live")
    model.save_pretrained(tmp_path / "stock")
    consolidate(run, tmp_path / "ours")
    assert "could not be rebuilt" not in consolidate(
        as_another_tool(model, tmp_path / "shards"), tmp_path / "dcp"
    )
    for folder in ("live", "ours", "dcp"):
        assert_same_folder(tmp_path / folder, tmp_path / "stock")
    _, fresh = adapted(method, tmp_path / "base", seed=2)
    warm_start(tmp_path / "next", fresh, tmp_path / "live")
    assert_same(outputs(name, fresh), outputs(name, model))
    consolidate(tmp_path / "live", tmp_path / "again")
    assert_same_folder(
        tmp_path / "again",
        tmp_path / ("stock/mine" if method == "named" else "stock"),
        but=["README.md"],
    )


def merged_three_ways(model, folder):
    with Checkpointer(folder / "run", model) as checkpoints:
        checkpoints.save(1)
        checkpoints.export(folder / "live", merge=True)
    consolidate(folder / "run", folder / "ours", "--merge-adapter")
    consolidate(as_another_tool(model, folder / "shards"), folder / "dcp", "--merge-adapter")
    return [folder / name for name in ("live", "ours", "dcp")]


@pytest.mark.parametrize("method", MERGEABLE)
def test_a_merge_is_pefts_own(tmp_path, method, monkeypatch):
    monkeypatch.setattr(pieces, "CHUNK_BYTES", 160)  # so that boxes cut through rows and experts
    name, model = adapted(method, tmp_path / "base")
    expected, folders = outputs(name, model), merged_three_ways(model, tmp_path)
    if isinstance(model, peft.PeftModel):
        model.merge_and_unload().save_pretrained(tmp_path / "stock")
    for folder in folders:
        if isinstance(model, peft.PeftModel):
            assert_same_folder(folder, tmp_path / "stock", close=True)
        torch.testing.assert_close(outputs(name, loaded(type(build(name)), folder)), expected)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt2", ["attn.c_proj", "lm_head"]),
        ("bart", ["lm_head"]),
        ("t5", ["lm_head"]),
        ("gemma3", ["lm_head"]),
    ],
)
def test_a_merge_into_one_end_of_a_tie_keeps_the_outputs(tmp_path, name, targets, monkeypatch):
    """PEFT's own merge would change both ends."""
    monkeypatch.setitem(METHODS, "it", (name, wrap(lora(targets))))
    _, model = adapted("it", tmp_path / "base")
    for folder in merged_three_ways(model, tmp_path):
        assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False
        torch.testing.assert_close(
            outputs(name, loaded(type(build(name)), folder)), outputs(name, model)
        )


@pytest.mark.parametrize("method", ["lora", "two", "patterns", "dora", "dora-conv1d", "biases"])
def test_without_the_base_models_config_lora_goes_by_its_names(tmp_path, method):
    _, model = adapted(method, tmp_path / "base")
    source = as_another_tool(model, tmp_path / "shards")
    model.save_pretrained(source)
    model.save_pretrained(tmp_path / "stock")
    shutil.move(tmp_path / "base", tmp_path / "gone")
    assert "could not be rebuilt" in consolidate(source, tmp_path / "adapter")
    assert_same_folder(tmp_path / "adapter", tmp_path / "stock")
    consolidate(source, tmp_path / "merged", "--merge-adapter")
    merged = model.merge_and_unload().state_dict()
    torch.testing.assert_close(exported(tmp_path / "merged"), dict(merged))


def test_an_orientation_that_names_do_not_tell_is_not_guessed(tmp_path):
    model = peft.get_peft_model(build("gpt2"), lora(["c_attn", "attn.c_proj", "lm_head"]))
    source = as_another_tool(model, tmp_path / "shards")
    result = command("consolidate", source, tmp_path / "out", "--merge-adapter")
    assert_refused(result, "Linear and Conv1D", "--config")


def test_adalora_exports_the_ranks_of_the_moment(run, tmp_path, monkeypatch):
    config = peft.AdaLoraConfig(
        init_r=4, target_r=2, tinit=1, tfinal=2, deltaT=1, total_step=6, target_modules=ATTENTION
    )
    monkeypatch.setitem(METHODS, "it", ("llama", wrap(config)))
    _, model = adapted("it", tmp_path / "base")
    with Checkpointer(run, model) as checkpoints:
        for step in range(1, 7):
            tokens = torch.randint(64, (2, 8))
            model(input_ids=tokens, labels=tokens).loss.backward()
            model.base_model.update_and_allocate(step)
            checkpoints.save(step, export=tmp_path / "live")
    model.save_pretrained(tmp_path / "stock")
    consolidate(as_another_tool(model, tmp_path / "shards"), tmp_path / "dcp")
    for folder in ("live", "dcp"):
        assert_same_folder(tmp_path / folder, tmp_path / "stock")


def test_after_merge_and_unload_the_model_is_exported(run, tmp_path):
    _, model = adapted("lora", tmp_path / "base")
    with Checkpointer(run, model) as checkpoints:
        checkpoints.export(tmp_path / "adapter").wait()
        model.merge_and_unload().save_pretrained(tmp_path / "stock")
        checkpoints.export(tmp_path / "out")
    assert_same_folder(tmp_path / "out", tmp_path / "stock", but=["README.md"])


def test_an_adapter_that_does_not_fit_is_named(run, tmp_path):
    _, model = adapted("lora", tmp_path / "base")
    model.save_pretrained(source := tmp_path / "stock")
    for other, words in [
        (lora(["q_proj"]), "unexpected.*v_proj"),
        (lora([*ATTENTION, "k_proj"]), "missing.*k_proj"),
        (lora(init_lora_weights="pissa"), "init_lora_weights"),
        (peft.LoraConfig(r=2, lora_alpha=1), r"lora_alpha \(6 saved, 1 here\)"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            warm_start(run, peft.get_peft_model(build("llama"), other), source)
    with pytest.raises(CheckpointError, match="is an adapter, but the model has none"):
        warm_start(run, build("llama"), source)


def test_a_base_model_loads_under_its_adapter(run, tmp_path):
    (base := build("mixtral")).save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(build("mixtral", 2), lora(modules_to_save=["lm_head"]))
    with pytest.warns(UserWarning, match="missing from the checkpoint: '[^']*lora_A"):
        warm_start(run, model, tmp_path / "base", strict=False)
    assert_same(outputs("mixtral", model), outputs("mixtral", base))
