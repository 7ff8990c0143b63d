"""`consolidate` on checkpoints that the real tools write, against the live model's weights."""

import json
import os
import pty
import shutil
import subprocess
import sys
from unittest.mock import patch

import foreign
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from helpers import (
    assert_refused,
    assert_same,
    command,
    contents,
    exported,
    filled,
    flip_byte,
    save_steps,
    value_of,
)
from safetensors.torch import load_file, save_file
from training import Setup, Training, transformer

from orchestrator import Checkpointer
from orchestrator.storage.local import LocalPath

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ZERO3, ZERO2 = ("zero", Setup("zero3", 3)), ("zero", Setup("zero2", 3))
DCP, DCP_HF = ("dcp", Setup("fsdp2", 3)), ("dcp-hf", Setup("fsdp2", 3))
SOURCES = [
    ("zero", Setup("zero0", 2)),
    ("zero", Setup("zero1", 2)),
    ("zero", Setup("zero1+bf16+fp32grad", 3)),
    ("zero", Setup("zero2+bf16", 4)),
    ("zero", Setup("zero2+bf16+offload", 1)),
    ("zero", Setup("zero3+bf16", 4)),
    ("zero", Setup("zero3", 1)),
    ("dcp", Setup("plain", 1)),
    ("dcp", Setup("ddp", 2)),
    ("dcp", Setup("fsdp2+tp", 4)),
    ("dcp-hf", Setup("tp", 2)),
    ("dcp-hf", Setup("hsdp", 4)),
    *(ZERO2, ZERO3, DCP, DCP_HF),
]


@pytest.fixture(scope="module")
def written(on_ranks, tmp_path_factory):
    made = {}

    def get(source, steps=1):
        if (source, steps) not in made:
            tool, setup = source
            folder = tmp_path_factory.mktemp("foreign") / "source"
            made[source, steps] = (
                folder,
                on_ranks(setup.ranks, foreign.write, tool, setup, folder, steps)[0],
            )
        return made[source, steps]

    return get


def consolidated(source, out, *options):
    result = command("consolidate", source, out, *options)
    assert result.exit_code == 0, result.output
    return exported(out)


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: f"{source[0]}-{source[1]}")
def test_output_is_bit_exact_and_no_code_runs(written, tmp_path, source):
    folder, weights = written(source)
    assert_same(consolidated(folder, tmp_path / "out"), weights)
    assert command("verify", folder).exit_code == 0
    assert not folder.with_suffix(".tripped").exists()


def warm_start(folder, run):
    training = Training(Setup("zero3"), seed=7)
    with training.checkpointer(run) as checkpoints:
        return checkpoints.restore(folder), training.full_state().weights


@pytest.mark.parametrize("source", [ZERO2, ZERO3, DCP, DCP_HF], ids=lambda source: source[0])
def test_any_source_is_a_warm_start(on_ranks, written, run, source):
    folder, weights = written(source)
    for step, loaded in on_ranks(2, warm_start, folder, run):
        assert step == 0
        assert_same(loaded, weights)


def test_the_ways_to_point_at_a_checkpoint(written, tmp_path):
    folder, weights = written(ZERO3)
    trainer = tmp_path / "mon modèle [v2]"
    shutil.copytree(folder, trainer / "checkpoint-10")
    shutil.copytree(written(ZERO3, steps=2)[0], trainer / "checkpoint-9")
    (trainer / "checkpoint-10/latest").write_bytes(b"\xef\xbb\xbfglobal_step1\r\n")
    (trainer / "checkpoint-10/config.json").write_text('{"model_type": "mine"}')
    (tmp_path / "link").symlink_to(trainer)
    paths = [trainer, f"{trainer}/checkpoint-10/", tmp_path / "link/checkpoint-10/global_step1"]
    for index, path in enumerate(paths):
        assert_same(consolidated(path, tmp_path / f"out{index}"), weights)
        assert (tmp_path / f"out{index}/config.json").read_text() == '{"model_type": "mine"}'


def one_file(folder, rank):
    patterns = (f"*/*rank_{rank}_*optim_states.pt", f"__{rank}_0.distcp", f"shard-0000{rank + 1}-*")
    return next(file for pattern in patterns for file in folder.glob(pattern))


def flip_a_weight(file, weights):
    data = file.read_bytes()
    needles = (row.numpy().tobytes() for row in weights["blocks.0.up.weight"])
    flip_byte(file, next(at for needle in needles if (at := data.find(needle)) >= 0))


FAULTS = [
    (source, fault)
    for source in (ZERO2, ZERO3, DCP, DCP_HF)
    for fault in ("missing", "short", "stale")
]
FAULTS += [(source, fault) for source in (ZERO2, ZERO3, DCP) for fault in ("flipped", "other step")]


