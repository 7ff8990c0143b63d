"""A traced function, read by boxes and through its expression, against the function itself."""

import json

import pytest
import safetensors.torch
import torch
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.formats.containers.safetensors import tensors_in
from orchestrator.tensors.derived import Named, from_expression, to_expression
from orchestrator.tensors.devices import load
from orchestrator.tensors.regions import Box
from orchestrator.tensors.tracing import Computed, trace

INPUTS = {name: torch.arange(24.0).view(2, 3, 4) + start for name, start in (("a", 0), ("b", 50))}
STORED = tensors_in("inputs", safetensors.torch.save(INPUTS))
MOVES = [
    lambda x: x.transpose(0, -1).contiguous(),
    lambda x: x.movedim(0, -1),
    lambda x: x.reshape(-1),
    lambda x: x.reshape(2, -1) if x.numel() % 2 == 0 else x,
    lambda x: x.unsqueeze(-1),
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x[None].unbind(1)[-1],
    lambda x: x[..., -2:].clone(),
    lambda x: x[None][:, -1],
    lambda x: torch.cat([x, x[..., :1]], -1),
    lambda x: torch.stack(x.split(1), 1),
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(MOVES), max_size=5), st.data())
def test_any_box_of_any_chain_of_moves(moves, data):
    def function(tensors):
        result = torch.cat([tensors["a"], tensors["b"]], 1)
        for move in moves:
            result = move(result)
        return {"result": result}

    named = {name: Named(name, t.dtype, t.shape) for name, t in STORED.items()}
    expression = json.dumps(to_expression(trace(function, named)["result"]))
    lazy, whole = from_expression(json.loads(expression), STORED.get), function(INPUTS)["result"]
    start = [data.draw(st.integers(0, length - 1)) for length in whole.shape]
    size = [data.draw(st.integers(1, n - at)) for n, at in zip(whole.shape, start, strict=True)]
    box = Box(tuple(start), tuple(size))
    assert lazy.shape == whole.shape
    assert_same(load(lazy, box), whole[box.slices_in(Box.whole(lazy.shape))])


def overwrite_a_row(x):
    x = x.clone()
    x[0] = 1
    return x


@pytest.mark.parametrize(
    "compute", [torch.neg, torch.Tensor.double, lambda x: x[:, ::2], overwrite_a_row]
)
def test_arithmetic_is_done_on_whole_tensors(compute):
    def function(tensors):
        return {"computed": compute(tensors["a"]).transpose(0, 1), "passed": tensors["b"]}

    lazy = trace(function, STORED)
    assert lazy["passed"] is STORED["b"]
    computed = lazy["computed"]
    assert isinstance(computed, Computed) and computed.needs == {"a"}
    assert_same(load(computed, Box.whole(computed.shape)), function(INPUTS)["computed"])


@pytest.mark.parametrize(
    "expression",
    [
        ["part", "a", [0, 0, 1], [2, 3, 4], [0, 1, 2]],
        ["part", "a", [0, 0, 0], [2, 3, 4], [0, 1]],
        ["reshape", "a", [-4, -6]],
        ["concat", ["a", ["reshape", "a", [4, 3, 2]]], 0],
        ["run", "a"],
    ],
)
def test_a_malformed_expression_is_refused(expression):
    with pytest.raises(ValueError):
        from_expression(expression, STORED.get)
