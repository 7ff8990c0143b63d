"""DeepSpeed's pipelines, experts and AutoTP, and stage 0 in half precision."""

from unittest.mock import patch

import pytest
import torch
from helpers import assert_refused, command, consolidate
from pool import forget_deepspeeds_groups
from splits import LAST, SAVED_AT, Split, check_export, check_outputs, check_resumes, cross_entropy
from torch import nn
from training import VOCABULARY, Block, deepspeed_config, import_deepspeed

from orchestrator import Checkpointer, CheckpointError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")]


@pytest.fixture(autouse=True)
def _groups_are_not_left_behind(on_ranks):
    yield
    on_ranks(4, forget_deepspeeds_groups)


class OnDeepSpeed(Split):
    def __init__(self, seed, engine, *shape):
        self.deepspeed = import_deepspeed()
        forget_deepspeeds_groups()
        self.deepspeed.init_distributed()
        torch.manual_seed(seed)
        config = deepspeed_config(engine) | {"train_micro_batch_size_per_gpu": 4}
        module = self.build(config, *shape)
        self.model = self.deepspeed.initialize(
            model=module,
            model_parameters=self.groups(module),
            optimizer=self.make_optimizer,
            config=config,
        )[0]

    def groups(self, module):
        return None

    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, lr=0.02)

    def step(self, batch):
        self.model.backward(loss := self.loss(batch))
        self.model.step()
        return loss.item()


def unembed(embedding, x):
    return x @ embedding.weight.T


class Pipeline(OnDeepSpeed):
    def build(self, config, stages):
        pipe = self.deepspeed.pipe
        ends = [
            pipe.TiedLayerSpec("embed", nn.Embedding, VOCABULARY, 10, forward_fn=forward)
            for forward in (None, unembed)
        ]
        layers = [ends[0], *(pipe.LayerSpec(Block, 0.0) for _ in range(3)), ends[1]]
        return pipe.PipelineModule(
            layers, stages, loss_fn=cross_entropy, partition_method="uniform"
        )

    def step(self, batch):
        return self.model.train_batch(iter([(batch, batch)] * 2)).item()


class Unsplit(nn.Module):
    def __init__(self):
        super().__init__()
        self.tied_modules = nn.ModuleDict({"embed": nn.Embedding(VOCABULARY, 10)})
        for name in "123":
            self.add_module(name, Block(0.0))

    def forward(self, tokens):
        x = self.tied_modules["embed"](tokens)
        for name in "123":
            x = self.get_submodule(name)(x)
        return unembed(self.tied_modules["embed"], x)


@pytest.mark.parametrize(("ranks", "engine"), [(2, "zero0"), (4, "zero1")])
def test_a_pipeline_with_a_tied_layer(on_ranks, tmp_path, ranks, engine):
    others = (3, Pipeline, "zero0", 3), (4, Pipeline, "zero1", 2), (2, Pipeline, "zero1", 1)
    loss = check_resumes(on_ranks, tmp_path, (ranks, Pipeline, engine, 2), *others)
    check_export(tmp_path, Unsplit(), loss)


class Remembering(torch.optim.SGD):
    """Its state has no meaning for a part of the flat buffer."""

    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"]):
            last = self.state[parameter].setdefault("last", torch.zeros(2))
            last.copy_(last.flip(0) + torch.tensor([0, 1]))
            parameter.grad /= 1 + last.sum()
        super().step()


class RememberingPipeline(Pipeline):
    def build(self, config):
        config["zero_allow_untested_optimizer"] = True
        return super().build(config, 2)

    def make_optimizer(self, parameters):
        return Remembering(parameters, lr=0.1)


def test_state_that_is_bound_to_the_layout_resumes_beside_a_tie(on_ranks, tmp_path):
    check_resumes(on_ranks, tmp_path, (4, RememberingPipeline, "zero1"), export=False)


class Mixture(nn.Module):
    def __init__(self, size):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 10), nn.Linear(10, VOCABULARY)
        self.moe = MoE(10, Block(0.0), 4, size, drop_tokens=False, use_rts=False)

    def forward(self, tokens):
        return self.head(self.moe(self.embed(tokens))[0])


class Experts(OnDeepSpeed):
    def build(self, config, size):
        return Mixture(size)

    def groups(self, module):
        from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

        group = {"params": list(module.parameters()), "name": "parameters"}
        return list(split_params_into_different_moe_groups_for_optimizer(group))


def check_experts_export(folder, loss):
    check_export(folder, Experts(3, "zero0", 1).model.module, loss)


@pytest.mark.parametrize(("ranks", "engine"), [(2, "zero0"), (4, "zero2")])
def test_experts(on_ranks, tmp_path, ranks, engine):
    others = (4, Experts, "zero1", 4), (2, Experts, "zero2", 1)
    loss = check_resumes(on_ranks, tmp_path, (ranks, Experts, engine, 2), *others, tolerance=1e-4)
    on_ranks(1, check_experts_export, tmp_path, loss)


