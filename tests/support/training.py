"""Tiny training runs under every engine, and their full state by each library's own means."""

import gc
import logging
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from helpers import device, on_device
from torch import nn

import orchestrator

VOCABULARY = 23


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(10)
        self.up = nn.Linear(10, 14)
        self.down = nn.Linear(14, 10)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    """Odd sizes, a tie, a frozen layer, buffers, and a tensor too small to reach every rank."""

    def __init__(self, dropout):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 10)
        self.frozen = nn.Linear(10, 10).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.six = nn.Parameter(torch.randn(2, 3))
        self.head = nn.Linear(10, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(10))
        self.register_buffer("count", torch.randint(1000, ()))

    def forward(self, input_ids, labels):
        x = self.frozen(self.embed(input_ids))
        x = x + self.shift.to(x.dtype)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x * self.six.mean()).float()
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def transformer(kind="gpt2", dropout=0.0):
    return on_device(_transformer(kind, dropout))


def _transformer(kind, dropout):
    import transformers as hf

    small = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    llama = small | {
        "hidden_size": 16,
        "intermediate_size": 12,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "attention_dropout": dropout,
    }
    if kind == "gpt2":
        drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        config = hf.GPT2Config(**small, **drops, n_embd=16, n_layer=2, n_head=2, n_positions=32)
        return hf.GPT2LMHeadModel(config)
    if kind == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 12, "num_layers": 1, "num_heads": 2}
        config = hf.T5Config(**small, **sizes, dropout_rate=dropout, decoder_start_token_id=0)
        return hf.T5ForConditionalGeneration(config)
    if kind == "mixtral":
        return hf.MixtralForCausalLM(hf.MixtralConfig(**llama, num_local_experts=3))
    return hf.LlamaForCausalLM(hf.LlamaConfig(**llama))


def adapted(model, method):
    import peft

    task = {"task_type": "CAUSAL_LM"}
    prompt = task | {"num_virtual_tokens": 3}
    attention = ["c_attn"] if model.config.model_type == "gpt2" else ["q_proj", "v_proj"]
    lora = task | {"r": 2, "lora_alpha": 6, "target_modules": attention, "init_lora_weights": False}
    configs = {
        "prompt": lambda: peft.PromptTuningConfig(**prompt),
        "p-tuning": lambda: peft.PromptEncoderConfig(**prompt, encoder_hidden_size=8),
        "p-lstm": lambda: peft.PromptEncoderConfig(
            **prompt,
            encoder_hidden_size=8,
            encoder_reparameterization_type="LSTM",
            encoder_dropout=0.5,
        ),
        "prefix": lambda: peft.PrefixTuningConfig(
            **prompt, prefix_projection=True, encoder_hidden_size=8
        ),
        "lora": lambda: peft.LoraConfig(**lora),
        "lora+head": lambda: peft.LoraConfig(**lora, modules_to_save=["lm_head"]),
        "lora+embedding": lambda: peft.LoraConfig(
            **lora | {"target_modules": ["embed_tokens", "q_proj"]}
        ),
        "two-loras": lambda: peft.LoraConfig(**lora),
        "dora": lambda: peft.LoraConfig(**lora, use_dora=True),
        "ia3": lambda: peft.IA3Config(**task, init_ia3_weights=False),
    }
    model = peft.get_peft_model(model, configs[method]())
    if method == "two-loras":
        model.add_adapter("second", peft.LoraConfig(**lora | {"r": 3}))
    return model


OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=0.02),
    "adam": lambda groups: torch.optim.Adam(groups, lr=0.02, amsgrad=True),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.02, momentum=0.9),
    "rmsprop": lambda groups: torch.optim.RMSprop(groups, lr=0.002, momentum=0.5),
    "adafactor": lambda groups: torch.optim.Adafactor(groups),
}


@dataclass(frozen=True)
class Setup:
    engine: str
    ranks: int = 2
    model: str = "net"
    peft: str | None = None
    optimizer: str = "adamw"
    dropout: float = 0.0

    def __str__(self):
        parts = (self.engine, self.ranks, self.model, self.peft, self.optimizer)
        return "-".join(str(part) for part in parts if part not in (None, "net", "adamw"))

    def plain_model(self, seed):
        torch.manual_seed(seed)
        model = Net(self.dropout) if self.model == "net" else transformer(self.model, self.dropout)
        return on_device(adapted(model, self.peft) if self.peft else model)


