"""What a replay buffer holds comes back as `torch.save` would give it, with no code run."""

import io
from collections import deque
from dataclasses import dataclass, field, make_dataclass

import numpy as np
import pytest
import torch
from helpers import Box, assert_refused, assert_same, command, steps_of
from tensordict import NonTensorStack, TensorDict, lazy_stack, tensorclass

import orchestrator
from orchestrator import Checkpointer, CheckpointError

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")
made = []


@dataclass
class Episode:
    tokens: torch.Tensor
    notes: list = field(default_factory=list)

    def __post_init__(self):
        made.append(self)


@dataclass(frozen=True, slots=True)
class Score:
    value: float
    source: str


@dataclass
class Batch:
    """Like verl's DataProto."""

    tensors: TensorDict
    others: dict


@tensorclass
class Transition:
    state: torch.Tensor
    note: str


def objects(*values, shape=(-1,)):
    return np.fromiter(values, object).reshape(shape)


def rows(count):
    inner = TensorDict({"mask": torch.rand(count, 2) > 0.5}, [count])
    return TensorDict(
        {"ids": torch.rand(count, 3), "inner": inner, "name": "a"}, [count], names=["b"]
    )


def jagged():
    return torch.nested.nested_tensor([torch.rand(2), torch.rand(5)], layout=torch.jagged)


VALUES = {
    "dataclass": lambda: Episode(torch.arange(3), ["a", Score(0.5, "judge")]),
    "objects": lambda: objects([{"role": "user"}], None, np.arange(2), (1, 2), shape=(2, 2)),
    "equally long lists": lambda: objects([1, 2], [3, 4]),
    "no objects": objects,
    "tensordict": lambda: rows(4),
    "batch": lambda: Batch(rows(2), {"uid": objects("x", "y")}),
    "texts": lambda: TensorDict({"text": NonTensorStack("a", "b")}, [2]),
    "stack": lambda: lazy_stack([rows(2), rows(2)]),
    "jagged": lambda: TensorDict({"ids": jagged()}, [2]),
    "tensorclass": lambda: Transition(torch.rand(2, 3), "hello", batch_size=[2]),
}


def plain(value):
    """Spell out a value with its types, for comparing."""
    if isinstance(value, torch.Tensor):
        return [plain(row) for row in value.unbind()] if value.is_nested else repr(value.tolist())
    if isinstance(value, np.ndarray):
        return value.shape, str(value.dtype), [*map(plain, value.flat)]
    if isinstance(value, NonTensorStack) or (
        hasattr(value, "_is_non_tensor") and value._is_non_tensor
    ):
        return type(value), value.tolist()
    if hasattr(value, "batch_size"):
        return type(value), value.batch_size, value.names, plain(dict(value.items()))
    if isinstance(value, Episode | Batch):
        return type(value), plain(vars(value))
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return (type(value), [*map(plain, value)]) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_a_value_comes_back_as_torch_save_gives_it(run, make):
    torch.save(value := make(), file := io.BytesIO())
    with Checkpointer(run, state={"buffer": Box([value])}) as checkpoints:
        checkpoints.save(1)
    made.clear()
    with Checkpointer(run, state={"buffer": (box := Box())}) as checkpoints:
        assert checkpoints.restore() == 1
    assert not made
    assert plain(box.value[0]) == plain(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


@pytest.mark.parametrize("is_in_a_dict", [False, True])
def test_a_buffer_that_the_script_holds_is_filled_in_place(run, is_in_a_dict):
    def buffers(size):
        own = {
            "episodes": deque(Episode(torch.rand(2)) for _ in range(size)),
            "batches": [rows(2) for _ in range(size - 1)],
            "record": Episode(torch.rand(size)),
            "rows": rows(size),
            "priorities": torch.rand(3),
        }
        return own, {"all": {**own}} if is_in_a_dict else own

    (saved, first), (live, second) = buffers(5), buffers(1)
    with Checkpointer(run, state=first) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, state=second) as checkpoints:
        checkpoints.restore()
    for own in (live, saved):
        own["episodes"] = [*own["episodes"]]
    assert plain(live) == plain(saved)


def test_a_tensor_that_cannot_be_filled_in_place_is_refused(run):
    with Checkpointer(run, state={"priorities": torch.rand(3)}) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, state={"priorities": torch.rand(2)}) as checkpoints:
        with pytest.raises(CheckpointError, match="priorities.*another shape.*into a dict"):
            checkpoints.restore()


def test_a_dataclass_that_has_gained_a_field_is_refused_without_a_default(run):
    kinds = [make_dataclass("Changing", ["old"])]
    with Checkpointer(run, state={"box": (box := Box(kinds[0](1)))}) as checkpoints:
        checkpoints.save(1)
        kinds.append(make_dataclass("Changing", ["old", ("new", int, 5)]))
        checkpoints.restore()
        assert box.value == kinds[1](1, 5)
        kinds.append(make_dataclass("Changing", ["old", "new"]))
        with pytest.raises(CheckpointError, match="saved Changing has no 'new'"):
            checkpoints.restore()


def test_a_run_without_a_model_is_an_ordinary_run(run, tmp_path):
    with pytest.raises(CheckpointError, match="nothing to save"):
        Checkpointer(run)
    with Checkpointer(run, state={"counts": {"seen": torch.ones(2)}}) as checkpoints:
        checkpoints.save(1)
        with pytest.raises(CheckpointError, match="has no model"):
            checkpoints.export(tmp_path / "out")
    assert steps_of(run) == [1]
    assert all(command(name, run).exit_code == 0 for name in ("verify", "inspect"))
    assert_refused(command("consolidate", run, tmp_path / "out"), "holds no model")
    assert_same(orchestrator.read(run).state("counts"), {"seen": torch.ones(2)})


def test_a_parameter_in_a_dataclass_stays_the_one_that_its_optimizer_trains(run):
    record = Episode(parameter := torch.nn.Parameter(torch.ones(2)))
    with Checkpointer(run, state={"record": record}) as checkpoints:
        checkpoints.save(1)
        parameter.data.zero_()
        checkpoints.restore()
    assert record.tokens is parameter and parameter.tolist() == [1, 1]


def test_another_librarys_dataclass_of_the_same_name_is_not_taken(run):
    ours, theirs = (make_dataclass("Rollouts", ["size"]) for _ in range(2))
    ours.__module__, theirs.__module__ = "ours", "theirs"
    with Checkpointer(run, state={"box": Box(ours(1))}) as checkpoints:
        checkpoints.save(1)
        ours.__qualname__ = "Renamed"
        with pytest.raises(CheckpointError, match=r"needs ours\.Rollouts; import it"):
            checkpoints.restore()


def test_a_memory_mapped_tensordict_is_filled_on_disk(run, tmp_path):
    mapped = TensorDict({"rewards": torch.ones(4)}, [4]).memmap_(tmp_path / "mapped")
    with Checkpointer(run, state={"buffer": mapped}) as checkpoints:
        checkpoints.save(1)
        mapped.zero_()
        checkpoints.restore()
    assert TensorDict.load_memmap(tmp_path / "mapped")["rewards"].tolist() == [1] * 4
