"""`orchestrator consolidate` on 1 GiB, as a whole process, beside each format's own tool and `cp`.
Then `orchestrator.read`, beside safetensors.

Sources are in the page cache, and the output goes to memory (/dev/shm), so no disk is timed.
"""

import compileall
import ctypes
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measuring import ROUNDS, Report, Stopwatch, llama, quietly, scratch, sharded, sized, warm

import orchestrator
import orchestrator.cli

WIDTH = sized(4096, 16)  # of the layers that are no Llama's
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
    "verl's model_merger": (
        "from verl.model_merger.base_model_merger import ModelMergerConfig as Config\n"
        "from verl.model_merger.fsdp_model_merger import FSDPModelMerger as Merger\n"
        "import verl.model_merger.base_model_merger as base\n"
        "base.hf_processor = base.hf_tokenizer = lambda *_, **__: None  # the sample has neither\n"
        "Merger(Config('merge', 'fsdp', dst, local_dir=src, "
        "hf_model_config_path=src + '/huggingface')).merge_and_save()"
    ),
}
SOURCES = {
    "rows": ("DCP safetensors, rows", "torch's consolidator"),
    "columns": ("DCP safetensors, columns", "torch's consolidator"),
    "native": ("DCP", "dcp_to_torch_save"),
    "zero3": ("ZeRO-3", "zero_to_fp32"),
    "verl": ("verl", "verl's model_merger"),
    "bin": ("pytorch_model.bin, sharded", None),
    "file.pt": ("one torch.save file", None),
    "universal": ("DeepSpeed universal", None),
    "experts": ("DeepSpeed MoE", None),
    "pipeline": ("DeepSpeed pipeline", None),  # DeepSpeed keeps its stages for any later engine
    "megatron": ("Megatron", None),
}
# A child's peak memory starts at its parent's, so a small process stands in between.
MEASURE = (
    "import resource, subprocess, sys\n"
    "subprocess.run(sys.argv[1:], check=True, capture_output=True)\n"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
)


def write_dcp(folder):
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


def write_torch_saves(folder):
    """Lightning's and Accelerate's files are read as these are."""
    from huggingface_hub import save_torch_state_dict
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    model = llama(layers=20)
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict()}, folder / "file.pt")
        model.config.save_pretrained(folder / "bin")
        options = {"safe_serialization": False, "max_shard_size": "300MB"}
        save_torch_state_dict(model.state_dict(), folder / "bin", **options)
    model.config.architectures = [type(model).__name__]
    manager = FSDPCheckpointManager(sharded(model), checkpoint_config={"save_contents": ["model"]})
    manager.save_checkpoint(str(folder / "verl"))


def write_deepspeed(folder, name):
    """Without a step there are no moments, so `cp` copies little besides the weights."""
    import deepspeed
    from deepspeed.moe.layer import MoE

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    linear = partial(torch.nn.Linear, WIDTH, WIDTH)
    model = {
        "pipeline": lambda: deepspeed.pipe.PipelineModule([linear() for _ in range(16)], 2),
        "experts": lambda: MoE(WIDTH, linear(), 16, 2),
    }.get(name, partial(llama, layers=20))()
    stage = {"zero3": 3, "universal": 1}.get(name, 0)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if name == "universal":  # whose converter needs them
        tokens = torch.ones(1, 4, dtype=torch.long)
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
    engine.save_checkpoint(folder / name, "tag")


def make_universal(folder):
    script = [
        sys.executable,
        "-m",
        "deepspeed.checkpoint.ds_to_universal",
        "--inject_missing_state",
    ]
    folders = ["--input_folder", folder / "tag", "--output_folder", folder / "converted"]
    workers = ["--num_extract_workers", "1", "--num_merge_workers", "1"]
    subprocess.run([*script, *folders, *workers], check=True, capture_output=True)
    shutil.rmtree(folder / "tag")
    for file in (folder / "latest", *folder.glob("converted/zero/*/exp_avg*.pt")):
        file.unlink()


