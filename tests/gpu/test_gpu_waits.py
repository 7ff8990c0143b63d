"""Each wait for a GPU is needed: the last test removes them in turn, and another must then fail."""

import ast
import inspect
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import pytest
import torch
from torch import nn

import orchestrator
from orchestrator import Checkpointer, read
from orchestrator.tensors.fingerprints import fingerprints
from orchestrator.tensors.host_memory import STAGING_BYTES

# All of torch's ways to wait for a device, and our own function that does nothing else.
WAITS = {"synchronize", "wait_stream", "wait_event", "wait_for_devices"}


def keep_the_gpu_busy():
    """On a real GPU, this makes the next kernels as late as the simulated one makes all."""
    torch.cuda._sleep(10**8)


def model_of(values):
    return nn.ParameterList([values.cuda()])


def save(run, values):
    with Checkpointer(run, nn.ParameterList([values])) as checkpoints:
        checkpoints.save(1)
    return values


def test_a_save_has_what_queued_kernels_will_write(run):
    model = model_of(torch.zeros(8))
    with Checkpointer(run, model) as checkpoints:
        keep_the_gpu_busy()
        model[0].data.add_(1)
        checkpoints.save(1)
    assert read(run)["0"].eq(1).all()


def test_fingerprints_are_read_once_they_have_arrived(run):
    tensors = [torch.randn(8).cuda() for _ in range(2)]
    keep_the_gpu_busy()
    assert fingerprints(tensors) == [fingerprints([each])[0] for each in tensors]


def test_a_restore_follows_queued_kernels_of_any_stream(run):
    values, model = save(run, torch.randn(8)), model_of(torch.zeros(8))
    with Checkpointer(run, model) as checkpoints:
        with torch.cuda.stream(other := torch.cuda.Stream()):
            keep_the_gpu_busy()
            model[0].data.fill_(7)
        checkpoints.restore()
    other.synchronize()
    assert model[0].cpu().equal(values)


def test_a_restore_follows_the_kernels_that_zero_new_moments(run):
    model = model_of(torch.zeros(8))
    saved, restored = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    model[0].grad = torch.randn_like(model[0])
    saved.step()
    with Checkpointer(run, model, saved) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, model, restored) as checkpoints:
        checkpoints.restore()
    assert restored.state[model[0]]["exp_avg"].equal(saved.state[model[0]]["exp_avg"])


def test_a_restore_reuses_pinned_memory_only_after_its_copy(run):
    values = save(run, torch.arange(3 * STAGING_BYTES // 16, dtype=torch.float64))
    with Checkpointer(run, model := model_of(torch.zeros_like(values))) as checkpoints:
        checkpoints.restore()
    assert model[0].cpu().equal(values)


class Wait(NamedTuple):
    module: str
    line: int
    column: int

    def __str__(self):
        return f"{self.module}:{self.line}"


def is_wait(node):
    return (getattr(node, "attr", None) or getattr(node, "id", None)) in WAITS


def find_waits():
    package = Path(orchestrator.__file__).parent
    for file in sorted(package.rglob("*.py")):
        module = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        if any(name in (source := file.read_text()) for name in WAITS):
            for node in filter(is_wait, ast.walk(ast.parse(source))):
                yield Wait(module, node.lineno, node.col_offset)


def remove(wait, monkeypatch):
    """Recompile the function that holds a wait, with a function that does nothing in its place."""

    class Removal(ast.NodeTransformer):
        def visit(self, node):
            if is_wait(node) and (node.lineno, node.col_offset) == wait[1:]:
                return ast.parse("lambda *_: None", mode="eval").body
            return self.generic_visit(node)

    module = import_module(wait.module)
    source = inspect.getsource(module)
    before, after = (
        functions_in(compile(tree, module.__file__, "exec"))
        for tree in (ast.parse(source), Removal().visit(ast.parse(source)))
    )
    (changed,) = (new for old, new in zip(before, after, strict=True) if old != new)
    function = inspect.unwrap(reduce(getattr, changed.co_qualname.split("."), module))
    monkeypatch.setattr(function, "__code__", changed)


def functions_in(code):
    """Yield the code of a module's functions and methods."""
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from [each] if each.co_flags & inspect.CO_NEWLOCALS else functions_in(each)


TESTS = [value for name, value in list(globals().items()) if name.startswith("test_")]


@pytest.mark.parametrize("wait", list(find_waits()), ids=str)
def test_a_test_fails_without_this_wait(wait, simulator, monkeypatch, tmp_path):
    remove(wait, monkeypatch)
    for test in TESTS:
        try:
            test(tmp_path / test.__name__)
        except AssertionError:
            return
    pytest.fail(f"Nothing missed the wait at {wait}. Add a test above, or delete the wait.")
