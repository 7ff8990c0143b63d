"""Tiny runs of the Hugging Face Trainer."""

import os
from unittest.mock import patch

import torch
import transformers
from helpers import device
from training import VOCABULARY, Setup, deepspeed_config, import_deepspeed

from orchestrator.hf import ManagedSaves

LONE = Setup("plain", 1, model="gpt2", dropout=0.2)
TOKENS = torch.randint(3, VOCABULARY, (24, 6), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


class Managed(ManagedSaves, transformers.Trainer):
    pass


class Crash(transformers.TrainerCallback):
    def __init__(self, after):
        self.after = after

    def on_step_begin(self, args, state, control, **others):
        assert state.global_step != self.after, "a failure"


def make_trainer(kind, setup, run, seed=1, callbacks=None, data=DATA, **options):
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    model = setup.plain_model(seed)
    if setup.engine.startswith("zero"):
        import_deepspeed()
        options["deepspeed"] = deepspeed_config(setup.engine) | {
            "gradient_accumulation_steps": "auto"
        }
    defaults = {
        "max_steps": 8,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 0.02,
        "max_grad_norm": 0.0,
        "per_device_train_batch_size": 2,
    }
    arguments = transformers.TrainingArguments(
        str(run),
        use_cpu=device() == "cpu",
        disable_tqdm=True,
        optim="adamw_torch",
        **defaults | options,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would use all GPUs, through DataParallel
    return kind(model, arguments, train_dataset=data, eval_dataset=DATA[:4], callbacks=callbacks)


def losses_of(trainer):
    return {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}


def train(kind, setup, run, seed=1, resume=None, out=None, **options):
    with patch.dict(os.environ):  # TrainingArguments leaves its settings there
        trainer = make_trainer(kind, setup, run, seed, **options)
        trainer.train(resume_from_checkpoint=resume)
        if out:
            trainer.save_model(str(out))
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    return losses_of(trainer)


def folders_in(run):
    return sorted(int(folder.name.split("-")[1]) for folder in run.glob("checkpoint-*"))
