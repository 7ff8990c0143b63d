"""The jobs that recovering.py strikes: a small Llama under FSDP2, with us or with DCP.

Under torchrun, it is `training_jobs.py JOB FOLDER STORAGE`.
"""

import json
import os
import socket
import sys
import time
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import sharded, sized, train_step

import orchestrator
from orchestrator.storage.local import LocalPath

SAVE_STEPS = 10  # for DCP. Ours takes snapshots, and saves ten times as seldom.
TOKENS = sized(1024, 16)


def build():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = sharded(LlamaForCausalLM(LlamaConfig(vocab_size=5000, num_hidden_layers=4, **sizes)))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5)


def note(folder, **facts):
    own = {"at": time.time(), "host": socket.gethostname(), "pid": os.getpid()}
    with (folder / f"log-{dist.get_rank()}").open("a") as log:
        log.write(json.dumps(own | facts) + "\n")


def loop(folder, model, optimizer, done, keep, read=0):
    """The same for all contenders. It ends at the step that the file `last` names."""
    note(folder, restored=done, read=read)
    for step in count(done + 1):
        if (folder / f"hang-{socket.gethostname()}-{os.getpid()}").exists():
            note(folder, hangs=step)
            time.sleep(3600)
        began = time.time()
        train_step(model, optimizer, TOKENS)
        note(folder, step=step, began=began)
        keep(step)
        if (folder / "last").exists() and step >= int((folder / "last").read_text()):
            return


def undisturbed(folder, storage=None):
    loop(folder, *build(), 0, lambda step: None)


def ours(folder, storage=None, snapshot_every="auto", **options):
    model, optimizer = build()
    read, read_into = [], LocalPath.read_into

    def counting(file, offset, out):
        read.append(len(out) * file.name.endswith(".safetensors"))
        read_into(file, offset, out)

    LocalPath.read_into = counting
    options |= {"save_every": 10 * SAVE_STEPS, "snapshot_every": snapshot_every, "keep_last": 1}
    run = f"{storage or folder}/run"
    with orchestrator.Checkpointer(run, model, optimizer, **options) as checkpoints:
        if not (done := checkpoints.restore()):
            checkpoints.save(0).wait()  # so that storage has something to be read
        loop(folder, model, optimizer, done, checkpoints.maybe_save, sum(read))


def ours_on_disks(folder, storage):
    ours(folder, storage, snapshot_path=folder.parent / "local")  # each host's own


def with_dcp(folder, storage=None):
    import fsspec
    import torch.distributed.checkpoint as dcp
    from saving import async_savers, ready_for_dcp
    from torch.distributed.checkpoint.state_dict import set_state_dict

    (model, optimizer), home = build(), f"{storage or folder}/dcp"
    state, writing, (files, path) = ready_for_dcp(model, optimizer), [], fsspec.url_to_fs(home)
    done = max((int(file.split("/")[-2]) for file in files.glob(f"{path}/*/.metadata")), default=0)
    if done:
        dcp.load(state, checkpoint_id=f"{home}/{done}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
    save = async_savers(state)["dcp thread"]

    def keep(step):
        if step % SAVE_STEPS == 0:
            while writing:
                writing.pop().result()
            writing.append(save(f"{home}/{step}"))

    loop(folder, model, optimizer, done, keep)
    for future in writing:
        future.result()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])
    dist.destroy_process_group()
