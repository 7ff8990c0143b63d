"""The Hugging Face Trainer with managed saves.

    orchestrator run --ranks 2 examples/trainer.py --run /tmp/trainer-demo
    torchrun --nproc-per-node 2 -- examples/trainer.py --run /tmp/trainer-demo

Run it again with more --steps, on any number of ranks, and it resumes.
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from orchestrator.hf import ManagedSaves


class MyTrainer(ManagedSaves, Trainer):
    snapshot_every = 1  # on Ray, a restart then costs at most one step
    exact_data = False  # other ranks take other batches, and may repeat a part of one step's


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--run", required=True)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=6)
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False)["input_ids"])
base = AutoModelForCausalLM.from_pretrained(options.model)
trainer = MyTrainer(
    model=get_peft_model(base, LoraConfig(task_type="CAUSAL_LM")),
    args=TrainingArguments(
        options.run,
        max_steps=options.steps,
        save_steps=2,
        save_total_limit=2,
        logging_steps=1,
        per_device_train_batch_size=2,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),  # without it, CPU ranks each train alone
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in tokens.unfold(0, 32, 32)],
    processing_class=tokenizer,
    data_collator=torch.utils.data.default_collate,
)
trainer.train(resume_from_checkpoint=True)
if trainer.stopped:
    raise SystemExit("stopped early; the same command goes on from there")
trainer.save_model(f"{options.run}/adapter")
