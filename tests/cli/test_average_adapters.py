"""`orchestrator average` of adapters. The oracle is the mean of the models that PEFT merges."""

import copy

import peft
import pytest
import torch
from architectures import build, trained
from helpers import assert_refused, assert_same, command, exported, filled
from safetensors.torch import load_file

from orchestrator import Checkpointer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def lora(targets=("q_proj", "v_proj"), r=2, lora_alpha=6, **options):
    return peft.LoraConfig(r=r, lora_alpha=lora_alpha, target_modules=list(targets), **options)


def adapted(name, config, seed):
    base = build(name)
    torch.manual_seed(seed)
    return trained(peft.get_peft_model(base, copy.deepcopy(config)))


def merged(model):
    return dict(copy.deepcopy(model).merge_and_unload().state_dict())


def mean_of(models):
    states = [merged(model) for model in models]
    return {
        name: sum(state[name] for state in states) / len(states) if t.is_floating_point() else t
        for name, t in states[-1].items()
    }


def average(*arguments):
    result = command("average", *arguments)
    assert result.exit_code == 0, result.output


def saved(tmp_path, name, configs):
    models = [adapted(name, config, seed) for seed, config in enumerate(configs)]
    for index, model in enumerate(models):
        model.save_pretrained(tmp_path / str(index))
    return models, [tmp_path / str(index) for index in range(len(models))]


EXACT = {
    "ranks and scales": (
        "llama",
        [
            lora(rank_pattern={"q_proj": 3}, alpha_pattern={"v_proj": 1}, use_rslora=True),
            lora(r=4, lora_alpha=1),
            lora(rank_pattern={"layers.0.self_attn.v_proj": 1}),
        ],
    ),
    "embedding and head": ("llama", [lora(["embed_tokens"], modules_to_save=["lm_head"])] * 2),
    "tokens": ("llama", [lora(trainable_token_indices=[9, 4])] * 2),
    "biases": ("bert", [lora(["query"], r, lora_bias=True, bias="lora_only") for r in (1, 2)]),
    "conv1d": ("gpt2", [lora(["c_attn", "c_proj"])] * 2),
    "convolutions": ("resnet", [lora(["convolution"], r) for r in (1, 2)]),
    "experts": ("qwen3-moe", [lora(r=r, target_parameters=EXPERTS) for r in (2, 3)]),
    "ia3": ("llama", [peft.IA3Config(task_type="CAUSAL_LM")] * 2),
}


@pytest.mark.parametrize("kind", EXACT)
def test_the_mean_of_adapters_is_that_of_their_models(tmp_path, kind):
    models, folders = saved(tmp_path, *EXACT[kind])
    average(*folders, tmp_path / "mean")
    mean = peft.PeftModel.from_pretrained(build(EXACT[kind][0]), tmp_path / "mean")
    torch.testing.assert_close(merged(mean), mean_of(models))


def test_the_commits_of_a_run_as_an_adapter_and_merged(run, tmp_path):
    model, models = adapted("llama", lora(modules_to_save=["lm_head"]), 0), []
    with Checkpointer(run, model) as checkpoints:
        for step in (1, 2, 3):
            models.append(copy.deepcopy(trained(model)))
            checkpoints.save(step)
    average(run, tmp_path / "adapter", "--last", 3)
    mean = peft.PeftModel.from_pretrained(build("llama"), tmp_path / "adapter")
    torch.testing.assert_close(merged(mean), mean_of(models))
    average(run, tmp_path / "merged", "--last", 3, "--merge-adapter")
    torch.testing.assert_close(exported(tmp_path / "merged"), mean_of(models))


def test_factors_in_half_precision_are_not_rounded_again(tmp_path):
    models = [adapted("llama", lora(r=3, lora_alpha=7), seed).bfloat16() for seed in range(2)]
    for index, model in enumerate(models):
        model.save_pretrained(tmp_path / str(index))
    average(tmp_path / "0", tmp_path / "1", tmp_path / "mean")
    mean = peft.PeftModel.from_pretrained(build("llama").bfloat16().float(), tmp_path / "mean")
    torch.testing.assert_close(merged(mean), mean_of([model.float() for model in models]))


@pytest.mark.parametrize(
    ("configs", "words"),
    [
        ([lora(use_dora=True)] * 2, "use_dora"),
        ([lora(init_lora_weights="pissa")] * 2, "'pissa'"),
        ([peft.LoHaConfig(target_modules=["q_proj"])] * 2, "LOHA is not linear"),
        ([lora(trainable_token_indices=[row]) for row in (1, 2)], "trainable_token_indices"),
    ],
)
def test_what_no_adapter_can_stand_for_is_refused(tmp_path, configs, words):
    _, folders = saved(tmp_path, "llama", configs)
    assert_refused(command("average", *folders, tmp_path / "mean"), words, "--merge-adapter")
    assert not (tmp_path / "mean").exists()


def test_the_mean_of_merged_doras(tmp_path):
    models, folders = saved(tmp_path, "llama", [lora(use_dora=True)] * 2)
    build("llama").save_pretrained(tmp_path / "base")
    average(*folders, tmp_path / "mean", "--merge-adapter", "--base", tmp_path / "base")
    torch.testing.assert_close(exported(tmp_path / "mean"), mean_of(models))


def test_factors_without_a_config_are_refused_unless_they_are_frozen(tmp_path):
    model = peft.inject_adapter_in_model(lora(["0"]), filled(1))
    files = [tmp_path / f"{name}.pt" for name in "abc"]
    for file, tensor in zip(
        files, [model[1].bias, model[0].lora_A.default.weight, None], strict=True
    ):
        torch.save(model.state_dict(), file)
        if tensor is not None:
            tensor.data += 2
    assert_refused(command("average", *files[1:], tmp_path / "out"), "'0.lora_A.default.weight'")
    average(*files[:2], tmp_path / "out")
    assert_same(load_file(tmp_path / "out/model.safetensors")["1.bias"], torch.full([8], 2.0))
