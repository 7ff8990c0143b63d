"""Teach a tiny language model to count, by policy gradients, with one checkpoint for the whole job.

    python examples/rl.py --run /tmp/demo/rl

The driver starts a policy group, a critic group and a rollout actor, which follows the weights that
the policy publishes. Kill any of them, and the job goes on from its newest snapshot. Kill the
driver, and run it again, with any number of ranks.
"""

import argparse
import socket
from collections import deque
from dataclasses import dataclass

import ray
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import orchestrator

TOKENS, LENGTH, BATCH = 8, 8, 48


@dataclass
class Episodes:
    tokens: torch.Tensor  # a prompt of one token, and the answer
    rewards: torch.Tensor  # 1 for each token that is one more than the last

    def share(self):
        """This rank's part of the batch."""
        own = slice(dist.get_rank(), None, dist.get_world_size())
        return Episodes(self.tokens[own], self.rewards[own])


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": TOKENS, "n_positions": LENGTH + 1, "n_embd": 32, "n_head": 2}
    config = GPT2Config(n_layer=1, bos_token_id=0, eos_token_id=0, **sizes)
    return GPT2LMHeadModel(config).eval()


class Member:
    """One rank of a group, which has a process group of its own."""

    def free_address(self):
        with socket.socket() as probe:
            probe.bind(("", 0))
            return f"tcp://{ray.util.get_node_ip_address()}:{probe.getsockname()[1]}"

    def join(self, address, rank, size):
        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=size)
        torch.manual_seed(0)
        self.setup()

    def descend(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@ray.remote(num_cpus=0)
class Policy(Member):
    def setup(self):
        self.model = fully_shard(language_model())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, total_iters=10)
        state = {"scheduler": self.scheduler}
        orchestrator.attach("policy", self.model, self.optimizer, state=state)

    def learn(self, episodes, values):
        own = Episodes(episodes.tokens, episodes.rewards - values).share()
        logits = self.model(own.tokens[:, :-1], use_cache=False).logits
        surprise = nn.functional.cross_entropy(logits.mT, own.tokens[:, 1:], reduction="none")
        self.descend((own.rewards * surprise).mean())
        self.scheduler.step()


@ray.remote(num_cpus=0)
class Critic(Member):
    def setup(self):
        layers = nn.Embedding(TOKENS, 16), nn.Tanh(), nn.Linear(16, 1, bias=False)
        self.model = fully_shard(nn.Sequential(*layers))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-2)
        orchestrator.attach("critic", self.model, self.optimizer)

    @torch.no_grad()
    def values(self, episodes):
        return self.model(episodes.tokens[:, :-1])[..., 0]

    def learn(self, episodes):
        own = episodes.share()
        self.descend(nn.functional.mse_loss(self.model(own.tokens[:, :-1])[..., 0], own.rewards))


@ray.remote(num_cpus=0)
class Rollout:
    def __init__(self, published):
        torch.manual_seed(1)
        self.model = language_model()
        self.versions = orchestrator.follow(published)
        # It gets the policy's weights at each step, so only its random state is saved.
        orchestrator.attach("rollout")

    @torch.no_grad()
    def play(self, tokens):
        weights = dict(next(self.versions).items())
        self.model.load_state_dict(weights, strict=False)  # a tied weight comes only once
        for _ in range(LENGTH):
            odds = self.model(tokens, use_cache=False).logits[:, -1].softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(odds, 1)], 1)
        return Episodes(tokens, (tokens.diff() % TOKENS == 1).float())


def join(group):
    address = group[0].free_address.remote()
    return [member.join.remote(address, rank, len(group)) for rank, member in enumerate(group)]


def train(arguments, policy, critic, rollout):
    ray.get([*join(policy), *join(critic)])
    prompts, replay = torch.Generator().manual_seed(2), deque(maxlen=4)
    with orchestrator.Checkpointer(
        arguments.run,
        workers=[*policy, *critic, rollout],
        state={"prompts": prompts, "replay": replay},
        save_every=20,
        snapshot_every=5,
        keep_last=2,
    ) as checkpoints:
        done = checkpoints.restore()
        if checkpoints.restored:
            print(f"resumed at step {done} from {checkpoints.restored.tier}", flush=True)
        for step in range(done + 1, arguments.steps + 1):
            checkpoints.publish(step - 1, f"{arguments.run}/published", "policy", "bf16").wait()
            first = torch.randint(TOKENS, (BATCH, 1), generator=prompts)
            episodes = ray.get(rollout.play.remote(first))
            values = ray.get([member.values.remote(episodes) for member in critic])[0]
            replay.append(episodes)
            recalled = replay[int(torch.randint(len(replay), (), generator=prompts))]
            updates = [member.learn.remote(episodes, values) for member in policy]
            ray.get(updates + [member.learn.remote(recalled) for member in critic])

            reward = episodes.rewards.mean().item()
            if step == 1 or step % 10 == 0:
                print(f"step {step}: reward {reward:.2f}", flush=True)
            checkpoints.maybe_save(step, {"reward": reward})
            if checkpoints.stopped:
                return
        print("exported", checkpoints.export(f"{arguments.run}/policy", model="policy").wait())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run", default="/tmp/demo/rl")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--policy-ranks", type=int, default=2)
    parser.add_argument("--critic-ranks", type=int, default=2)
    parser.add_argument("--max-restarts", type=int, default=3)
    arguments = parser.parse_args()
    ray.init()
    for restarts_left in range(arguments.max_restarts, -1, -1):
        policy = [Policy.remote() for _ in range(arguments.policy_ranks)]
        critic = [Critic.remote() for _ in range(arguments.critic_ranks)]
        rollout = Rollout.remote(f"{arguments.run}/published")
        try:
            return train(arguments, policy, critic, rollout)
        except (ray.exceptions.RayError, orchestrator.CheckpointError) as error:
            if not restarts_left:
                raise
            print(f"starting new workers after: {str(error).splitlines()[0]}", flush=True)
            for worker in (*policy, *critic, rollout):
                ray.kill(worker)
    return None


if __name__ == "__main__":
    main()
