"""What the benchmarks share: the workload, timing across ranks, and the report."""

import math
import os
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist

IS_TINY = bool(os.environ.get("BENCH_TINY"))  # only to see that the benchmarks still run
RESULTS = Path(__file__).parent.parent / ("build/bench-tiny" if IS_TINY else "build/bench")
ROUNDS = int(os.environ.get("ROUNDS", 1 if IS_TINY else 5))
MIB = 1 << 20


def sized(full, tiny):
    return tiny if IS_TINY else full


@contextmanager
def scratch():
    """On the disk of the checkout, or under BENCH_DIR: a temporary folder may be in memory."""
    home = Path(os.environ.get("BENCH_DIR", RESULTS))
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as folder:
        yield Path(folder)


def llama(layers=8, width=1024):
    """By default, 113 million parameters: 1.27 GiB with Adam's moments."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": sized(width, 32), "intermediate_size": sized(width * 11 // 4, 64)}
    sizes |= {"num_attention_heads": 8, "num_hidden_layers": sized(layers, 2)}
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(vocab_size=5000, **sizes))


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))
    for module in (*(m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"), model):
        fully_shard(module, mesh=mesh)
    return model


def train_step(model, optimizer, tokens=16):
    batch = torch.randint(5000, (1, tokens), device=next(model.parameters()).device)
    model(input_ids=batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def local_tensors(model, optimizer):
    moments = (t for state in optimizer.state.values() for t in state.values() if t.ndim)
    return [getattr(t, "_local_tensor", t).detach() for t in (*model.parameters(), *moments)]


def change(tensors):
    for tensor in tensors:
        tensor.view(-1)[0] += 1e-6


def warm(folder):
    """Put the files into the page cache."""
    buffer = bytearray(8 * MIB)
    for path in (path for path in Path(folder).rglob("*") if path.is_file()):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def load_with_safetensors(path, tensors):
    """Its tensors are views of the file, so it is the copy that reads."""
    for name, loaded in safetensors.torch.load_file(path).items():
        tensors[name].copy_(loaded)


def memory(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


class Stopwatch:
    """All ranks start together, and a lap takes as long as its slowest rank."""

    def __init__(self):
        self._laps = defaultdict(list)

    def start(self):
        os.sync()  # no contender pays for another's writes
        if dist.is_initialized():
            dist.barrier()
        self._started = time.perf_counter()

    def lap(self, name):
        self.add(name, time.perf_counter() - self._started)

    def add(self, name, seconds):
        self._laps[name].append(float(seconds))

    def first(self, name):
        return self._laps[name][0]

    def rounds(self):
        """Without the first, which warms everything up."""
        laps = {name: torch.tensor(laps[1:]) for name, laps in self._laps.items()}
        for times in laps.values() if dist.is_initialized() else ():
            dist.all_reduce(times, dist.ReduceOp.MAX)
        return {name: times.tolist() for name, times in laps.items()}

    def medians(self):
        return {name: statistics.median(times) for name, times in self.rounds().items()}


class Report:
    def ratio(self, measure, ours, peer, theirs, target=None, unit="s"):
        ratio = ours / theirs if theirs else math.inf
        verdict = f"target {target:.2f}: {'met' if ratio <= target else 'MISSED'}" if target else ""
        line = f"{ours:9.3f} {unit:3} {ratio:5.2f} x {peer} ({theirs:.3f} {unit})"
        print(f"{measure:44}{line:70}{verdict}", flush=True)

    def figure(self, measure, text):
        print(f"{measure:44}{text}", flush=True)


def start_ray():
    import logging

    import ray

    if not ray.is_initialized():
        shared = {"env_vars": {"PYTHONPATH": str(Path(__file__).parent), "DS_ACCELERATOR": "cpu"}}
        quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
        ray.init("local", num_cpus=8, runtime_env=shared, **quiet)


def quietly(function, *arguments, ranks=2):
    """Run on rank actors, whose logs stay out of the report. Returns rank 0's result."""
    import orchestrator
    from orchestrator.actors.program import pack

    start_ray()
    if IS_TINY:  # to start new ranks would take most of the time
        return _running_ranks(ranks).attempt(pack(function, *arguments)).results()[0]
    return orchestrator.launch(function, *arguments, ranks=ranks, accelerator="cpu")[0]


@cache
def _running_ranks(ranks):
    from orchestrator.actors.driver import Driver
    from orchestrator.actors.placement import ResourceRequest

    return Driver("benchmark", ResourceRequest(ranks))
