"""Models and optimizers with state dicts of their own making, under sharding."""

import warnings

import pytest
import torch
from training import OPTIMIZERS, Block, Setup, Training, deepspeed_config, import_deepspeed

from orchestrator import Checkpointer, CheckpointWarning


class Averaging(torch.optim.AdamW):
    """Keeps a table and a number beside `state`, as Lookahead does."""

    def __init__(self, groups):
        super().__init__(groups, lr=0.02)
        self.slow, self.rate = {}, torch.rand(()).item()
        self.state[self.param_groups[0]["params"][0]].clear()  # a look leaves an empty slot

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for parameter in (p for group in self.param_groups for p in group["params"]):
            slow = self.slow.setdefault(parameter, parameter.clone())
            parameter.copy_(slow.lerp_(parameter, self.rate))

    def state_dict(self):
        return super().state_dict() | {"slow": self.slow, "rate": self.rate}

    def load_state_dict(self, state):
        super().load_state_dict({name: state[name] for name in ("state", "param_groups")})
        self.slow, self.rate = dict(state["slow"]), state["rate"]


def add_gain(block):
    """A plain attribute that the forward uses and changes, and that hooks save. They negate too."""
    block.gain = torch.rand(())

    def scale(module, inputs, output):
        block.gain = block.gain * 0.9
        return output * block.gain

    def give(module, state, prefix, metadata):
        state[f"{prefix}gain"] = module.gain
        state[f"{prefix}up.bias"] = -state[f"{prefix}up.bias"]

    def take(module, state, prefix, *others):
        module.gain = state.pop(f"{prefix}gain")
        state[f"{prefix}up.bias"] = -state[f"{prefix}up.bias"]

    block.register_forward_hook(scale)
    block.register_state_dict_post_hook(give)
    block.register_load_state_dict_pre_hook(take)


class Hooked(Setup):
    def plain_model(self, seed):
        model = super().plain_model(seed)
        for block in (module for module in model.modules() if isinstance(module, Block)):
            add_gain(block)
        return model


def losses_after_step_2(setup, run, seed):
    OPTIMIZERS["averaging"] = Averaging
    training = Training(setup, seed)
    with training.checkpointer(run) as checkpoints, warnings.catch_warnings():
        warnings.simplefilter("error", CheckpointWarning)
        warnings.filterwarnings("ignore", ".*number of ranks has changed")
        if not checkpoints.restore():
            training.steps(1, 2)
            checkpoints.save(2)
        return training.steps(3, 5)


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
def test_the_run_goes_on_as_it_was_and_unsharded(on_ranks, run, engine):
    setup = Hooked(engine, optimizer="averaging")
    unbroken = on_ranks(2, losses_after_step_2, setup, run, seed=1)
    assert on_ranks(2, losses_after_step_2, setup, run, seed=2) == unbroken
    alone = losses_after_step_2(Hooked("plain", 1, optimizer="averaging"), run, seed=2)
    assert alone == pytest.approx(unbroken[0], rel=1e-5)


def losses_with_a_secondary_partition(run):
    def build(seed):
        groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
        config = deepspeed_config("zero3")
        config["zero_optimization"]["zero_hpz_partition_size"] = 2
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = Setup("zero3").plain_model(seed)
        optimizer = torch.optim.Adam(p for p in model.parameters() if p.requires_grad)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    @torch.no_grad()
    def losses(engine):
        return [engine(tokens, tokens)["loss"].item() for _ in range(2)]

    deepspeed, tokens = import_deepspeed(), torch.arange(6)[None]
    groups = deepspeed.utils.groups
    try:
        saved, loaded = build(1), build(2)
        for engine in (saved, loaded):
            engine.backward(engine(tokens, tokens)["loss"])
            engine.step()
        assert loaded.module.frozen.weight.ds_secondary_tensor is not None
        with Checkpointer(run, saved) as checkpoints:
            checkpoints.save(1)
        with Checkpointer(run, loaded) as checkpoints:
            checkpoints.restore()
        return losses(saved), losses(loaded)
    finally:
        groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


def test_frozen_weights_under_a_secondary_partition(on_ranks, run):
    for saved, loaded in on_ranks(2, losses_with_a_secondary_partition, run):
        assert loaded == saved


def scale_after_a_restore(run, engine):
    def build(scale):
        training = Training(Setup(engine), seed=1)
        # DeepSpeed makes one only for float16, which its CPU accelerator lacks.
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        if engine == "zero0":
            training.model.torch_autocast_z0_gradscaler = scaler
        else:
            training.model.optimizer.torch_autocast_gradscaler = scaler
        return training, scaler

    (saved, _), (loaded, scaler) = build(4.0), build(64.0)
    with saved.checkpointer(run) as checkpoints:
        checkpoints.save(1)
    with loaded.checkpointer(run) as checkpoints:
        checkpoints.restore()
    return scaler.get_scale()


@pytest.mark.parametrize("engine", ["zero0", "zero2"])
def test_deepspeeds_autocast_scaler(on_ranks, run, engine):
    assert on_ranks(2, scale_after_a_restore, run, engine) == [4, 4]
