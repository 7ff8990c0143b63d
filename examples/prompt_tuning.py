"""Prompt-tune a language model with DeepSpeed ZeRO-3, saving as it goes.

    python examples/prompt_tuning.py --run /tmp/demo/run --output /tmp/demo/adapter

Run it again with more --steps and it resumes. The same command works under `ray job submit`.
"""

import argparse
import logging
import os
import sys
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import orchestrator

BATCH_SIZE = 2
SEQUENCE_LENGTH = 64


def read_text(path):
    # The Python language reference is real prose that every installation already has.
    return Path(path).read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())


def quieten_libraries():
    """Leaves the log to the training's own lines, and to warnings that you could act on."""
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    # transformers imports torchao if it is there, which reports kernels that we do not use.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # DeepSpeed calls collectives that torch has renamed, and torch says so at every step.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)


def build_engine(model_name):
    import torch

    if not torch.accelerator.is_available():
        os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from peft import PromptTuningConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    # An optional CPU speed-up that would take minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    base.loss_type = "ForCausalLM"  # or transformers warns that it had to guess
    model = get_peft_model(base, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=16))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.03)
    config = {"train_micro_batch_size_per_gpu": BATCH_SIZE, "zero_optimization": {"stage": 3}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.train()
    return engine


def train(options, text):
    quieten_libraries()
    import torch
    from transformers import AutoTokenizer

    rank = torch.distributed.get_rank()

    def say(message):
        if rank == 0:
            print(message, flush=True)

    say(f"loading {options.model} (a model from the Hub is downloaded the first time)")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) <= SEQUENCE_LENGTH:
        sys.exit(f"the text must be longer than {SEQUENCE_LENGTH} tokens")
    engine = build_engine(options.model)
    torch.manual_seed(rank)  # each rank draws its own batches; a restore brings its RNG back

    with orchestrator.Checkpointer(
        options.run, engine, tokenizer=tokenizer, keep_last=2, save_frozen=False
    ) as checkpoints:
        count = orchestrator.count_parameters(engine)
        say(f"training {count.trainable:,} of {count.total:,} parameters on {engine.device}")
        done = checkpoints.restore()
        say(f"resumed from step {done}" if checkpoints.restored else "starting a new run")
        for step in range(done + 1, options.steps + 1):
            starts = torch.randint(len(tokens) - SEQUENCE_LENGTH, (BATCH_SIZE, 1))
            batch = tokens[starts + torch.arange(SEQUENCE_LENGTH)].to(engine.device)
            loss = engine(input_ids=batch, labels=batch).loss
            engine.backward(loss)
            engine.step()
            say(f"step {step}: loss {loss.item():.4f}")
            if checkpoints.should_stop() or step % options.save_every == 0 or step == options.steps:
                checkpoints.save(step, metrics={"loss": loss})
            if checkpoints.stopped:
                say(f"stopped at step {step}; the same command goes on from there")
                sys.exit(1)
        return checkpoints.export(options.output).wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run", required=True, help="the folder for checkpoints")
    parser.add_argument("--output", help="the folder for the adapter (default: RUN/adapter)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", help="a text file (default: the Python language reference)")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--save-every", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    options.output = options.output or f"{options.run}/adapter"
    try:
        text = read_text(options.text)
        print(f"starting {options.ranks} ranks", flush=True)
        adapter, *_ = orchestrator.launch(train, options, text, ranks=options.ranks)
    except (orchestrator.CheckpointError, OSError) as error:
        sys.exit(f"error: {error}")

    if "://" in adapter:
        print(f"the adapter is in {adapter}; copy it to a local folder for PEFT to load it")
        return
    quieten_libraries()
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(options.model), adapter)
    prompt = model.get_prompt(batch_size=1)
    print(f"PeftModel.from_pretrained loaded {adapter}: a prompt of shape {list(prompt.shape[1:])}")


if __name__ == "__main__":
    main()
