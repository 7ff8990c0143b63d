"""Each way to a folder gives what `save_pretrained` gives, and each folder is a warm start."""

import importlib
import json

import pytest
import torch
import transformers
from architectures import (
    ARCHITECTURES,
    assert_same_folder,
    build,
    loaded,
    outputs,
    read_folder,
    save_with_dcp,
)
from helpers import assert_same, command, consolidate, exported, warm_start
from safetensors.torch import save_file
from training import Setup, Training

from orchestrator import Checkpointer, CheckpointError
from orchestrator.tensors import pieces

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")


def three_ways(model, folder, dtype=None):
    """Returns the folders of `export`, and of `consolidate` on our save and on DCP's."""
    model.save_pretrained(folder / "stock")
    with Checkpointer(folder / "run", model) as checkpoints:
        checkpoints.save(1)
        checkpoints.export(folder / "live", dtype=dtype)
    options = ["--dtype", dtype] if dtype else []
    assert "note" not in consolidate(folder / "run", folder / "ours", *options)
    save_with_dcp(model, folder / "shards")
    consolidate(folder / "shards", folder / "dcp", "--config", folder / "stock", *options)
    return [folder / name for name in ("live", "ours", "dcp")]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_same_files_names_and_outputs(tmp_path, name):
    model = build(name)
    for folder in three_ways(model, tmp_path):
        assert_same_folder(folder, tmp_path / "stock")
    assert_same(outputs(name, loaded(type(model), tmp_path / "live")), outputs(name, model))
    assert command("diff", tmp_path / "run", tmp_path / "stock").exit_code == 0
    for source in ("live", "shards"):
        fresh = warm_start(tmp_path / "next", build(name, seed=2), tmp_path / source)
        assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("deepseek-v3", "bfloat16"), ("t5", "float16"), ("t5", "bfloat16"), ("llava", "bfloat16")],
)
def test_a_cast_leaves_wide_what_the_library_does(tmp_path, name, dtype):
    model = build(name)
    folders = three_ways(model, tmp_path, dtype)
    consolidate(tmp_path / "stock", tmp_path / "again", "--dtype", dtype)
    loaded(type(model), tmp_path / "stock", dtype=dtype).save_pretrained(tmp_path / "narrow")
    for folder in (*folders, tmp_path / "again"):
        assert_same(exported(folder), exported(tmp_path / "narrow"))
        assert loaded(type(model), folder).dtype == getattr(torch, dtype)


CUSTOM = """
import torch, transformers
from .layers import table

class Config(transformers.PreTrainedConfig):
    model_type = "toy"

class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.table = table()
        self.post_init()
"""


def test_custom_code_goes_along_and_never_runs(tmp_path, monkeypatch):
    (package := tmp_path / "toys").mkdir()
    (package / "toy.py").write_text(CUSTOM)
    (package / "layers.py").write_text("import torch\ntable = lambda: torch.nn.Embedding(8, 4)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    toy = importlib.import_module("toys.toy")
    toy.Config.register_for_auto_class()
    toy.Model.register_for_auto_class("AutoModel")
    model = toy.Model(toy.Config())
    for folder in three_ways(model, tmp_path):
        assert_same_folder(folder, tmp_path / "stock")
    assert not (tmp_path / "m").exists()
    back = loaded(transformers.AutoModel, tmp_path / "ours", trust_remote_code=True)
    assert_same(back.state_dict(), model.state_dict())
    fresh = warm_start(tmp_path / "next", toy.Model(toy.Config()), tmp_path / "live")
    assert_same(fresh.state_dict(), model.state_dict())


def test_a_config_cannot_have_anything_fetched(tmp_path, monkeypatch):
    (model := build("llama")).config.save_pretrained(tmp_path / "shards")
    save_with_dcp(model, tmp_path / "shards")
    config = json.loads((file := tmp_path / "shards/config.json").read_text())
    kernel = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "a/kernel")
    file.write_text(json.dumps(config | kernel))
    attempts = []
    monkeypatch.setattr("socket.getaddrinfo", lambda *call, **_: attempts.append(call) or [])
    assert "note" not in consolidate(tmp_path / "shards", tmp_path / "out")
    file.write_text('{"model_type": "dpt", "backbone": "a/backbone"}')
    assert "could not be rebuilt" in consolidate(tmp_path / "shards", tmp_path / "other")
    assert not attempts
    assert_same(exported(tmp_path / "out"), dict(model.state_dict()))


def test_a_tie_that_was_undone_keeps_the_other_ties(tmp_path):
    model = build("bart")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    for folder in three_ways(model, tmp_path):
        assert_same_folder(folder, tmp_path / "stock")
        assert_same(outputs("bart", loaded(type(model), folder)), outputs("bart", model))


def test_an_export_has_the_config_of_its_moment(run, tmp_path):
    model = build("qwen3-tied")
    with Checkpointer(run, model) as checkpoints:
        checkpoints.export(tmp_path / "out").wait()
        model.config.tie_word_embeddings = False
        checkpoints.export(tmp_path / "out")
    assert_same(loaded(type(model), tmp_path / "out").state_dict(), model.state_dict())


def test_extra_state_that_is_a_tensor_is_exported(tmp_path):
    class Scaled(torch.nn.Linear):
        def get_extra_state(self):
            return torch.arange(3, dtype=torch.uint8)

        def set_extra_state(self, state):
            pass

    model = build("llama")
    model.lm_head.__class__ = Scaled
    for folder in three_ways(model, tmp_path):
        assert_same_folder(folder, tmp_path / "stock")


def test_what_from_pretrained_passes_over_is_no_mismatch(run, tmp_path):
    """As on the Hub: no prefix, the old names of norms, and buffers that are long gone."""
    model = build("bert")
    model.save_pretrained(tmp_path)
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor.clone()
        for name, tensor in exported(tmp_path).items()
    }
    tensors["bert.embeddings.position_ids"] = torch.arange(512)[None]
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same(warm_start(run, build("bert", 2), tmp_path).state_dict(), model.state_dict())
    with pytest.raises(CheckpointError, match="unexpected in the checkpoint: 'cls.predictions"):
        warm_start(run, build("bert", 2).bert, tmp_path)
    with pytest.warns(UserWarning, match="only what matches"):
        body = warm_start(run, build("bert", 2).bert, tmp_path, strict=False)
    assert_same(body.state_dict(), model.bert.state_dict())


def restore_sharded(setup, run, source):
    sizes, fill = [], pieces.StoredTensor.fill
    training = Training(setup, seed=2)
    pieces.StoredTensor.fill = lambda *call: sizes.append(call[2].size) or fill(*call)
    try:
        with training.checkpointer(run) as checkpoints:
            checkpoints.restore(source)
    finally:
        pieces.StoredTensor.fill = fill
    return training.full_state().weights, sum(sizes)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2", "fsdp1"])
def test_each_rank_reads_only_its_part_of_the_experts(on_ranks, run, tmp_path, engine):
    setup = Setup(engine, model="mixtral")
    (model := setup.plain_model(seed=1)).save_pretrained(tmp_path / "hub", max_shard_size="9KB")
    assert any(
        ".w1." in name
        for name in read_folder(tmp_path / "hub")["model.safetensors.index.json"]["weight_map"]
    )
    results = on_ranks(2, restore_sharded, setup, run, tmp_path / "hub")
    assert_same(results[0][0], dict(model.state_dict()))
    assert sum(elements for _, elements in results) == model.num_parameters()
