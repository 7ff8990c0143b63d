"""Everything that a Checkpointer is given comes back as it was."""

import enum
import math
import random
from collections import Counter, OrderedDict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Box, assert_same, exported, filled, listed, value_of
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchdata.stateful_dataloader import StatefulDataLoader
from training import Setup, Training

from orchestrator import Checkpointer, CheckpointError, count_parameters


def test_views_of_a_flat_buffer_are_not_ties(run):
    def build(seed):
        flat = torch.randn(1_000_000, generator=torch.Generator().manual_seed(seed))
        model = nn.Module()
        model.first = nn.Parameter(flat[:6].view(2, 3))
        model.second = nn.Parameter(flat[6:12].view(3, 2).t())
        model.tied = model.first
        return model

    saved, loaded = build(1), build(2)
    with Checkpointer(run, saved) as checkpoints:
        shard = Path(checkpoints.save(1).wait()) / "rank-00000-model.safetensors"
    assert set(load_file(shard)) == {"model/first", "model/second", "__checksums__"}
    assert shard.stat().st_size < 5000
    with Checkpointer(run, loaded) as checkpoints:
        checkpoints.restore()
    assert_same(loaded.state_dict(), saved.state_dict())
    assert count_parameters(loaded).total == 12


def test_only_true_wrappers_are_stripped(run, tmp_path):
    model = nn.ModuleDict(
        {"module": nn.Linear(2, 2), "_orig_mod": nn.Linear(2, 2), "block": nn.Linear(2, 2)}
    )
    plain = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model["block"] = torch.compile(checkpoint_wrapper(model["block"]))
    with Checkpointer(run, nn.DataParallel(model)) as checkpoints:
        checkpoints.export(tmp_path / "out")
    assert_same(exported(tmp_path / "out"), plain)


def test_every_dtype_and_odd_shape_round_trips(run, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Module()
        for name in (
            "bool",
            "uint8",
            "int16",
            "int64",
            "float16",
            "bfloat16",
            "float64",
            "complex64",
        ):
            for label, shape in {"scalar": (), "empty": (0, 3), "odd": (3, 1)}.items():
                model.register_buffer(
                    f"{name}_{label}", (torch.rand(shape) * 99).to(getattr(torch, name))
                )
        model.conv = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        return model

    saved, loaded = build(1), build(2)
    with Checkpointer(run, saved) as checkpoints:
        checkpoints.save(1, export=tmp_path / "out")
    with Checkpointer(run, loaded) as checkpoints:
        checkpoints.restore()
    assert_same(loaded.state_dict(), saved.state_dict())
    assert_same(exported(tmp_path / "out"), dict(saved.state_dict()))


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_restore_into_a_fresh_optimizer_while_gradients_exist(run, optimizer):
    setup = Setup("plain", 1, optimizer=optimizer, dropout=0.3)
    unbroken = Training(setup, seed=1)
    with unbroken.checkpointer(run) as checkpoints:
        unbroken.steps(1, 2)
        checkpoints.save(2)
        expected = unbroken.steps(3, 5)
    resumed = Training(setup, seed=2)
    resumed.loss(9).backward()
    with resumed.checkpointer(run) as checkpoints:
        checkpoints.restore()
    assert resumed.steps(3, 5) == expected


class Phase(enum.Enum):
    WARM_UP = object()


class Mode(enum.IntFlag):
    A = 1
    B = 2


Point = namedtuple("Point", "x y")


def test_extra_state_round_trips_without_pickle(run):
    plain = {
        1: (Phase.WARM_UP, Mode.A | Mode.B, Point(1, 2), [None, True, 2**100, -0.0]),
        (1, "a"): {math.inf, -math.inf},
        "containers": [
            Counter({3: 1}),
            OrderedDict(b=1),
            deque([1], 4),
            frozenset("a"),
            {"dict": 1},
        ],
        "others": [b"\0\xff", 1j, Path("a/b"), torch.Size([2]), torch.bfloat16, np.float32(1.5)],
        "generator": np.random.default_rng(3).bit_generator.state,
        "legacy": np.random.RandomState(3).get_state(),
        "tensor": torch.arange(6).view(2, 3).t(),
        "empty": np.zeros((0, 2)),
        "nan": math.nan,
    }
    loaded = Box()
    with Checkpointer(run, filled(0), state={"box": Box(plain)}) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, filled(0), state={"box": loaded}) as checkpoints:
        checkpoints.restore()
    assert loaded.value.pop((1, "a")) == plain.pop((1, "a"))
    assert repr(loaded.value) == repr(plain)


def test_an_unsupported_object_fails_the_call_and_is_named_by_its_path(run):
    box = Box({"history": [1, {"callback": print}]})
    with Checkpointer(run, filled(0), state={"log": box}) as checkpoints:
        with pytest.raises(
            CheckpointError, match=r"state\['log'\]\['history'\]\[1\]\['callback'\]"
        ):
            checkpoints.save(1)
        box.value = "mended"
        checkpoints.save(2)
    assert [entry["step"] for entry in listed(run)] == [2]


def test_rng_scaler_and_data_loader_resume(run):
    def draws(seed, count, save_at=None):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        loader = StatefulDataLoader(range(100), batch_size=2, shuffle=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**seed)
        with Checkpointer(
            run, nn.Module(), state={"data": loader, "scaler": scaler}
        ) as checkpoints:
            seen = []
            for step, batch in zip(
                range(checkpoints.restore() + 1, count + 1), loader, strict=False
            ):
                numbers = (random.random(), np.random.rand(), torch.rand(()).item())
                seen.append((batch.tolist(), numbers, scaler.get_scale()))
                if step == save_at:
                    checkpoints.save(step)
        return seen

    assert draws(1, 6, save_at=3)[3:] == draws(2, 6)


def test_several_models_and_optimizers_share_a_checkpoint(run, tmp_path):
    def build(value):
        models = {"policy": filled(value), "critic": filled(value + 1)}
        optimizers = {name: torch.optim.Adam(model.parameters()) for name, model in models.items()}
        ema = filled(value + 2)
        return models, optimizers, ema, Checkpointer(run, models, optimizers, state={"ema": ema})

    models, optimizers, _, checkpoints = build(1)
    with checkpoints:
        models["critic"](torch.ones(8)).sum().backward()
        optimizers["critic"].step()
        checkpoints.save(1)
        checkpoints.export(tmp_path / "ema", model="ema")
        with pytest.raises(CheckpointError, match="'critic', 'ema', 'policy'"):
            checkpoints.export(tmp_path / "which")
    new_models, new_optimizers, new_ema, checkpoints = build(7)
    with checkpoints:
        checkpoints.restore()
    for name in models:
        assert_same(new_models[name].state_dict(), models[name].state_dict())
        assert_same(
            new_optimizers[name].state_dict()["state"], optimizers[name].state_dict()["state"]
        )
    assert value_of(new_ema.parameters()) == value_of(exported(tmp_path / "ema").values()) == 3


def test_a_modules_extra_state_resumes(run):
    class Counting(nn.Linear):
        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    saved, loaded = Counting(1, 1), Counting(1, 1)
    saved.calls = 5
    with Checkpointer(run, saved) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, loaded) as checkpoints:
        checkpoints.restore()
    assert loaded.calls == 5
