"""The mixin on TRL's trainers, which override the same steps."""

import pytest
import torch
import transformers
from datasets import Dataset
from helpers import assert_same
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from trainers import Crash, losses_of
from training import VOCABULARY, transformer

from orchestrator.hf import ManagedSaves

pytestmark = pytest.mark.slow

STOCK, MIXIN_FIRST, MIXIN_LAST = 0, 1, -1
WORDS = [f"w{index}" for index in range(VOCABULARY)]


def text(seed):
    picks = torch.randint(3, VOCABULARY, (4,), generator=torch.Generator().manual_seed(seed))
    return "".join(f" {WORDS[index]}" for index in picks)


PAIRS = ["prompt", "chosen", "rejected"]
ONLINE = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}


def reward(completions, **others):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


def make(method, order, base, run, has_lora=False, has_bema=False, **options):
    import peft
    import trl

    stock = getattr(trl, f"{method}Trainer")
    kind = type("Managed", (ManagedSaves, stock)[::order], {}) if order else stock
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokens = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    is_online = method in ("GRPO", "RLOO")
    columns = ["prompt"] if is_online else ["text"] if method == "SFT" else PAIRS
    rows = [{name: text(3 * n + i) for i, name in enumerate(columns)} for n in range(4)]
    options |= {"max_steps": 6, "save_steps": 1, "logging_steps": 1, "learning_rate": 0.01}
    options |= {"per_device_train_batch_size": 2, "use_cpu": True, "bf16": False}
    transformers.set_seed(0)
    return kind(
        model=str(base),
        args=getattr(trl, f"{method}Config")(str(run), disable_tqdm=True, **options),
        train_dataset=Dataset.from_list(rows),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, **tokens),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM") if has_lora else None,
        callbacks=[trl.BEMACallback(update_freq=1)] if has_bema else None,
        **{"reward_funcs": reward} if is_online else {},
    )


def case(method, order=MIXIN_FIRST, **options):
    return pytest.param(method, order, options, id=f"{method}-{next(reversed(options), '')}")


@pytest.mark.parametrize(
    ("method", "order", "options"),
    [
        case("SFT", has_bema=True),
        case("SFT", MIXIN_LAST, has_lora=True),
        case("DPO", **SYNCED),
        case("DPO", MIXIN_LAST, has_lora=True),
        case("KTO", **SYNCED),
        case("Reward"),
        case("GRPO", **ONLINE, **SYNCED, num_iterations=2),
        case("GRPO", **ONLINE, use_adaptive_entropy=True, entropy_target=9.0),
        case("RLOO", MIXIN_LAST, **ONLINE, steps_per_generation=2),
    ],
)
def test_a_broken_run_equals_an_unbroken_one_without_us(run, tmp_path, method, order, options):
    base, stock = tmp_path / "base", tmp_path / "stock"
    transformer("llama", dropout=0.1).save_pretrained(base)
    (unbroken := make(method, STOCK, base, stock, **options)).train()
    for after in (3, 5):
        (trainer := make(method, order, base, run, **options)).add_callback(Crash(after))
        with pytest.raises(AssertionError, match="a failure"):
            trainer.train(resume_from_checkpoint=True)
    (trainer := make(method, order, base, run, **options)).train(resume_from_checkpoint=True)
    assert losses_of(trainer) == losses_of(unbroken)
    for file in (*stock.glob("checkpoint-6/*.safetensors"), *stock.glob("bema/*.safetensors")):
        assert_same(load_file(run / file.relative_to(stock)), load_file(file))
    assert (run / "README.md").exists(), "TRL's own step writes it"
