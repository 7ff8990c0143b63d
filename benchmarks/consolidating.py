"""`orchestrator consolidate` on 1 GiB, as a whole process, beside each format's own tool and `cp`.

Sources are in the page cache, and the output goes to memory (/dev/shm), so no disk is timed.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from measuring import MIB, ROUNDS, Report, llama, quietly, scratch, warm

OURS = [Path(sys.executable).with_name("orchestrator"), "consolidate"]
PEERS = {
    "torch's consolidator": (
        "from torch.distributed.checkpoint._consolidate_hf_safetensors import "
        "consolidate_safetensors_files as run; from safetensors import safe_open; import glob\n"
        "names = safe_open(glob.glob(src + '/*.safetensors')[0], 'pt').keys()\n"
        "run(src, dst, dict.fromkeys(names, 1), num_threads=2)"
    ),
    "dcp_to_torch_save": (
        "from torch.distributed.checkpoint.format_utils import dcp_to_torch_save as run\n"
        "run(src, dst + '/model.pt')"
    ),
    "zero_to_fp32": (
        "import os; os.environ['DS_ACCELERATOR'] = 'cpu'\n"
        "from deepspeed.utils import zero_to_fp32\n"
        "zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(src, dst, safe_serialization=True)"
    ),
}
SOURCES = {
    "rows": ("DCP safetensors, rows", "torch's consolidator"),
    "columns": ("DCP safetensors, columns", "torch's consolidator"),
    "native": ("DCP", "dcp_to_torch_save"),
    "zero3": ("ZeRO-3", "zero_to_fp32"),
}
# A child's peak memory starts at its parent's, so a small process stands in between.
MEASURE = (
    "import resource, subprocess, sys\n"
    "subprocess.run(sys.argv[1:], check=True, capture_output=True)\n"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
)


def write_sources(folder):
    import deepspeed
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    model, mesh = llama(layers=20), init_device_mesh("cpu", (2,))
    for name, dim in (("columns", -1), ("rows", 0)):
        state = {
            k: distribute_tensor(t, mesh, [Shard(dim % t.ndim)])
            for k, t in model.state_dict().items()
        }
        writer = dcp.HuggingFaceStorageWriter(str(folder / name), save_distributed=True)
        dcp.save(state, storage_writer=writer)
    dcp.save(state, checkpoint_id=folder / "native")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.save_checkpoint(folder / "zero3")


def write_ten_gibibytes(folder):
    """Five tensors of 2 GiB, each in two column shards. The files are sparse."""
    folder.mkdir()
    rows, columns, size = 32768, 8192, 1024 * MIB
    for rank in range(2):
        header = {
            f"t{n}": {
                "dtype": "F32",
                "shape": [rows, columns],
                "data_offsets": [n * size, (n + 1) * size],
            }
            for n in range(5)
        }
        offsets = {name: {"saved_offsets": [0, rank * columns]} for name in header}
        text = json.dumps(header | {"__metadata__": {"DCP_SHARDING_INFO": json.dumps(offsets)}})
        with (folder / f"shard-0000{rank + 1}-model-00001-of-00001.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text.encode())
            file.truncate(file.tell() + 5 * size)


def measure(command, home="/dev/shm"):
    """Seconds, and the peak in MiB."""
    with tempfile.TemporaryDirectory(dir=home) as out:
        started = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-S", "-c", MEASURE, *command, out])
        return time.perf_counter() - started, float(peak)


if __name__ == "__main__":
    report = Report("consolidating")
    with scratch() as home:
        quietly(write_sources, home)
        for name, (title, peer) in SOURCES.items():
            source = home / name
            code = f"import sys; src, dst = sys.argv[1:]\n{PEERS[peer]}"
            commands = [[*OURS, source], [sys.executable, "-c", code, source], ["cp", "-r", source]]
            warm(source)
            rounds = [list(map(measure, commands)) for _ in range(min(ROUNDS, 3))]
            ours, theirs, copy = (
                [statistics.median(values) for values in zip(*runs, strict=True)]
                for runs in zip(*rounds, strict=True)
            )
            report.ratio(f"Consolidate {title}", ours[0], peer, theirs[0], 1 / 3)
            report.ratio(f"Consolidate {title}", ours[0], "cp", copy[0], 2)
            report.figure("  peak memory", f"{ours[1]:9.0f} MiB, against {theirs[1]:.0f} MiB")
            shutil.rmtree(source)
        write_ten_gibibytes(home / "large")
        _, peak = measure([*OURS, home / "large"], home)
        report.figure("Peak memory, 10 GiB in tensors of 2 GiB", f"{peak:9.0f} MiB")
