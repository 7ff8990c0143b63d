"""Published weights are what `export` writes, for real models under every engine."""

import pytest
import torch
from helpers import assert_same, command, consolidate, contents, exported
from huggingface_hub import PyTorchModelHubMixin
from publishing import kinds, nudge, read
from safetensors.torch import load_file
from torch import nn
from training import Setup, Training, adapted, transformer

from orchestrator import Checkpointer, CheckpointError, follow


def assert_like_the_export(dst, out):
    """Every file has the same bytes."""
    live = out.with_name("live")
    assert command("follow", dst, live, "--timeout", 0).exit_code == 0
    assert contents(live / "latest") == contents(out)
    main = load_file(next(out.glob("*.safetensors")))
    assert_same(read(dst), main)
    assert_same(dict(next(follow(dst)).items()), main)


def train_and_publish(setup, run, dst, out, dtype):
    training = Training(setup, seed=1)
    training.step(1)
    with training.checkpointer(run) as checkpoints:
        for step in (2, 3, 4):
            for group in training.optimizer.param_groups:
                group["lr"] = 1e-6
            training.step(step)
            checkpoints.publish(step, dst, dtype=dtype)
        checkpoints.export(out, dtype=dtype)


@pytest.mark.parametrize(
    ("setup", "dtype"),
    [
        (Setup("fsdp2", 3, model="mixtral"), "bf16"),
        (Setup("zero3+bf16", model="gpt2"), None),
        (Setup("zero1+bf16"), "fp32"),
        (Setup("fsdp1", model="llama"), "bf16"),
        (Setup("ddp", model="t5"), "fp16"),
        (Setup("fsdp2+tp", 4), "bf16"),
        (Setup("zero3", model="llama", peft="lora"), "bf16"),
        (Setup("fsdp2", model="gpt2", peft="prompt"), None),
    ],
    ids=str,
)
def test_under_an_engine(on_ranks, run, dst, tmp_path, setup, dtype):
    on_ranks(setup.ranks, train_and_publish, setup, run, dst, tmp_path / "out", dtype)
    assert_like_the_export(dst, tmp_path / "out")
    assert "patch" in kinds(dst)


def publish_twice(model, run, dst, out, dtype="bf16"):
    with Checkpointer(run, model) as checkpoints:
        checkpoints.publish(1, dst, dtype=dtype)
        nudge(model, 1)
        checkpoints.publish(2, dst, dtype=dtype)
        checkpoints.export(out, dtype=dtype)
    assert kinds(dst) == ["full", "patch"]


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "t5"])
def test_a_version_is_what_save_pretrained_writes(run, dst, tmp_path, kind):
    publish_twice(model := transformer(kind), run, dst, tmp_path / "out")
    assert_like_the_export(dst, tmp_path / "out")
    model.bfloat16().save_pretrained(tmp_path / "stock")
    assert_same(read(dst), exported(tmp_path / "stock"))
    consolidate(dst, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "out")


def test_a_broken_tie_ignored_weights_and_a_changed_config(run, dst, tmp_path):
    model = transformer("gpt2")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight + 1)
    model._keys_to_ignore_on_save = ["transformer.ln_f.bias"]
    with Checkpointer(run, model) as checkpoints:
        checkpoints.publish(1, dst, dtype="bf16")
        model.generation_config.max_length = 77
        model.lm_head.weight.data *= 1 + 2**-16
        checkpoints.publish(2, dst, dtype="bf16")
        checkpoints.export(tmp_path / "out", dtype="bf16")
    assert_like_the_export(dst, tmp_path / "out")
    assert "lm_head.weight" in read(dst) and kinds(dst) == ["full", "patch"]
    assert not any(b"ln_f.bias" in file.read_bytes() for file in dst.glob("*/rank-*"))


def test_only_the_expert_that_was_trained_has_changed(run, dst):
    model, versions = transformer("mixtral"), follow(dst)
    with Checkpointer(run, model) as checkpoints:
        checkpoints.publish(1, dst).wait()
        next(versions)
        model.model.layers[1].mlp.experts.down_proj.data[2, 0, 0] += 1
        checkpoints.publish(2, dst)
    assert next(versions).changed == {"model.layers.1.block_sparse_moe.experts.2.w2.weight"}


@pytest.mark.parametrize("method", ["lora", "two-loras", "lora+head", "p-tuning"])
def test_an_adapter_is_published_as_an_adapter(run, dst, tmp_path, method):
    import peft

    model = adapted(transformer("llama"), method)
    publish_twice(model, run, dst, tmp_path / "out", "bf16" if method == "lora" else None)
    assert_like_the_export(dst, tmp_path / "out")
    assert not [*dst.glob("*/rank-*")]
    loaded = peft.PeftModel.from_pretrained(transformer("llama"), tmp_path / "live/latest")
    assert_same(
        peft.get_peft_model_state_dict(loaded), {n: t.float() for n, t in read(dst).items()}
    )
    consolidate(dst, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "out")


def test_an_adapter_that_is_not_finite_is_not_published(run, dst):
    model = adapted(transformer("llama"), "lora")
    next(p for p in model.parameters() if p.requires_grad).data[0, 0] = torch.nan
    with Checkpointer(run, model) as checkpoints:
        with pytest.raises(CheckpointError, match="lora_A.weight' is not finite"):
            checkpoints.publish(1, dst).wait()


class OnTheHub(nn.Module, PyTorchModelHubMixin):
    def __init__(self, width: int = 64):
        super().__init__()
        self.layer = nn.Linear(width, width)


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return self.weight.detach()[0].clone()

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize("make", [OnTheHub, lambda: WithExtraState(128, 128)])
def test_models_with_rules_of_their_own(run, dst, tmp_path, make):
    publish_twice(make(), run, dst, tmp_path / "out")
    assert_same(read(dst), exported(tmp_path / "out"))
    assert_same(dict(next(follow(dst))), exported(tmp_path / "out"))


def test_extra_state_that_would_overflow_for_a_reader_is_refused(run, dst):
    model = WithExtraState(4, 4)
    model.get_extra_state = lambda: torch.tensor(1e9)
    with Checkpointer(run, model) as checkpoints:
        with pytest.raises(CheckpointError, match="_extra_state' holds 1e.09"):
            checkpoints.publish(1, dst, dtype="fp16").wait()


def test_a_model_whose_own_code_makes_its_folder_is_refused(run, dst):
    class Mine(nn.Linear):
        def save_pretrained(self, folder):
            torch.save(self.weight * 2, f"{folder}/weights.pt")

    with Checkpointer(run, Mine(2, 2)) as checkpoints:
        with pytest.raises(CheckpointError, match=r"Mine has a save_pretrained.*Use export\(\)"):
            checkpoints.publish(1, dst)
