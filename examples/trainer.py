"""The Hugging Face Trainer with managed saves.

    orchestrator run --ranks 2 examples/trainer.py --run /tmp/trainer-demo
    torchrun --nproc-per-node 2 -- examples/trainer.py --run /tmp/trainer-demo
    orchestrator run --topology v6e:4x4 examples/trainer.py --run /mnt/runs/demo --batch-size 16

Where torch_xla is installed, it uses SPMD, and --batch-size is that of all chips together.
Run it again with more --steps, on any number of ranks, and it resumes.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed
from transformers.utils import is_torch_xla_available

from orchestrator.hf import ManagedSaves


class MyTrainer(ManagedSaves, Trainer):
    exact_data = False  # other ranks take other batches, and may repeat a part of one step's

    def training_step(self, model, inputs, *others):
        if on_xla:  # every host has the whole batch, and each chip takes its rows
            for rows in inputs.values():
                xs.mark_sharding(rows, mesh, ("data", None))
        return super().training_step(model, inputs, *others)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--run", required=True)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--snapshot-every", help="auto, so that a restart costs only a few steps")
parser.add_argument("--snapshot-path", help="a folder on each node's own disk; optional on Ray")
options = parser.parse_args()

if on_xla := is_torch_xla_available():
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    xr.use_spmd()
    if "WORLD_SIZE" in os.environ:  # for the saves: on XLA, Accelerate makes no process group
        torch.distributed.init_process_group("gloo")
    elif xr.process_count() > 1:  # the same command was started on each host, with no launcher
        torch.distributed.init_process_group("gloo", init_method="xla://")
    mesh = xs.get_1d_mesh("data")
    placement = {"optim": "adamw_torch"}  # the fused default does not run on XLA
else:
    placement = {"use_cpu": not torch.accelerator.is_available()}  # or CPU ranks each train alone

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
base = AutoModelForCausalLM.from_pretrained(options.model, use_kernels=False)  # XLA has none
trainer = MyTrainer(
    model=get_peft_model(base, LoraConfig(task_type="CAUSAL_LM")),
    args=TrainingArguments(
        options.run,
        max_steps=options.steps,
        save_steps=2,
        save_total_limit=2,
        logging_steps=1,
        per_device_train_batch_size=options.batch_size,
        disable_tqdm=True,
        **placement,
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32)],
    processing_class=tokenizer,
    data_collator=torch.utils.data.default_collate,
)
trainer.snapshot_every, trainer.snapshot_path = options.snapshot_every, options.snapshot_path
print(f"training on {trainer.args.device}")
trainer.train(resume_from_checkpoint=True)
if trainer.stopped:
    raise SystemExit("stopped early; the same command goes on from there")
trainer.save_model(f"{options.run}/adapter")
