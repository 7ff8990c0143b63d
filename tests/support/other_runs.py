"""Runs that other tools save, each with its own code, and that go on unbroken afterwards."""

import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from foreign import Tripwire
from torch.distributed.checkpoint import state_dict
from training import Training

SAVED_AT, LAST = 2, 5


def with_torch_save(training, folder):
    state = {
        "model_state_dict": training.model.state_dict(),
        "optimizer_state_dict": training.optimizer.state_dict(),
        "scheduler": training.scheduler.state_dict(),
        "step": SAVED_AT,
        "rng_state": torch.get_rng_state(),
        "mine": Tripwire(f"{folder}.tripped"),
    }
    if not dist.is_initialized() or dist.get_rank() == 0:
        folder.mkdir(exist_ok=True)
        torch.save(state, folder / "ckpt.pt")


def with_dcp(training, folder, flatten=False):
    options = state_dict.StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = state_dict.get_state_dict(
        training.model, training.optimizer, options=options
    )
    scheduler = training.scheduler.state_dict()
    if flatten:  # as torchtitan lays it out
        state = {
            "optimizer": optimizer,
            "lr_scheduler": scheduler,
            "train_state": {"step": SAVED_AT},
        }
        dcp.save(model | state, checkpoint_id=folder)
    else:
        dcp.save(
            {"app": {"model": model, "optim": optimizer, "sched": scheduler}}, checkpoint_id=folder
        )


def with_deepspeed(training, folder):
    training.model.save_checkpoint(folder, client_state={"mine": Tripwire(f"{folder}.tripped")})


def with_universal(training, folder):
    original = Path(f"{folder}-original")
    training.model.save_checkpoint(original)
    if dist.get_rank() == 0:
        to_universal(original / f"global_step{SAVED_AT}", folder / "universal")


def to_universal(source, out):
    from argparse import Namespace

    from deepspeed.checkpoint import ds_to_universal

    workers = {"num_extract_workers": 1, "num_merge_workers": 1}
    flags = {"keep_temp_folder": False, "strict": True, "inject_missing_state": True}
    ds_to_universal.main(
        Namespace(input_folder=str(source), output_folder=str(out), **workers, **flags)
    )


def with_accelerate(training, folder, safe_serialization=True):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(training.module, training.optimizer, training.scheduler)
    accelerator.save_state(folder, safe_serialization=safe_serialization)
    AcceleratorState._reset_state(reset_partial_state=True)


def with_verl(training, folder):
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    manager = FSDPCheckpointManager(training.model, training.optimizer, training.scheduler)
    manager.save_checkpoint(str(folder / f"global_step_{SAVED_AT}/actor"), global_step=SAVED_AT)
    (folder / "latest_checkpointed_iteration.txt").write_text(str(SAVED_AT))


TOOLS = {
    "torch.save": with_torch_save,
    "dcp": with_dcp,
    "torchtitan": lambda *arguments: with_dcp(*arguments, flatten=True),
    "deepspeed": with_deepspeed,
    "universal": with_universal,
    "accelerate": with_accelerate,
    "accelerate-bin": lambda *arguments: with_accelerate(*arguments, safe_serialization=False),
    "verl": with_verl,
}


def save_with(tool, setup, folder, kind=Training):
    """Returns the state at the save, and the losses that follow it."""
    training = kind(setup, seed=1)
    training.steps(1, SAVED_AT)
    with warnings.catch_warnings(action="ignore"):
        TOOLS[tool](training, folder)
    if dist.is_initialized():
        dist.barrier()
    state = None if setup.engine.startswith("zero0") else training.full_state()
    return state, training.steps(SAVED_AT + 1, LAST)


def resume_from(source, setup, run, kind=Training):
    training = kind(setup, seed=2)
    with training.checkpointer(run) as checkpoints:
        assert checkpoints.restore(source, resume=True) == SAVED_AT
    return training.steps(SAVED_AT + 1, LAST)
