"""What stands in for vLLM: one actor that samples from the weights that verl last sent it."""

import collections
import zlib

import ray
import torch
import transformers
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

SERVER = "verl_rig_server"


class Server:
    def __init__(self, model_path, response_length):
        config = transformers.AutoConfig.from_pretrained(model_path)
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        self.response_length = response_length
        self.step = None
        self.asked = collections.Counter()

    def load(self, weights, step):
        self.model.load_state_dict(weights)
        self.step = step
        self.asked.clear()

    @torch.no_grad()
    def generate(self, prompt_ids, sampling_params, **_):
        assert self.step is not None, "verl has sent no weights"
        temperature = sampling_params["temperature"]
        # GRPO asks several times for one prompt, and needs answers that differ.
        request = (tuple(prompt_ids), temperature)
        self.asked[request] += 1
        seed = zlib.crc32(repr((request, self.step, self.asked[request])).encode())
        generator = torch.Generator().manual_seed(seed)
        tokens, log_probs = [], []
        while len(tokens) < self.response_length and self.model.config.eos_token_id not in tokens:
            logits = self.model(torch.tensor([prompt_ids + tokens]), use_cache=False).logits[0, -1]
            scores = (logits / (temperature or 1)).log_softmax(-1)
            if temperature:
                tokens.append(int(torch.multinomial(scores.exp(), 1, generator=generator)))
            else:
                tokens.append(int(scores.argmax()))
            log_probs.append(float(scores[tokens[-1]]))
        return TokenOutput(
            token_ids=tokens,
            log_probs=log_probs,
            stop_reason="completed",
            extra_fields={"global_steps": self.step},
        )


class Replica(RolloutReplica):
    """The trainer's side. `servers` stays empty, so calls to sleep, wake or abort do nothing."""

    async def launch_servers(self):
        options = ray.remote(Server).options(name=SERVER, num_cpus=0)
        self._server_handle = options.remote(self.model_config.path, self.config.response_length)
        self._server_address = SERVER


class Sender(BaseRollout):
    """A rank's side."""

    async def update_weights(self, weights, global_steps=None, **_):
        # Each rank has to take them all, since the iterator gathers the shards.
        weights = {name: tensor.detach().clone() for name, tensor in weights}
        if torch.distributed.get_rank() == 0:
            await ray.get_actor(SERVER).load.remote(weights, global_steps)

    async def resume(self, tags):
        pass

    async def release(self):
        pass
