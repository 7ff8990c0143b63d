"""One of two SPMD hosts that train with the Trainer. Its argument is its index.

XLA's CPU runtime knows of no other process. So it is told here what a TPU's runtime would answer,
and each host computes the whole step by itself.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import transformers

sys.path.insert(0, str(Path(__file__).parents[2] / "support"))

from hub_server import PUSHING
from trainers import Managed

import orchestrator

HOST = int(sys.argv[1])
DATA = [{"x": row, "labels": row[:2] + 9} for row in torch.arange(64.0).sin().view(16, 4)]
torch_xla._XLAC._xla_get_process_index = lambda: HOST
torch_xla._XLAC._xla_get_num_processes = lambda: 2
os.environ["GROUP_RANK"] = str(HOST)  # or they would count as one node
torch_xla.runtime.use_spmd()


class Net(torch.nn.Module):
    """It is tiny, since XLA takes seconds to compile even a small transformer."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2, bias=False)

    def forward(self, x, labels):
        logits = self.layer(x * torch.rand_like(x))
        return {"loss": (logits - labels).square().mean(), "logits": logits}


class WithOwnSave(Managed):
    def _save(self, *arguments, **keywords):
        raise AssertionError("on XLA, the stock Trainer never calls this")


def train(kind, run, seed=1, resume=None, **options):
    """Six steps, in epochs of four. Most are not logged, since that would end them on XLA."""
    options = {"max_steps": 6, "save_steps": 1, "logging_steps": 3, "learning_rate": 0.02} | options
    arguments = transformers.TrainingArguments(
        run,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="adamw_torch",
        max_grad_norm=0.0,
        disable_tqdm=True,
        **options,
    )
    torch.manual_seed(seed)
    torch_xla.manual_seed(seed)  # the Trainer leaves XLA's alone
    scores = iter([3, 2, 1])
    trainer = kind(Net(), arguments, train_dataset=DATA, eval_dataset=DATA[:8])
    trainer.compute_metrics = lambda _: {"first": next(scores)}
    xs.mark_sharding(trainer.model.layer.weight, xs.get_1d_mesh(), (0, None))
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def outcome(trainer):
    return trainer.model.layer.weight.cpu().tolist()


report = {}
try:
    train(Managed, "refused")
except orchestrator.CheckpointError as error:
    report["refusal"] = str(error)
    exec(str(error).partition("after use_spmd(): ")[2], {"torch": torch})

report["stock"] = outcome(train(transformers.Trainer, f"stock-{HOST}", save_strategy="no"))
report["unbroken"] = outcome(train(Managed, "run"))
for step in (4, 2):  # at an epoch's end, and within one
    resumed = train(Managed, "run", 2, f"run/checkpoint-{step}", save_steps=6)
    report[f"from {step}"] = outcome(resumed)

best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
best |= {"metric_for_best_model": "first"}
trainer = train(WithOwnSave, "best", save_steps=2, save_total_limit=2, **best, **PUSHING)
report["best"] = trainer.state.best_model_checkpoint
report["is_main"] = trainer.state.is_world_process_zero
trainer.model.config = SimpleNamespace()  # the model card looks for one
trainer.save_model("final")

train(Managed, f"disk-{HOST}/run", max_steps=3, save_total_limit=1, save_on_each_node=True)
Path(f"report-{HOST}").write_text(json.dumps(report))
