"""`stuck_job.py RUN LOOP RANK HOW [STEP_TIMEOUT]`: in a new run, that rank stops at step 6."""

import ctypes
import os
import sys
import time

import torch
import torch.distributed as dist

import orchestrator
from orchestrator.control.session import Session

run, loop, culprit, how, *limit = sys.argv[1:]
step_timeout, is_new = float(*limit) or None, not os.path.exists(run)


def load_batch(step):
    if is_new and step == 6 and os.environ["RANK"] == culprit:
        (ctypes.PyDLL(None) if how == "gil" else time).sleep(600 if limit else 22)


def send_heartbeats(session, send=Session._send_heartbeats):
    """On separate hosts, the ranks' heartbeats are not in step."""
    time.sleep(0.1 * (os.environ["RANK"] != culprit))
    send(session)


def plain():
    Session._send_heartbeats = send_heartbeats
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    options = {"snapshot_path": f"{run}-disk", "step_timeout": step_timeout}
    with orchestrator.Checkpointer(run, model, **options) as checkpoints:
        print(f"resumed at step {(done := checkpoints.restore())}")
        for step in range(done + 1, 9):
            load_batch(step)
            dist.all_reduce(torch.ones(1))
            checkpoints.snapshot(step).wait()
    dist.destroy_process_group()


def trainer():
    import transformers
    from trainers import LONE, Managed, make_trainer

    class Stall(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **others):
            load_batch(state.global_step + 1)

    Managed.step_timeout = step_timeout
    make_trainer(Managed, LONE, run, callbacks=[Stall()], save_steps=4).train()


def lightning():
    from lightning import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel

    from orchestrator.lightning import ManagedCheckpoint

    class Model(BoringModel):
        def on_train_batch_start(self, batch, index):
            load_batch(index + 1)

    callback = ManagedCheckpoint(run, save_every=4, step_timeout=step_timeout)
    Trainer(accelerator="cpu", devices=2, max_steps=8, logger=False, callbacks=callback).fit(
        Model()
    )


globals()[loop]()
