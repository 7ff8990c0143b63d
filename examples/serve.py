"""Serve a transformers model, with the newest weights that a job has saved or published.

    python examples/serve.py /mnt/runs/demo /mnt/models/base

Each line of input is a prompt. The second argument gives only the config and the tokenizer.
"""

import argparse
import sys
import threading

import transformers

import orchestrator

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("run")
parser.add_argument("base")
options = parser.parse_args()

config = transformers.AutoConfig.from_pretrained(options.base)
tokenizer = transformers.AutoTokenizer.from_pretrained(options.base)
kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
commits = orchestrator.follow(options.run, newest_only=True)


def load(weights):
    global serving
    # docs/publishing.md has the lines for vLLM and SGLang.
    model = kind.from_pretrained(None, config=config, state_dict=dict(weights.items()))
    serving = weights.step, model  # a request that is under way keeps the old one
    print(f"serving step {weights.step}", flush=True)


def keep_up():
    for weights in commits:
        try:
            load(weights)
        except orchestrator.CheckpointError as error:
            print(f"keeping step {serving[0]}: {error}", file=sys.stderr)


load(next(commits))
threading.Thread(target=keep_up, daemon=True).start()
for prompt in filter(None, map(str.strip, sys.stdin)):
    step, model = serving
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=8)
    print(f"step {step}: {tokenizer.decode(tokens[0])!r}", flush=True)
