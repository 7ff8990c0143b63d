"""A model, a dataset and a reward that need no network."""

from pathlib import Path

import pyarrow
import pyarrow.parquet
import tokenizers
import torch
import transformers

WORDS = ["<pad>", "<end>", "<unknown>", "user", "assistant", *map(str, range(59))]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def make_model(folder, width=32, layers=2):
    """A random Llama of about 16 * layers * width**2 parameters, each 12 bytes in a checkpoint."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unknown>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", unk_token="<unknown>"
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        max_position_embeddings=64,
        bos_token_id=None,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)


def make_dataset(path, rows=18):
    """Prompts that all differ. By default, an epoch has three steps."""
    records = [
        {
            "data_source": "rig",
            "prompt": [{"role": "user", "content": " ".join(str(row)) + " 10" * (row % 3)}],
            "reward_model": {"style": "rule", "ground_truth": str(row % 2)},
            "extra_info": {"index": row},
        }
        for row in range(rows)
    ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    """The share of words that have the wanted parity. Even a random model gets varied rewards."""
    words = solution_str.split()
    hits = sum(word.isdigit() and int(word) % 2 == int(ground_truth) for word in words)
    return hits / max(len(words), 1)
