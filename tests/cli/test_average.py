"""`orchestrator average`. The oracle is torch's mean."""

import pytest
import torch
import transformers
from helpers import (
    assert_refused,
    assert_same,
    command,
    contents,
    exported,
    save_steps,
    value_of,
)
from training import Setup

from orchestrator import Checkpointer


def average(*arguments):
    result = command("average", *arguments)
    assert result.exit_code == 0, result.output
    return result.output


def test_the_last_of_a_run(run, tmp_path):
    save_steps(run, [1, 2, 4, 9], keep_last=None)
    average(run, tmp_path / "out", "--last", 3)
    assert value_of(exported(tmp_path / "out").values()) == 5
    assert_refused(command("average", run, tmp_path / "out", "--last", 5), "has 4 finite")


def test_sources_of_different_formats_in_half_precision(run, tmp_path):
    models = [Setup("plain", 1, "mixtral").plain_model(seed).bfloat16() for seed in range(3)]
    with Checkpointer(run, models[0]) as checkpoints:
        checkpoints.save(1)
    models[1].save_pretrained(tmp_path / "one", max_shard_size="4KB")
    models[2].config.save_pretrained(tmp_path / "two")
    torch.save(models[2].state_dict(), tmp_path / "two/weights.pt")
    states = [model.state_dict() for model in models]
    mean = {name: sum(state[name].float() for state in states) / 3 for name in states[0]}
    for options, dtype in [((), torch.bfloat16), (("--dtype", "fp32"), torch.float32)]:
        average(tmp_path / "one", tmp_path / "two", run, tmp_path / "out", *options)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
        varying = (name for name in mean if "norm" not in name)
        assert_same(
            loaded,
            {n: t.to(dtype) for n, t in states[0].items()}
            | {n: mean[n].to(dtype) for n in varying},
        )


def test_counters_are_the_last_ones_and_what_is_frozen_stays_exact(tmp_path):
    frozen = torch.cat([torch.rand(99), torch.tensor([torch.finfo().min])])
    for epoch in (8, 9, 10):
        state = {"w": torch.tensor([float(epoch)]), "frozen": frozen, "seen": torch.tensor(epoch)}
        torch.save(state, tmp_path / f"epoch_{epoch}.pt")
    average(tmp_path, tmp_path / "out", "--last", 3)
    assert_same(exported(tmp_path / "out"), state | {"w": torch.tensor([9.0])})


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"w": torch.ones(3), "q": torch.ones(2).byte()}, "shape of 'w'"),
        ({"w": torch.ones(2)}, "only one has 'q'"),
        ({"w": torch.ones(2), "q": torch.zeros(2).byte()}, "'q' is uint8 and differs"),
    ],
)
def test_what_has_no_mean_is_refused(tmp_path, other, words):
    torch.save({"w": torch.ones(2), "q": torch.ones(2).byte()}, tmp_path / "a.pt")
    torch.save(other, tmp_path / "b.pt")
    assert_refused(command("average", *(tmp_path / n for n in ("a.pt", "b.pt", "out"))), words)
    assert not (tmp_path / "out").exists()


def test_no_source_is_overwritten(tmp_path):
    for seed in (1, 2):
        Setup("plain", 1, "gpt2").plain_model(seed).save_pretrained(tmp_path / str(seed))
    before = contents(tmp_path / "1")
    assert_refused(command("average", *(tmp_path / name for name in "121")), "holds a checkpoint")
    assert command("average", tmp_path / "2", tmp_path / "1").exit_code == 2  # DST was forgotten
    assert contents(tmp_path / "1") == before


def test_a_sum_that_overflows_still_has_a_mean(tmp_path):
    lowest = torch.finfo().min
    for name, value in (("a.pt", 1.0), ("b.pt", 3.0)):
        torch.save({"w": torch.tensor([value, lowest])}, tmp_path / name)
    average(tmp_path / "a.pt", tmp_path / "b.pt", tmp_path / "out")
    assert exported(tmp_path / "out")["w"].tolist() == [2, lowest]
