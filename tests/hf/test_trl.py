"""The mixin on TRL's trainers, which override the same steps."""

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import assert_same
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from trainers import losses_of
from training import VOCABULARY, transformer

from orchestrator.hf import ManagedSaves

pytestmark = pytest.mark.slow

STOCK, MIXIN_FIRST, MIXIN_LAST = 0, 1, -1
WORDS = [f"w{index}" for index in range(VOCABULARY)]


def text(seed):
    picks = torch.randint(3, VOCABULARY, (4,), generator=torch.Generator().manual_seed(seed))
    return "".join(f" {WORDS[index]}" for index in picks)


def train(method, order, has_lora, base, run, resume=None):
    import peft
    import trl

    stock = getattr(trl, f"{method}Trainer")
    kind = type("Managed", (ManagedSaves, stock)[::order], {}) if order else stock
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokens = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"]}[method]
    rows = [{name: text(3 * n + i) for i, name in enumerate(columns)} for n in range(12)]
    options = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01}
    options |= {"per_device_train_batch_size": 2, "use_cpu": True, "bf16": False}
    transformers.set_seed(0)
    trainer = kind(
        model=str(base),
        args=getattr(trl, f"{method}Config")(str(run), disable_tqdm=True, **options),
        train_dataset=Dataset.from_list(rows),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, **tokens),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM") if has_lora else None,
    )
    trainer.train(resume_from_checkpoint=resume)
    return losses_of(trainer)


@pytest.mark.parametrize("method", ["SFT", "DPO"])
@pytest.mark.parametrize(("has_lora", "order"), [(False, MIXIN_FIRST), (True, MIXIN_LAST)])
def test_a_resumed_run_equals_the_stock_trainers(run, tmp_path, method, has_lora, order):
    base, stock = tmp_path / "base", tmp_path / "stock"
    transformer("llama", dropout=0.1).save_pretrained(base)
    losses = train(method, STOCK, has_lora, base, stock)
    assert train(method, order, has_lora, base, run) == losses
    assert train(method, order, has_lora, base, run, str(run / "checkpoint-2")) == losses
    weights = f"checkpoint-6/{'adapter_' if has_lora else ''}model.safetensors"
    assert_same(load_file(run / weights), load_file(stock / weights))
    assert (run / "README.md").exists() == (order == MIXIN_LAST), "TRL's own step writes it"