@pytest.mark.parametrize(
    ("source", "fault"), FAULTS, ids=lambda v: v if isinstance(v, str) else f"{v[0]}-{v[1]}"
)
def test_a_bad_shard_is_named_and_the_destination_untouched(written, tmp_path, source, fault):
    original, weights = written(source)
    folder, out = shutil.copytree(original, tmp_path / "source"), tmp_path / "out"
    consolidated(folder, out)
    before, file = contents(out), one_file(folder, 1)
    name = file.name
    if fault == "missing":
        file.unlink()
        name = "shard-00002" if source == DCP_HF else name
    elif fault == "short":
        file.write_bytes(file.read_bytes()[:-9])
    elif fault == "flipped":
        flip_a_weight(file, weights)
    elif fault == "other step":
        shutil.copy(one_file(written(source, steps=2)[0], 1), file)
    else:
        other_size = (source[0], Setup(source[1].engine, 2))
        shutil.copy(one_file(written(other_size)[0], 1), file)
    assert_refused(command("consolidate", folder, out), name)
    assert_refused(command("verify", folder), name)
    assert contents(out) == before
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_optimizer_moments_are_not_read(tmp_path):
    model = torch.nn.Linear(1000, 1000)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1000)).sum().backward()
    optimizer.step()
    dcp.save(
        {"model": model.state_dict(), "optim": optimizer.state_dict()},
        checkpoint_id=tmp_path / "dcp",
    )
    with Checkpointer(tmp_path / "ours", model, optimizer) as checkpoints:
        checkpoints.save(1)
    for name in ("dcp", "ours"):
        counts, read = [], LocalPath.read_into
        with patch.object(
            LocalPath,
            "read_into",
            lambda *call, c=counts, r=read: c.append(len(call[2])) or r(*call),
        ):
            assert_same(consolidated(tmp_path / name, tmp_path / "out"), dict(model.state_dict()))
        assert sum(counts) < 1.05 * model.weight.nbytes


def write_without_last_shard(folder):
    weights = foreign.write("dcp-hf", Setup("fsdp2", model="llama"), folder)
    return {name: tuple(tensor.shape) for name, tensor in weights.items()}


def test_a_missing_last_shard_is_admitted_and_caught_by_a_config(on_ranks, tmp_path):
    folder, out = tmp_path / "source", tmp_path / "out"
    on_ranks(2, write_without_last_shard, folder)
    transformer("llama").save_pretrained(tmp_path / "config")
    consolidated(folder, out, "--config", tmp_path / "config")
    _, report = transformers.LlamaForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    one_file(folder, 1).unlink()
    assert (
        "could not check: whether shards after number 1"
        in command("consolidate", folder, tmp_path / "half").stderr
    )
    assert_refused(
        command("consolidate", folder, out, "--config", tmp_path / "config"),
        "[12, 16] stored, [23, 16] expected",
    )


def test_an_ambiguous_model_lists_the_choices(tmp_path):
    models = {"policy": filled(1), "critic": filled(2)}
    dcp.save(
        {name: model.state_dict() for name, model in models.items()}, checkpoint_id=tmp_path / "dcp"
    )
    with Checkpointer(tmp_path / "ours", models) as checkpoints:
        checkpoints.save(1)
    for source in (tmp_path / "dcp", tmp_path / "ours"):
        assert_refused(
            command("consolidate", source, tmp_path / "out"), "--select", "'critic', 'policy'"
        )
        assert_same(
            consolidated(source, tmp_path / "out", "--select", "critic"),
            dict(filled(2).state_dict()),
        )
        assert set(consolidated(source, tmp_path / "part", "--select", "policy.1.")) == {
            "weight",
            "bias",
        }
        assert_refused(
            command("consolidate", source, tmp_path / "out", "--select", "pol"), "'pol.'"
        )


def test_wrapper_prefixes_go_and_real_names_stay(tmp_path):
    llama = transformer("llama").state_dict()
    dcp.save(
        {f"module._orig_mod.{name}": tensor for name, tensor in llama.items()},
        checkpoint_id=tmp_path / "dcp",
    )
    assert_same(consolidated(tmp_path / "dcp", tmp_path / "out"), dict(llama))


def test_resharding_and_casting_safetensors(tmp_path):
    model = transformer("gpt2")
    model.save_pretrained(tmp_path / "source", max_shard_size="5KB")
    tensors = consolidated(
        tmp_path / "source",
        tmp_path / "out",
        "--dtype",
        "bf16",
        "--max-shard-size",
        "4 KiB",
        "--workers",
        3,
    )
    assert_same(tensors, {name: t.bfloat16() for name, t in exported(tmp_path / "source").items()})
    assert all(
        sum(t.nbytes for t in load_file(file).values()) <= 4096
        for file in (tmp_path / "out").glob("model-*")
    )
    assert transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


def test_a_cast_leaves_integers_alone(written, tmp_path):
    folder, weights = written(ZERO3)
    assert_same(
        consolidated(folder, tmp_path / "out", "--dtype", "fp16")["count"], weights["count"]
    )