class Sliced(OnDeepSpeed):
    def build(self, config, size, kind):
        import transformers as hf

        config["tensor_parallel"] = {"autotp_size": size if size > 1 else 0}
        sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1}
        ids = {"vocab_size": 24, "pad_token_id": 0, "eos_token_id": 1}
        settings = hf.AutoConfig.for_model(kind, num_attention_heads=4, **ids, **sizes)
        if kind == "phi3":  # DeepSpeed cannot follow its own plan
            fused = {"partition_type": "column", "shape": [2, -1], "partition_dim": 0}
            specs = [
                {"patterns": [".*gate_up_proj.weight$"], **fused},
                {"patterns": [".*down_proj.weight$"], "partition_type": "row"},
            ]
            own = {"use_default_specs": False, "layer_specs": specs}
            config["tensor_parallel"] |= {"partition_config": own} if size > 1 else {}
        return hf.AutoModelForCausalLM.from_config(settings)

    def loss(self, batch):
        return cross_entropy(self.model(batch).logits, batch)


@pytest.mark.parametrize(
    ("ranks", "engine", "kind"),
    [(2, "zero0", "llama"), (4, "zero2", "llama"), (2, "zero1", "phi3")],
)
def test_autotp(on_ranks, tmp_path, ranks, engine, kind):
    """Phi-3 fuses its projections, so that a rank has several boxes of each."""
    from transformers import AutoModelForCausalLM

    saved, others = (
        (ranks, Sliced, engine, 2, kind),
        [(n, Sliced, "zero1", n, kind) for n in (4, 1)],
    )
    loss = check_resumes(on_ranks, tmp_path, saved, *others, tolerance=1e-4)
    check_outputs(AutoModelForCausalLM.from_pretrained(tmp_path / "export"), loss)


class Half(OnDeepSpeed):
    def __init__(self, seed, is_flat):
        # It flattens the masters for its FusedAdam alone, which needs a GPU.
        with patch.object(
            import_deepspeed().runtime.engine, "FusedAdam", torch.optim.AdamW if is_flat else ()
        ):
            super().__init__(seed, "zero0+bf16")
        assert ("Unfused" in type(self.model.optimizer).__name__) != is_flat

    def build(self, config):
        return Unsplit()


class Plain(Split):
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = Unsplit()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02)


@pytest.mark.parametrize("is_flat", [False, True])
def test_stage_0_in_half_precision_crosses_with_plain_adamw(on_ranks, tmp_path, is_flat):
    half, plain = (2, Half, is_flat), (1, Plain)
    check_resumes(on_ranks, tmp_path / "there", half, plain, tolerance=0.03)
    check_resumes(on_ranks, tmp_path / "back", plain, half, tolerance=0.03)


def save_with_deepspeed(folder, kind, *shape):
    training = kind(1, *shape)
    training.steps(1, SAVED_AT)
    training.model.save_checkpoint(folder)
    return training.steps(SAVED_AT + 1, LAST)


def take_over(source, run, resume, kind, *shape):
    training = kind(2, *shape)
    with Checkpointer(run, training.model) as checkpoints:
        checkpoints.restore(source, resume=resume, weights_only=not resume)
    return training.steps(SAVED_AT + 1, LAST)


@pytest.mark.parametrize(
    ("kind", "engine", "lost"),
    [
        (Pipeline, "zero0", "layer_02-model_states.pt"),
        (Pipeline, "zero1", "layer_02-model_states.pt"),
        (Experts, "zero0", "layer_0_expert_3_mp_rank_00_model_states.pt"),
        (Experts, "zero2", "zero_pp_rank_3_mp_rank_00_optim_states.pt"),
    ],
)
def test_deepspeeds_own_checkpoint(on_ranks, tmp_path, kind, engine, lost):
    theirs, has_zero = tmp_path / "theirs", engine != "zero0"
    unbroken = on_ranks(4, save_with_deepspeed, theirs, kind, engine, 2)[-1]
    other = kind, "zero1", 1 if kind is Experts else 2
    losses = on_ranks(2, take_over, theirs, tmp_path / "run", has_zero, *other)[-1]
    compared = slice(None if has_zero else 1)
    assert losses[compared] == pytest.approx(unbroken[compared], rel=1e-4)
    consolidate(theirs, tmp_path / "export")
    if kind is Experts:
        on_ranks(1, check_experts_export, tmp_path, unbroken[0])
    elif has_zero:
        check_export(tmp_path, Unsplit(), unbroken[0])
    if not has_zero:
        with pytest.raises(CheckpointError, match="does not say which weight"):
            on_ranks(2, take_over, theirs, tmp_path / "run", True, *other)
    next(theirs.glob(f"*/{lost}")).unlink()
    assert_refused(command("inspect", theirs), lost if has_zero else "layer_")
