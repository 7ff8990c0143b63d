"""After a restore, the model computes what the saved one did, in what no state dict says too."""

from functools import partial

import peft
import pytest
import torch
from helpers import assert_same, device, on_threads
from torch import nn
from training import transformer

from orchestrator import Checkpointer, CheckpointError, CheckpointWarning

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")
TOKENS = torch.arange(3, 9)[None]


def save(run, model):
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
    return model


def restore(run, model, *source, **options):
    with Checkpointer(run, model) as checkpoints:
        checkpoints.restore(*source, **options)
    return model


def logits(model):
    return model.eval()(TOKENS.to(model.device)).logits


def emptied(build):
    with torch.device("meta"):
        model = build()
    for buffer in model.to_empty(device=device()).buffers():
        buffer.fill_(7)
    return model


class Rotary(nn.Linear):
    def __init__(self, base=100, length=4):
        super().__init__(4, 4)
        self.base = base
        angles = base ** -torch.linspace(0, 1, length)
        self.register_buffer("table", torch.polar(torch.ones(length), angles), persistent=False)
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril(), persistent=False)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("source", ["run", "save_pretrained"])
def test_a_transformer_is_whole_after_to_empty(run, tmp_path, source, kind):
    saved, start = transformer(kind), [tmp_path / "hub"] * (source != "run")
    saved.save_pretrained(*start) if start else save(run, saved)
    empty = emptied(lambda: transformer(kind))
    empty.tie_weights()
    assert_same(logits(restore(run, empty, *start)), logits(saved))


def test_any_modules_buffers_come_back_after_to_empty(run):
    saved = save(run, Rotary())
    assert_same([*restore(run, emptied(Rotary)).buffers()], [*saved.buffers()])


def test_a_random_buffer_and_a_counter_go_on(run):
    def build():
        model = nn.Linear(2, 2)
        model.register_buffer("projection", torch.randn(8), persistent=False)
        model.register_buffer("calls", torch.zeros(()), persistent=False)
        return model

    with Checkpointer(run, saved := build()) as checkpoints:
        saved.calls += 1
        checkpoints.save(1)
    with pytest.warns(CheckpointWarning, match="so they were restored.*'projection'"):
        assert_same([*restore(run, build()).buffers()], [*saved.buffers()])


def test_a_buffer_of_other_settings_is_refused_or_kept(run):
    save(run, Rotary())
    with pytest.raises(CheckpointError, match=r"'table'.*differs in base.*skip=\['buffers'\]"):
        restore(run, Rotary(2))
    assert_same(restore(run, Rotary(2), skip="buffers").table, Rotary(2).table)


def test_a_transformers_buffers_follow_its_live_config(run):
    def build():
        config = transformer("llama").config
        config.rope_parameters["rope_theta"] = 5.0
        return type(saved)(config)

    saved = save(run, transformer("llama"))
    for model in (build(), emptied(build)):
        assert_same([*restore(run, model).buffers()], [*build().buffers()])


def test_a_buffer_too_large_to_store_must_have_been_computed(run):
    large = partial(Rotary, length=5_000_000)  # 40 MB
    restore(run, save(run, large()))
    with pytest.raises(CheckpointError, match="compute it before restore"):
        restore(run, emptied(large))


def test_each_rank_goes_on_with_its_own_running_statistics(run):
    def job(rank, run, last):
        model = nn.BatchNorm1d(2)
        model.register_buffer("queue", torch.zeros(100))
        with Checkpointer(run, model) as checkpoints:
            for step in range(checkpoints.restore() + 1, last + 1):
                model(torch.arange(4.0).view(2, 2) * (rank + step))
                model.queue[step] = rank
            checkpoints.save(last)
        return model.state_dict()

    for last in (2, 2, 4):  # the second job saves what it has only restored
        resumed = on_threads(2, partial(job, run=run, last=last))
    assert_same(resumed, on_threads(2, partial(job, run=run.with_name("unbroken"), last=4)))
    with pytest.warns(CheckpointWarning, match="number of ranks has changed"):
        assert_same(job(1, run, 4), resumed[0])


def lora(attach=peft.get_peft_model, **changes):
    options = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj"], "init_lora_weights": False}
    return attach(transformer("llama"), peft.LoraConfig(**options | changes))


def added(model, config):
    model.add_adapter(config)
    return model


def injected(model, config):
    return peft.inject_adapter_in_model(config, model)


@pytest.mark.parametrize("attach", [peft.get_peft_model, added, injected])
def test_an_adapter_of_another_scaling_is_refused(run, attach):
    saved = save(run, lora(attach))
    for change in ({"lora_alpha": 32}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 9}}):
        with pytest.raises(CheckpointError, match="the adapter 'default' differs in"):
            restore(run, lora(attach, **change))
    assert_same(logits(restore(run, lora(attach, lora_dropout=0.5))), logits(saved))


def test_a_scale_that_was_set_by_hand_comes_back(run):
    saved = lora()
    saved.base_model.model.model.layers[0].self_attn.q_proj.set_scale("default", 30)
    save(run, saved)
    assert_same(logits(restore(run, lora())), logits(saved))


@pytest.mark.parametrize(
    ("saved", "live", "value"),
    [
        (torch.float32, torch.float16, 1e5),
        (torch.bfloat16, torch.float16, -1e5),
        (torch.float64, torch.float32, 1e39),
        (torch.int64, torch.int32, 1 << 40),
    ],
)
def test_a_cast_that_overflows_is_refused(run, saved, live, value):
    def holding(values, dtype):
        (model := nn.Module()).register_buffer("table", torch.tensor(values, dtype=dtype))
        return model

    save(run, holding([1, value], saved))
    with pytest.raises(CheckpointError, match=f"'table' holds .* overflows {live}"):
        restore(run, holding([0, 0], live))


def test_a_mask_and_what_rounds_into_range_are_cast(run):
    (saved := nn.Module()).register_buffer("mask", torch.tensor([0, 65510.0, -torch.inf]))
    saved.mask[0] = torch.finfo(torch.float32).min
    (half := nn.Module()).register_buffer("mask", torch.zeros(3).half())
    save(run, saved)
    assert restore(run, half).mask.tolist() == [-65504, 65504, -torch.inf]
