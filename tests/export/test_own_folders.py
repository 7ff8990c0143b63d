"""Models with a `save_pretrained` of their own, against that method."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from architectures import assert_same_folder, build, trained
from helpers import assert_same, command, consolidate, exported, warm_start
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file, save_file
from torch import nn
from training import Net, Setup, Training

from orchestrator import Checkpointer, CheckpointError

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")


def sentence_model(base, seed, with_lora):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    if not base.exists():
        transformers.BertModel(build("bert").config).save_pretrained(base)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
        transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(base)
    torch.manual_seed(seed)
    model = SentenceTransformer(str(base), device="cpu").append(Dense(16, 4))
    if with_lora:
        model.add_adapter(peft.LoraConfig())
    return trained(model)


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_sentence_transformer(run, tmp_path, with_lora):
    model = sentence_model(tmp_path / "base", 1, with_lora)
    model.encode(["a"])  # which leaves its padding set in the tokenizer
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1)
        model.default_prompt_name = "query"
        checkpoints.save(2, export=tmp_path / "live")
    model.save_pretrained(str(tmp_path / "stock"))
    consolidate(run, tmp_path / "ours")
    consolidate(tmp_path / "stock", tmp_path / "again")
    assert (tmp_path / "live/README.md").exists()
    for name in ("live", "ours", "again"):
        assert_same_folder(tmp_path / name, tmp_path / "stock", but=["README.md"])
    assert command("diff", run, tmp_path / "stock").exit_code == 0
    back = type(model)(str(tmp_path / "ours"), device="cpu")
    assert_same(back.encode(["a b"]), model.encode(["a b"]))
    fresh = warm_start(
        tmp_path / "next", sentence_model(tmp_path / "base", 2, with_lora), tmp_path / "live"
    )
    assert_same(fresh.state_dict(), model.state_dict())


class OnTheHub(nn.Module, PyTorchModelHubMixin):
    def __init__(self, width=3):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 2), nn.BatchNorm1d(2))


def test_the_hubs_mixin(run, tmp_path):
    with Checkpointer(run, model := OnTheHub(5)) as checkpoints:
        checkpoints.save(1, export=tmp_path / "live")
        checkpoints.export(tmp_path / "narrow", dtype="bf16")
    model.save_pretrained(tmp_path / "stock")
    consolidate(run, tmp_path / "ours")
    assert_same_folder(tmp_path / "live", tmp_path / "stock")
    assert_same_folder(tmp_path / "ours", tmp_path / "stock", but=["README.md"])
    assert_same(exported(tmp_path / "narrow"), dict(model.bfloat16().state_dict()))


def write_transposed(self, folder):
    save_file({"table": self.embed.weight.detach().t().contiguous()}, f"{folder}/mine.safetensors")
    Path(folder, "about.json").write_text(json.dumps({"total": self.six.sum().item()}))


def write_after_a_barrier(self, folder):
    torch.distributed.barrier()


def export_and_train_on(setup, run, out, write):
    Net.save_pretrained = write
    try:
        training = Training(setup, seed=1)
        with training.checkpointer(run) as checkpoints:
            checkpoints.save(1)
            try:
                outcome = checkpoints.export(out).wait()
            except CheckpointError as error:
                outcome = str(error)
        training.steps(1, 2)
        return outcome
    finally:
        del Net.save_pretrained


@pytest.mark.parametrize("engine", ["zero3", "fsdp2", "fsdp1"])
def test_it_is_called_on_the_gathered_weights(on_ranks, run, tmp_path, engine):
    on_ranks(2, export_and_train_on, Setup(engine), run, tmp_path / "live", write_transposed)
    (stock := tmp_path / "stock").mkdir()
    write_transposed(model := Setup(engine).plain_model(seed=1), stock)
    assert_same_folder(tmp_path / "live", stock)
    assert "Net has a save_pretrained of its own" in consolidate(run, tmp_path / "plain")
    assert_same(load_file(tmp_path / "plain/model.safetensors"), dict(model.state_dict()))


def test_a_collective_in_it_fails_the_export_and_nothing_else(on_ranks, run, tmp_path):
    arguments = Setup("ddp"), run, tmp_path / "out", write_after_a_barrier
    for outcome in on_ranks(2, export_and_train_on, *arguments):
        assert "calls the collective barrier" in outcome


def test_a_save_never_calls_the_users_method(run, tmp_path):
    calls = []

    class Uploading(transformers.LlamaForCausalLM):
        def save_pretrained(self, *arguments, **keywords):
            calls.append(arguments)
            super().save_pretrained(*arguments, **keywords)

    with Checkpointer(run, Uploading(build("llama").config)) as checkpoints:
        checkpoints.save(1).wait()
        assert not calls
        checkpoints.export(tmp_path / "live", max_shard_size="6KB")
    consolidate(run, tmp_path / "ours", "--max-shard-size", "6KB")
    assert len(calls) == 1 and not (tmp_path / "live/model.safetensors").exists()
    assert_same(exported(tmp_path / "ours"), exported(tmp_path / "live"))


def test_it_leaves_the_random_generators_and_the_model_alone(run, tmp_path):
    class Restless(nn.Linear):
        def save_pretrained(self, folder):
            self.weight.data += torch.rand(())
            torch.save(self.state_dict(), f"{folder}/pytorch_model.bin")

    (tmp_path / "out").mkdir()
    save_file({"weight": torch.zeros(2, 2)}, tmp_path / "out/model.safetensors")
    model = Restless(2, 2)
    before = torch.get_rng_state(), model.weight.clone()
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1, export=tmp_path / "out")
    assert_same((torch.get_rng_state(), model.weight), before)
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["pytorch_model.bin"]
