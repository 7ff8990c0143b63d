"""Small things that many tests need."""

import json
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn

import orchestrator
from orchestrator.cli.main import main
from orchestrator.context import RankContext
from orchestrator.control.coordinator import CoordinatorServer, Schedulers
from orchestrator.control.link import Link
from orchestrator.control.rendezvous import Member, Rendezvous
from orchestrator.launchers import without_ray
from orchestrator.storage.local import LocalPath

ROOT = Path(__file__).parents[2]


def device():
    """Name the device of the helpers' models, which `pytest --gpu` changes."""
    return os.getenv("TEST_DEVICE", "cpu")


def on_device(model):
    is_in_place = device() == "cpu" or any(each.is_meta for each in model.parameters())
    return model if is_in_place else model.to(device())


def command(*arguments):
    # CliRunner swaps sys.stdout, to which a thread of Ray's prints the ranks' logs at any time.
    logs = sys.modules.get("ray._private.ray_logging")
    with logs.global_worker_stdstream_dispatcher._lock if logs else nullcontext():
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=90, what="it"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} never came true"
        time.sleep(0.3)
    return result


def assert_refused(result, *words):
    """Exit 1, and one line that says why."""
    assert result.exit_code == 1, result.output
    assert len(result.stderr.splitlines()) == 1, result.stderr
    for word in words:
        assert str(word) in result.stderr


def listed(run):
    return json.loads(command("list", run, "--json").stdout)


def steps_of(run):
    return [entry["step"] for entry in listed(run)]


def assert_same(actual, expected):
    """The same names, dtypes, shapes and values."""
    options = {"equal_nan": True, "check_device": device() == "cpu"}  # files are read to the CPU
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, **options)


def exported(folder):
    """An export's tensors as a loader would find them, read by the safetensors library."""
    folder = Path(folder)
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in index.items()}


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def flip_byte(file, position):
    data = bytearray(Path(file).read_bytes())
    data[position] ^= 0x01
    Path(file).write_bytes(data)


def filled(value, layers=3):
    """A small model whose every weight is `value`, so that a mix of two saves shows."""
    return fill(on_device(nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))), value)


@torch.no_grad()
def fill(model, value):
    for parameter in model.parameters():
        parameter.fill_(value)
    return model


def value_of(tensors):
    values = torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])
    if not values.eq(values[0]).all():
        raise ValueError(f"the tensors hold several values: {values.unique()}")
    return values[0].item()


def save_steps(run, steps, resume=False, **options):
    """Commit `filled(step)` for each step. Returns the folders."""
    model = filled(0)
    with orchestrator.Checkpointer(run, model, **options) as checkpoints:
        if resume:
            checkpoints.restore()
        return [Path(fill(model, step) and checkpoints.save(step).wait()) for step in steps]


def restored_value(run, **options):
    model = filled(-1)
    with orchestrator.Checkpointer(run, model) as checkpoints:
        step = checkpoints.restore(**options)
    return step, value_of(model.parameters())


def on_threads(size, function, nodes=None, agents=lambda: None):
    """Ranks as threads around the real coordinator, for plans that need no collective.

    Returns what `function(rank)` returned or raised on each.
    """
    nodes = nodes or ("here",) * size
    server = CoordinatorServer(Schedulers(nodes))

    def as_rank(rank):
        link = Link(server.rpc.socket_pair())
        with RankContext(rank, nodes, link, agents=agents()).activate():
            try:
                return function(rank)
            except Exception as error:
                return error

    try:
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(as_rank, range(size)))
    finally:
        server.rpc.close()


def on_a_store(size, function, nodes=None, timeout=30, connect=None, serves_disk=False):
    """Like `on_threads`, but linked as under torchrun. Each rank may open one Checkpointer."""
    nodes = nodes or ("here",) * size
    server = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def as_rank(rank):
        try:
            store = connect() if connect else server.clone()
            own = Member.here(store)._replace(host=nodes[rank])
            rendezvous = Rendezvous(store, rank, size, own, timeout)
            with without_ray(rendezvous, timeout, serves_disk).activate():
                return function(rank)
        except Exception as error:
            return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(as_rank, range(size)))


NODES = ("alpha", "beta", "gamma")


def on_write(name, effect):
    """Pass the chunks of the files whose names start with `name` through `effect`."""
    write = LocalPath.write
    return patch.object(
        LocalPath,
        "write",
        lambda file, chunks: write(file, effect(chunks) if file.name.startswith(name) else chunks),
    )


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


def consolidate(source, out, *options):
    """Returns all that the command said."""
    result = command("consolidate", source, out, *options)
    assert result.exit_code == 0, result.output
    return result.output


def warm_start(run, model, source, **options):
    with orchestrator.Checkpointer(run, model) as checkpoints:
        checkpoints.restore(source, **options)
    return model
