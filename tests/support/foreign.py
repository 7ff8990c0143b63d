"""Writes checkpoints with other tools. Each function returns the live model's full weights."""

import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from training import Training, import_deepspeed


class Tripwire:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def write(tool, setup, folder, steps=1):
    training = Training(setup, seed=1)
    training.steps(1, steps)
    with warnings.catch_warnings(action="ignore"):
        if tool == "zero":
            state = {"mine": Tripwire(f"{folder}.tripped"), "setup": setup}
            training.model.save_checkpoint(folder, client_state=state)
        elif tool == "dcp":
            model, optimizer = get_state_dict(training.model, training.optimizer)
            extras = {"rng": torch.get_rng_state(), "mine": Tripwire(f"{folder}.tripped")}
            dcp.save({"app": {"model": model, "optim": optimizer}, **extras}, checkpoint_id=folder)
        else:
            writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
            untied = {name: t.clone() for name, t in training.model.state_dict().items()}
            dcp.save({"model": untied}, storage_writer=writer)
    dist.barrier()
    return training.full_state().weights


def write_zero_lora(setup, folder):
    import_deepspeed()
    weights = write("zero", setup, folder)
    if dist.get_rank() == 0:
        plain = setup.plain_model(seed=1)
        plain.peft_config["default"].save_pretrained(folder)
        plain.get_base_model().config.save_pretrained(folder)
    return weights
