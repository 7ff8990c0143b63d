"""Folders as people have them. Each file is carried or named, and no stale one is left to load."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from architectures import assert_same_folder, build, loaded, save_with_dcp
from helpers import (
    ROOT,
    assert_refused,
    assert_same,
    command,
    consolidate,
    contents,
    exported,
    filled,
    value_of,
    warm_start,
)
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

from orchestrator import Checkpointer

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 999\n"


def tokenizer(template):
    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """One checkpoint of each kind, by name. Tests change only their own copies."""
    folder = tmp_path_factory.mktemp("samples")
    shutil.copytree(ROOT / "tests/fixtures/foreign", folder, dirs_exist_ok=True)
    save_with_dcp(filled(1), folder / "dcp")
    (model := build("llama")).save_pretrained(folder / "llama")
    model.save_pretrained(folder / "shards", max_shard_size="6KB")
    tokenizer(None).save_pretrained(folder / "shards")
    with Checkpointer(folder / "ours", filled(1)) as checkpoints:
        checkpoints.save(1)
    return folder


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def test_each_file_is_carried_or_named(samples, tmp_path):
    source = shutil.copytree(samples / "llama", tmp_path / "source")
    tokenizer({"default": "plain", "tool_use": "tools"}).save_pretrained(source)
    plant(source, "normalizer.json", "LICENSE", "1_Pooling/config.json", "voices/a.npy")
    shutil.copytree(source, tmp_path / "expected")
    others = [
        "optimizer.pt",
        "pytorch_model.bin",
        "trainer_state.json",
        ".gitattributes",
        "train.py",
    ]
    plant(source, *others, "onnx/model.onnx", "runs/events", "best/model.safetensors")
    said = consolidate(source, tmp_path / "out")
    assert_same_folder(tmp_path / "out", tmp_path / "expected")
    assert all(repr(name) in said for name in (*others, "onnx", "runs", "best"))
    for _ in range(2):
        consolidate(source, source / "out")
    assert_same_folder(source / "out", tmp_path / "expected")


def test_a_folder_that_describes_no_model_gives_no_files(tmp_path):
    save_file({"w": torch.ones(1)}, tmp_path / "mine.safetensors")
    plant(tmp_path, "diary.txt", "photos/a.jpg")
    assert "'diary.txt', 'photos'" in consolidate(tmp_path / "mine.safetensors", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


@pytest.mark.parametrize("template", [None, "new"])
def test_no_stale_file_changes_what_loads(samples, tmp_path, template):
    out = tmp_path / "out"
    tokenizer({"default": "old", "tool_use": "old"}).save_pretrained(out)
    (out / "added_tokens.json").write_text('{"old": 1}')
    plant(out, "notes.json", "README.md", "additional_chat_templates/notes.txt")
    source = shutil.copytree(samples / "llama", tmp_path / "source")
    tokenizer(template).save_pretrained(source)
    (source / "README.md").write_text("the source's")
    said = consolidate(source, out)
    assert "tool_use.jinja" in said and "own 'README.md'" in said
    assert (out / "additional_chat_templates/tool_use.jinja.stale").read_text() == "old"
    back = transformers.AutoTokenizer.from_pretrained(out)
    assert (back.chat_template, back.get_vocab()) == (template, {"a": 0})
    for name in ("notes.json", "README.md", "additional_chat_templates/notes.txt"):
        assert (out / name).read_text() == "{}"


def test_a_runs_old_template_does_not_override_its_checkpoints(samples, tmp_path):
    tokenizer("old").save_pretrained(tmp_path / "run")
    shutil.copytree(samples / "llama", tmp_path / "run/checkpoint-2")
    tokenizer(None).save_pretrained(tmp_path / "run/checkpoint-2")
    plant(tmp_path / "run", "token.txt", "data/eval.json")
    said = consolidate(tmp_path / "run", tmp_path / "out")
    assert "did not copy the files 'chat_template.jinja', 'data', 'token.txt'" in said
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template is None


@pytest.mark.parametrize("sizes", [("1GB", "9KB"), ("9KB", "1GB")])
def test_an_export_replaces_the_weights_of_diffusers(run, tmp_path, sizes):
    build("unet", 1).save_pretrained(tmp_path / "out", max_shard_size=sizes[0])
    with Checkpointer(run, model := build("unet", 2)) as checkpoints:
        checkpoints.export(tmp_path / "out", max_shard_size=sizes[1])
    assert_same(loaded(type(model), tmp_path / "out").state_dict(), model.state_dict())


def test_one_shard_stands_for_its_model(samples, tmp_path):
    source = shutil.copytree(samples / "shards", tmp_path / "source")
    first, *_, last = sorted(source.glob("model-*"))
    consolidate(first, tmp_path / "out")
    assert_same(exported(tmp_path / "out"), exported(source))
    last.unlink()
    assert_refused(command("verify", first), last.name)
    (source / "model.safetensors.index.json").unlink()
    assert_refused(command("verify", first), "index.json is missing")
    assert_refused(command("consolidate", first, tmp_path / "out"), "index.json is missing")
    assert command("inspect", first).exit_code == 0


def test_a_processor_that_stays_keeps_its_template(run, tmp_path):
    plant(out := tmp_path / "out", "processor_config.json", "chat_template.jinja")
    with Checkpointer(run, build("llama"), tokenizer=tokenizer(None)) as checkpoints:
        checkpoints.export(out)
    assert (out / "chat_template.jinja").exists()


@pytest.mark.parametrize("config", [{"auto_map": 5}, {"model_type": []}, {"hidden_size": "wide"}])
def test_a_config_that_makes_no_sense_gives_no_traceback(samples, tmp_path, config):
    shutil.copytree(samples / "dcp", tmp_path / "dcp")
    (tmp_path / "dcp/config.json").write_text(json.dumps({"model_type": "gpt2"} | config))
    assert "could not be rebuilt" in consolidate(tmp_path / "dcp", tmp_path / "out")
    result = command(
        "consolidate", tmp_path / "dcp", tmp_path / "out", "--config", tmp_path / "dcp"
    )
    assert_refused(result, "cannot use --config")


@pytest.mark.parametrize("size", ["1GB", "6KB"])
def test_a_variant_alone_is_the_model(tmp_path, size):
    (model := build("llama")).save_pretrained(tmp_path / "in", variant="fp16", max_shard_size=size)
    consolidate(tmp_path / "in", tmp_path / "out")
    assert_same(exported(tmp_path / "out"), dict(model.state_dict()))
    model.save_pretrained(tmp_path / "in", variant="ema")
    assert_refused(command("consolidate", tmp_path / "in", tmp_path / "out"), "several variants")


@pytest.mark.parametrize(
    ("final", "best", "is_older", "expected"),
    [
        (6, None, True, 6),
        (2, None, False, 6),
        (2, 2, True, 2),
        (7, None, False, 7),
        (1, None, True, None),
    ],
)
def test_a_final_model_beside_checkpoints(tmp_path, final, best, is_older, expected):
    run = tmp_path / "run"
    for step, folder in [(2, run / "checkpoint-2"), (6, run / "checkpoint-6"), (final, run)]:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(filled(step).state_dict(), folder / "model.safetensors")
    state = {"global_step": 6, "best_model_checkpoint": best and f"elsewhere/checkpoint-{best}"}
    (run / "checkpoint-6/trainer_state.json").write_text(json.dumps(state))
    os.utime(run / "model.safetensors", (0, 0) if is_older else (4e9, 4e9))
    if expected is None:
        assert_refused(command("consolidate", run, tmp_path / "out"), "checkpoint-6", "final model")
    else:
        assert "checkpoint-6" in consolidate(run, tmp_path / "out")
        assert value_of(exported(tmp_path / "out").values()) == expected


@pytest.mark.parametrize("name", ["zero2", "zero3", "xla-fsdp", "dcp", "shards", "ours"])
def test_a_trip_through_macos_changes_nothing(samples, tmp_path, name):
    source = shutil.copytree(samples / name, tmp_path / "source")
    consolidate(source, tmp_path / "before")
    for place in list(source.rglob("*")):
        place.with_name(f"._{place.name}").write_bytes(b"\0\5\x16\7" + bytes(99))
    assert command("verify", source).exit_code == 0
    consolidate(source, tmp_path / "after")
    assert contents(tmp_path / "after") == contents(tmp_path / "before")


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("zero2", "*optim_states.pt"),
        ("dcp", "*.distcp"),
        ("shards", "model-*"),
        ("shards", "tokenizer.json"),
        ("ours", "*-model.safetensors"),
    ],
)
def test_a_git_lfs_pointer_is_called_that(samples, tmp_path, name, pattern):
    source = shutil.copytree(samples / name, tmp_path / "source")
    for file in source.rglob(pattern):
        file.write_text(POINTER)
    assert_refused(command("verify", source), "git lfs pull")
    assert_refused(command("consolidate", source, tmp_path / "out"), "git lfs pull")


@pytest.mark.parametrize("name", ["qwen3-tied", "llama"])
def test_an_index_may_list_an_absent_tensor_only_if_it_is_tied(run, tmp_path, name):
    (model := build(name)).save_pretrained(source := tmp_path / "source", max_shard_size="6KB")
    index = json.loads((file := source / "model.safetensors.index.json").read_text())
    shard = index["weight_map"].setdefault(
        "lm_head.weight", index["weight_map"]["model.norm.weight"]
    )
    tensors = {k: t.clone() for k, t in load_file(source / shard).items() if k != "lm_head.weight"}
    save_file(tensors, source / shard)
    file.write_text(json.dumps(index))
    if name == "llama":
        assert_refused(command("verify", source), shard, "lm_head.weight")
        assert_refused(command("consolidate", source, tmp_path / "out"), shard)
        return
    assert command("verify", source).exit_code == 0
    consolidate(source, tmp_path / "out")
    for back in (loaded(type(model), tmp_path / "out"), warm_start(run, build(name, 2), source)):
        assert_same(back.state_dict(), model.state_dict())


def test_a_pipelines_folder_lists_its_models(tmp_path):
    for name in ("unet", "vae"):
        build(name).save_pretrained(tmp_path / "pipeline" / name)
    assert_refused(command("consolidate", tmp_path / "pipeline", tmp_path / "out"), "'unet', 'vae'")


def test_torch_is_imported_only_for_a_librarys_word(tmp_path):
    (model := build("mixtral")).save_pretrained(tmp_path / "stock")
    with Checkpointer(tmp_path / "run", model) as checkpoints:
        checkpoints.save(1)
    save_with_dcp(model, tmp_path / "dcp")
    shutil.copy(tmp_path / "stock/config.json", tmp_path / "dcp")
    code = "import sys; sys.modules['torch'] = None; from orchestrator.cli.main import main; main()"
    for source, *options in [("run", "--dtype", "bf16"), ("stock",), ("dcp",)]:
        call = [sys.executable, "-c", code, "consolidate", source, "out", *options]
        done = subprocess.run(call, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert ("could not be rebuilt" in done.stderr) == (source == "dcp")
    assert_same(exported(Path(tmp_path, "out")), dict(model.state_dict()))


def with_child(value):
    """As timm's ModelEmaV2 holds its model."""
    return torch.nn.ModuleDict({"module": filled(value)})


def test_a_model_with_a_submodule_named_module_equals_its_export(run, tmp_path):
    with Checkpointer(run, with_child(1)) as checkpoints:
        checkpoints.save(1, export=tmp_path / "out").wait()
        assert command("diff", run, tmp_path / "out").exit_code == 0
    with Checkpointer(tmp_path / "other", with_child(2)) as checkpoints:
        checkpoints.save(1)
    assert "values, by up to 1" in command("diff", tmp_path / "other", tmp_path / "out").stdout


def test_a_submodule_named_module_is_not_taken_for_a_wrapper(run, tmp_path):
    with Checkpointer(run, torch.nn.ModuleDict({"ema": with_child(1)})) as checkpoints:
        checkpoints.save(1)
    consolidate(run, tmp_path / "out", "--select", "ema")
    assert_same(exported(tmp_path / "out"), dict(with_child(1).state_dict()))
    torch.save(with_child(1).state_dict(), tmp_path / "theirs.pt")
    save_with_dcp(with_child(1), tmp_path / "dcp")
    for source in ("out", "theirs.pt", "dcp"):
        for model in (with_child(0), filled(0)):
            warm_start(tmp_path / "next", model, tmp_path / source)
            assert value_of(model.parameters()) == 1
