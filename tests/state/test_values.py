"""What stands in `state=` comes back as its own type, or is refused by the save."""

import logging
import random
import time
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from helpers import Box, assert_same, filled
from torch import nn

from orchestrator import Checkpointer, CheckpointError
from orchestrator.state import codec


class Config(dict):
    __getattr__ = dict.get


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class History(list):
    def __init__(self, name):
        self.name = name


class Text(str):
    def __str__(self):
        return "another"


class Marked(torch.Tensor):
    pass


class Slotted(list):
    __slots__ = ("name",)


def subclass(base, *arguments):
    return type(f"My{base.__name__}", (base,), {})(*arguments)


def round_trip(run, value):
    with Checkpointer(run, filled(0), state={"box": (box := Box([value]))}) as checkpoints:
        checkpoints.save(1)
        box.value = None
        checkpoints.restore()
    return box.value[0]


VALUES = [
    defaultdict(list, a=[1]),
    defaultdict(None, a=1),
    Config(lr=1),
    Attributes(lr=1),
    History("loss"),
    Text("a"),
    subclass(Counter, "aab"),
    subclass(OrderedDict, {"b": 1, "a": 2}),
    subclass(defaultdict, int, {1: 2}),
    subclass(deque, [1], 3),
    *(subclass(base, [1]) for base in (tuple, set, frozenset, bytes)),
    *(subclass(base, 7) for base in (int, float)),
    np.ma.array([1.0, 2.0], mask=[0, 1]),
    np.eye(2).view(np.recarray),
    *(np.str_(""), np.bytes_(b""), np.str_("é"), np.float64(2), np.array([""]), np.bool_(True)),
    *(bytearray(b"a"), range(1, 9, 2), PurePosixPath("a"), torch.device("cpu")),
    nn.Parameter(torch.ones(2)),
    torch.ones(2).as_subclass(Marked),
    nn.BatchNorm1d(1).state_dict(),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_keeps_its_type(run, value):
    loaded = round_trip(run, value)
    assert type(loaded) is type(value)
    assert repr(loaded) == repr(value)
    assert repr(getattr(loaded, "__dict__", None)) == repr(getattr(value, "__dict__", None))


@pytest.mark.parametrize(
    "value",
    [Box(), [object()], torch.ones(1, dtype=torch.cdouble)],
    ids=lambda value: type(value).__name__,
)
def test_what_could_not_come_back_is_refused_by_the_call(run, value):
    with Checkpointer(run, filled(0), state={"box": Box({"it": value})}) as checkpoints:
        with pytest.raises(CheckpointError, match=r"state\['box'\]\['it'\].*cannot be saved"):
            checkpoints.save(1)


def logging_dict():
    value = type("History", (dict,), {})(a=torch.ones(1))
    value.kept, value.log = torch.zeros(2), logging.getLogger()
    return value


@pytest.mark.parametrize(
    ("value", "base"),
    [
        (defaultdict(lambda: 1, a=2), dict),
        (logging_dict(), dict),
        (Slotted(), list),
        (time.gmtime(0), tuple),
    ],
)
def test_a_type_that_needs_pickle_is_refused_rather_than_saved_as_its_base(run, value, base):
    with pytest.raises(CheckpointError, match="cannot be saved without pickle"):
        round_trip(run, value)
    assert round_trip(run, base(value)) == value


def test_a_value_that_would_not_load_is_refused_by_the_save(run):
    class Key(list):
        def __hash__(self):
            return self.number

    (key := Key()).number = 1
    holder = {key: 1}
    del key.number
    with Checkpointer(run, filled(0), state={"box": Box(holder)}) as checkpoints:
        with pytest.raises(CheckpointError, match=r"reading state\['box'\] back failed"):
            checkpoints.save(1)


def test_a_nested_parameter_stays_the_optimizers(run):
    temperature = nn.Parameter(torch.ones(()))
    settings = {"losses": [{"temperature": temperature}]}
    with Checkpointer(run, filled(0), state={"settings": settings}) as checkpoints:
        checkpoints.save(1)
        temperature.data += 1
        checkpoints.restore()
    assert settings["losses"][0]["temperature"] is temperature and temperature == 1


def test_a_checkpoint_cannot_ask_for_any_object():
    text = b'{"instance":["helpers","Box",null,{"dict":[[],[]]}]}'
    assert type(codec.decode(text, None, packages={"helpers"})) is Box
    with pytest.raises(CheckpointError, match="not plain data"):
        codec.decode(text, None, packages={"torch"})


def test_dicts_and_generators_are_updated_in_place(run):
    def build(seed):
        generators = torch.Generator(), random.Random(seed), np.random.default_rng(seed)
        generators[0].manual_seed(seed)
        return {"progress": {"epoch": seed, seed: 0}, **dict(zip("abc", generators, strict=True))}

    def draws(state):
        numbers = torch.rand((), generator=state["a"]), state["b"].random(), state["c"].random()
        return state["progress"], numbers

    with Checkpointer(run, filled(0), state=(saved := build(1))) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, filled(0), state=(loaded := build(2))) as checkpoints:
        checkpoints.restore()
    assert draws(loaded) == draws(saved)


def test_a_parameter_that_only_the_optimizer_holds(run):
    def train(seed, steps):
        torch.manual_seed(seed)
        model, temperature = nn.Linear(2, 2), torch.rand(1, requires_grad=True)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        with Checkpointer(run, model, optimizer) as checkpoints:
            optimizer.add_param_group({"params": [temperature]})
            for step in range(checkpoints.restore() + 1, steps + 1):
                optimizer.zero_grad()
                (model(torch.ones(2)) * temperature).square().sum().backward()
                optimizer.step()
                if step == 2:
                    checkpoints.save(step)
        return temperature, model.state_dict()

    assert_same(train(1, 4), train(2, 4))


def test_an_optimizer_whose_parameters_were_replaced_is_refused(run):
    model = nn.Linear(2, 2, device="meta")
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(CheckpointError, match="Build the optimizer after"):
        Checkpointer(run, model.to_empty(device="cpu"), optimizer)


def test_a_list_that_is_added_after_opening_is_filled_in_place(run):
    for step in (1, 2):
        progress, losses = {}, []
        with Checkpointer(run, nn.Linear(1, 1), state={"progress": progress}) as checkpoints:
            progress["losses"] = losses
            checkpoints.restore()
            losses.append(step)
            checkpoints.save(step)
    assert progress["losses"] is losses and losses == [1, 2]