def write_megatron(folder):
    from megatron.core import dist_checkpointing

    shard = dist_checkpointing.ShardedTensor.from_rank_offsets
    state = {
        n: shard(
            "layers.weight",
            torch.randn(WIDTH // 2, WIDTH),
            (0, n, 16),
            (1, dist.get_rank(), 2),
            prepend_axis_num=1,
        )
        for n in range(16)
    }
    (folder / "megatron").mkdir(exist_ok=True)
    with patch("torch.cuda.synchronize"), patch("torch.cuda.current_device", lambda: "cpu"):
        dist_checkpointing.save({"model": state}, str(folder / "megatron"))


def write_source(home, name):
    if name in ("zero3", "universal", "pipeline", "experts"):
        quietly(write_deepspeed, home, name)
    elif not (home / name).exists():
        writers = {"rows": write_dcp, "verl": write_torch_saves, "megatron": write_megatron}
        quietly(writers[name], home)
    if name == "universal":
        make_universal(home / name)


def stream(report, home):
    """Both keep all tensors, so both pay for fresh memory."""
    from safetensors.torch import load_file, save_file

    with orchestrator.Checkpointer(home / "run", model := llama(layers=20)) as checkpoints:
        checkpoints.save(1)
    save_file(model.state_dict(), file := home / "run/peer.safetensors")
    warm(home / "run")
    contenders = {
        "ours": lambda: dict(orchestrator.read(home / "run").items()),
        "peer": lambda: {name: tensor.clone() for name, tensor in load_file(file).items()},
    }
    watch = Stopwatch()
    for name, read in [*contenders.items()] * (ROUNDS + 1):
        ctypes.CDLL(None).malloc_trim(0)  # or one of them may find the other's pages in the heap
        watch.start()
        tensors = read()
        watch.lap(name)
        del tensors
    times = watch.medians()
    report.ratio("Stream through read()", times["ours"], "load_file and a copy", times["peer"], 1.3)
    _, peak = measure([OURS[0], "average", *[home / "run"] * 3])
    report.figure("Peak memory, the average of three", f"{peak:9.0f} MiB")


def write_ten_gibibytes(folder):
    """Five tensors of 2 GiB, each in two column shards. The files are sparse."""
    folder.mkdir()
    rows, columns = 8 * WIDTH, 2 * WIDTH
    size = 4 * rows * columns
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
    report = Report()
    for package in (orchestrator, orchestrator.cli):  # as pip does, but not for an editable install
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    with scratch() as home:
        for name, (title, peer) in SOURCES.items():
            write_source(home, name)
            source = home / name
            commands = [[*OURS, source], ["cp", "-r", source]]
            if peer:
                code = f"import sys; src, dst = sys.argv[1:]\n{PEERS[peer]}"
                commands.append([sys.executable, "-c", code, source])
            warm(home)
            rounds = [list(map(measure, commands)) for _ in range(min(ROUNDS, 3))]
            ours, copy, *peers = (
                [statistics.median(values) for values in zip(*runs, strict=True)]
                for runs in zip(*rounds, strict=True)
            )
            for theirs in peers:
                report.ratio(f"Consolidate {title}", ours[0], peer, theirs[0], 1 / 3)
            report.ratio(f"Consolidate {title}", ours[0], "cp", copy[0], 1.5)
            against = "".join(f", against {theirs[1]:.0f} MiB" for theirs in peers)
            report.figure("  peak memory", f"{ours[1]:9.0f} MiB{against}")
            shutil.rmtree(source) if source.is_dir() else source.unlink()
        stream(report, home)
        write_ten_gibibytes(home / "large")
        _, peak = measure([*OURS, home / "large"], home)
        report.figure("Peak memory, 10 GiB in tensors of 2 GiB", f"{peak:9.0f} MiB")