def test_zero_lora_becomes_an_adapter_or_is_merged(on_ranks, tmp_path):
    setup = Setup("zero3", model="gpt2", peft="lora+head")
    weights, _ = on_ranks(2, foreign.write_zero_lora, setup, tmp_path / "source")
    plain = setup.plain_model(seed=2).eval()
    plain.load_state_dict(weights)
    plain.save_pretrained(tmp_path / "stock")
    assert command("consolidate", tmp_path / "source", tmp_path / "adapter").exit_code == 0
    assert_same(
        *(
            load_file(tmp_path / f"{name}/adapter_model.safetensors")
            for name in ("adapter", "stock")
        )
    )
    consolidated(tmp_path / "source", tmp_path / "merged", "--merge-adapter")
    merged, tokens = (
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged"),
        torch.arange(3, 9)[None],
    )
    torch.testing.assert_close(merged(tokens).logits, plain(tokens).logits)
    assert_refused(
        command("consolidate", tmp_path / "adapter", tmp_path / "x", "--merge-adapter"),
        "without its base",
    )


def test_a_destination_that_is_or_holds_the_source_never_loses_it(tmp_path):
    source = tmp_path / "outer/source"
    transformer("gpt2").save_pretrained(source, max_shard_size="5KB")
    before = contents(source)
    assert_refused(command("consolidate", source, source), "source's own files")
    links = tmp_path / "links"
    links.mkdir()
    for file in source.iterdir():
        (links / file.name).symlink_to(file)
    assert_refused(command("consolidate", links, source), "source's own files")
    assert_same(consolidated(source, tmp_path / "outer"), exported(source))
    assert contents(source) == before


def test_a_stale_single_file_beside_shards_is_not_guessed_at(tmp_path):
    transformer("gpt2").save_pretrained(tmp_path / "source", max_shard_size="5KB")
    save_file({"old": torch.ones(1)}, tmp_path / "source/model.safetensors")
    assert_refused(command("consolidate", tmp_path / "source", tmp_path / "out"), "one is stale")
    assert "old" not in consolidated(
        tmp_path / "source/model.safetensors.index.json", tmp_path / "out"
    )


def test_a_dry_run_writes_nothing(run, tmp_path):
    save_steps(run, [1])
    result = command("consolidate", run, tmp_path / "out", "--dry-run", "--max-shard-size", 300)
    assert "model-00003-of-00003.safetensors" in result.stdout
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize(
    "option", [("--dtype", "int4"), ("--max-shard-size", "big"), ("--workers", 0)]
)
def test_wrong_usage_exits_with_2(run, tmp_path, option):
    assert command("consolidate", run, tmp_path / "out", *option).exit_code == 2


def test_it_needs_neither_torch_nor_ray_and_shows_progress_only_on_a_terminal(written, tmp_path):
    code = (
        "import sys; sys.modules.update(torch=None, ray=None, deepspeed=None)\n"
        "from orchestrator.cli.main import main; main()"
    )
    call = [sys.executable, "-c", code, "consolidate", written(ZERO3)[0], tmp_path / "out"]
    piped = subprocess.run(call, capture_output=True, check=True)
    assert b"\x1b" not in piped.stdout + piped.stderr
    screen, terminal = pty.openpty()
    subprocess.run(call, stderr=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"KiB" in os.read(screen, 1 << 16)


def test_inspect(written):
    report = json.loads(command("inspect", written(ZERO3)[0], "--json").stdout)
    parameters = sum(p.numel() for p in Setup("plain").plain_model(0).parameters())
    assert [report[key] for key in ("format", "step", "ranks", "parameters")] == [
        "DeepSpeed ZeRO-3",
        1,
        3,
        parameters,
    ]
    assert {"name": "six", "dtype": "float32", "shape": [2, 3], "bytes": 24} in report["tensors"]


def test_diff(run, tmp_path):
    with Checkpointer(run, transformer("mixtral")) as checkpoints:
        checkpoints.save(1, export=tmp_path / "out")
    assert command("diff", run, tmp_path / "out").exit_code == 0
    a = {
        "same": torch.tensor([float("nan")]),
        "moved": torch.zeros(3),
        "grown": torch.zeros(1),
        "gone": torch.zeros(1),
    }
    b = {"same": a["same"], "moved": torch.tensor([0, -0.25, 0.125]), "grown": torch.zeros(2)}
    save_file(a, tmp_path / "a.safetensors")
    save_file(b, tmp_path / "b.safetensors")
    result = command("diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["only_in_a"], report["values"]) == (
        1,
        ["gone"],
        {"moved": 0.25},
    )
    assert report["shapes"] == {"grown": [[1], [2]]}


def test_names_cannot_act_on_the_terminal(tmp_path):
    save_file({"\x1b[2Jevil\nline": torch.ones(1)}, tmp_path / "model.safetensors")
    assert r"\x1b[2Jevil\nline" in command("inspect", tmp_path).stdout
    assert value_of(consolidated(tmp_path, tmp_path / "out").values()) == 1
