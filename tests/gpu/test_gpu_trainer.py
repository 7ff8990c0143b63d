"""The Hugging Face Trainer on a GPU, as most users fine-tune: LoRA in bf16."""

import pytest
import torch
import transformers
from helpers import assert_same
from safetensors.torch import load_file
from trainers import Crash, Managed, train
from training import Setup


class Bf16Base(Setup):
    def plain_model(self, seed):
        model = super().plain_model(seed)
        for name, parameter in model.named_parameters():
            if "lora_" not in name:
                parameter.data = parameter.data.bfloat16()
        return model


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    monkeypatch.setenv("TEST_DEVICE", "cuda")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # it is deterministic
        yield


def test_lora_in_bf16_resumes_exactly(run, tmp_path):
    setup = Bf16Base("plain", 1, model="llama", peft="lora", dropout=0.2)
    options = {"bf16": True, "max_steps": 6, "max_grad_norm": 1.0}
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    unbroken = train(transformers.Trainer, setup, stock, out=stock, save_strategy="no", **options)
    with pytest.raises(AssertionError, match="a failure"):
        train(Managed, setup, run, callbacks=[Crash(after=3)], **options)
    assert train(Managed, setup, run, seed=2, resume=True, out=ours, **options) == unbroken
    assert_same(*(load_file(each / "adapter_model.safetensors") for each in (ours, stock)))
