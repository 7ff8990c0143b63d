"""Real models, with the old names and leftovers that real folders have. They are downloaded."""

import pytest
import torch
import transformers as hf
from architectures import assert_same_folder, save_with_dcp
from helpers import assert_same, command, consolidate, contents, warm_start
from huggingface_hub import snapshot_download

from orchestrator import Checkpointer

pytestmark = [
    pytest.mark.release,
    pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning"),
]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {
    "distilbert/distilgpt2": hf.AutoModelForCausalLM,
    "google-t5/t5-small": hf.AutoModelForSeq2SeqLM,
    MINILM: hf.AutoModel,
    "openai/whisper-tiny": hf.AutoModelForSpeechSeq2Seq,
}


def download(name):
    return snapshot_download(
        name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]
    )


@pytest.mark.parametrize("name", MODELS)
def test_in_and_out_again(run, tmp_path, name):
    model = MODELS[name].from_pretrained(folder := download(name))
    fresh = warm_start(run, MODELS[name].from_config(model.config), folder)
    assert_same(fresh.state_dict(), model.state_dict())

    model.save_pretrained(tmp_path / "stock")
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1, export=tmp_path / "live")
    save_with_dcp(model, tmp_path / "shards")
    consolidate(tmp_path / "shards", tmp_path / "dcp", "--config", tmp_path / "stock")
    for ours in ("live", "dcp"):
        assert_same_folder(tmp_path / ours, tmp_path / "stock")

    said, copied = consolidate(folder, tmp_path / "copy"), contents(tmp_path / "copy")
    assert all(file in copied or repr(file.parts[0]) in said for file in contents(folder))
    assert command("diff", folder, tmp_path / "copy").exit_code == 0


def test_a_sentence_transformer(run, tmp_path):
    from sentence_transformers import SentenceTransformer

    model, fresh = (SentenceTransformer(download(MINILM), device="cpu") for _ in "ab")
    for parameter in fresh.parameters():
        torch.nn.init.zeros_(parameter)
    with Checkpointer(run, warm_start(run, fresh, download(MINILM))) as checkpoints:
        checkpoints.save(1, export=tmp_path / "live")
    consolidate(run, tmp_path / "ours")
    consolidate(download(MINILM), tmp_path / "copy")
    for name in ("live", "ours", "copy"):
        back = SentenceTransformer(str(tmp_path / name), device="cpu")
        assert_same(back.encode(["A whole sentence."]), model.encode(["A whole sentence."]))