class Training:
    def __init__(self, setup, seed):
        self.setup = setup
        self.is_deepspeed = setup.engine.startswith("zero")
        self.module = setup.plain_model(seed).train()
        self.model = self.module if self.is_deepspeed else _shard(self.module, setup.engine)
        self.make_optimizer(OPTIMIZERS[setup.optimizer])
        if self.is_deepspeed:
            self.model = deepspeed_engine(self.module, self.optimizer, self.scheduler, setup.engine)
        # Dropout differs by rank, except that tensor parallelism needs it to agree.
        torch.manual_seed(
            seed + (0 if "tp" in setup.engine or not dist.is_initialized() else dist.get_rank())
        )

    def make_optimizer(self, make):
        trained = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        groups = [
            {
                "params": [p for name, p in trained.items() if "bias" not in name],
                "weight_decay": 0.1,
            },
            {"params": [p for name, p in trained.items() if "bias" in name], "weight_decay": 0.0},
        ]
        self.optimizer = make([g for g in groups if g["params"]])
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def checkpointer(self, path, **options):
        if self.is_deepspeed:
            return orchestrator.Checkpointer(path, self.model, **options)
        state = {"scheduler": self.scheduler}
        return orchestrator.Checkpointer(path, self.model, self.optimizer, state=state, **options)

    def batch(self, step):
        """Every rank takes the same batch, so losses compare across world sizes."""
        generator = torch.Generator().manual_seed(step)
        return torch.randint(3, VOCABULARY, (2, 6), generator=generator).to(device())

    def loss(self, step):
        tokens = self.batch(step)
        return self.model(input_ids=tokens, labels=tokens)["loss"]

    def step(self, step):
        loss = self.loss(step)
        if self.is_deepspeed:
            self.model.backward(loss)
            self.model.step()
        else:
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.scheduler.step()
        return loss.item()

    def steps(self, first, last):
        return [self.step(step) for step in range(first, last + 1)]

    def full_state(self):
        """Weights (the fp32 masters under ZeRO) and optimizer state. Collective."""
        if self.is_deepspeed:
            weights, moments = self._deepspeed_state()
        else:
            from torch.distributed.checkpoint import state_dict

            options = state_dict.StateDictOptions(full_state_dict=True)
            weights, optimizer = state_dict.get_state_dict(
                self.model, self.optimizer, options=options
            )
            moments = optimizer["state"]
        flat = {
            f"{name}/{key}": value
            for name, state in moments.items()
            for key, value in state.items()
        }
        return SimpleNamespace(
            weights={name: tensor.detach().clone() for name, tensor in weights.items()},
            optimizer={name: tensor.detach().clone() for name, tensor in flat.items()},
            rates=[(group["lr"], group["weight_decay"]) for group in self.optimizer.param_groups],
        )

    def _deepspeed_state(self):
        from deepspeed import utils, zero

        if hasattr(self.model.optimizer, "_hp_optimizer_states_linked"):
            # With several groups, DeepSpeed links its accessors before the later groups have state.
            self.model.optimizer._hp_optimizer_states_linked = False
            self.model.optimizer._lazy_init_hp_params_optimizer_state()
        frozen = [p for p in self.module.parameters() if not p.requires_grad]
        with zero.GatheredParameters(frozen):
            weights = {name: tensor.clone() for name, tensor in self.module.state_dict().items()}
        slots = next(iter(self.optimizer.state.values()), {})
        moments = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if parameter.requires_grad and self.setup.engine != "zero0":
                weights[name] = utils.safe_get_full_fp32_param(parameter)
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and self.setup.engine != "zero0":
                moments[name] = {
                    slot: value
                    if slot == "step"
                    else utils.safe_get_full_optimizer_state(parameter, slot)
                    for slot, value in slots.items()
                }
        return weights, moments


def _shard(model, engine):
    if engine == "plain":
        return model
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    blocks = [m for m in model.modules() if type(m).__name__.endswith(("Block", "DecoderLayer"))]
    if engine.startswith("fsdp1"):
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(block) for block in blocks}),
            device_id=torch.device("cpu"),
            use_orig_params=True,
        )
    size = dist.get_world_size()
    shape = (2, size // 2) if engine in ("hsdp", "fsdp2+tp") else (size,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "model")[-len(shape) :])
    if "tp" in engine:
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        for block in blocks:
            parallel.parallelize_module(block, mesh["model"], plan)
    if engine != "tp":
        for module in (*reversed(blocks), model):
            fsdp.fully_shard(module, mesh=mesh["data"] if "tp" in engine else mesh)
    return model


def deepspeed_config(engine):
    """From a name such as `zero3+bf16+offload`."""
    name, *features = engine.split("+")
    zero = {"stage": int(name[-1]), "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    if name == "zero3":
        zero |= {"sub_group_size": 100, "stage3_param_persistence_threshold": 10}
    if "offload" in features:
        zero["offload_optimizer"] = {"device": "cpu"}
    if "offload" in features and name == "zero3":
        zero["offload_param"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": "bf16" in features},
    } | ({"data_types": {"grad_accum_dtype": "fp32"}} if "fp32grad" in features else {})


def import_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # takes minutes to compile
    deepspeed.utils.logger.setLevel(logging.ERROR)
    gc.freeze()  # each engine collects garbage dozens of times, at 0.2 s a time otherwise
    return deepspeed


def deepspeed_engine(model, optimizer, scheduler, engine):
    config = deepspeed_config(engine)
    initialize = import_deepspeed().initialize
    return initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def train_and_save(setup, run, steps=2, more=2, kind=Training):
    """Returns the state at the save, and the losses that follow it."""
    training = kind(setup, seed=1)
    with training.checkpointer(run) as checkpoints:
        training.steps(1, steps)
        state = training.full_state()
        checkpoints.save(steps)
        return state, training.steps(steps + 1, steps + more)


def restore_and_train(setup, run, more=2, kind=Training):
    training = kind(setup, seed=2)
    with training.checkpointer(run) as checkpoints:
        done = checkpoints.restore()
    return training.full_state(), training.steps(done + 1, done + more)
