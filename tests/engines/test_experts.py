"""Expert parallelism and slices made by hand, with DTensor, and by transformers and Megatron."""

import peft
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, exported, on_threads
from splits import Split, Summed, check_export, check_outputs, check_resumes, cross_entropy
from torch import nn
from training import VOCABULARY

from orchestrator import Checkpointer, CheckpointError, declare

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")

EXPERTS = 4


class Mixture(nn.Module):
    def __init__(self, is_stacked):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.gate = nn.Linear(8, EXPERTS)
        weights = torch.randn(EXPERTS, 8, 8) / 3
        self.experts = nn.Parameter(weights) if is_stacked else nn.ModuleList()
        for weight in () if is_stacked else weights:
            self.experts.append(nn.Linear(8, 8, bias=False))
            self.experts[-1].weight.data = weight.clone()
        self.head = nn.Linear(8, VOCABULARY)
        self.first, self.group = 0, None

    def forward(self, tokens):
        def summed(x, is_forward):
            return Summed.apply(x, is_forward, self.group) if self.group else x

        x = self.embed(tokens)
        shares, own = summed(self.gate(x).softmax(-1), False), summed(x, False)
        experts = self.experts.to_local() if hasattr(self.experts, "to_local") else self.experts
        weights = [getattr(each, "weight", each) for each in experts]
        mixed = sum(
            shares[..., [n]] * (own @ w.T).tanh() for n, w in enumerate(weights, self.first)
        )
        return self.head(x + summed(mixed, True))


class Parallel(Split):
    def __init__(self, seed, size, way):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        torch.manual_seed(seed)
        self.model = model = Mixture(is_stacked=way in ("slice", "dtensor"))
        shape = (dist.get_world_size() // size, size)
        self.mesh = mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "expert"))
        count = EXPERTS // size
        model.first, model.group = mesh["expert"].get_local_rank() * count, mesh.get_group("expert")
        if way == "dtensor":
            model.experts = nn.Parameter(
                distribute_tensor(model.experts, mesh["expert"], [Shard(0)])
            )
        elif way == "slice":
            own = nn.Parameter(model.experts[model.first :][:count].clone())
            model.experts = declare(own, shape=(EXPERTS, 8, 8), offset=(model.first, 0, 0))
        else:
            model.experts = model.experts[model.first :][:count]
            for n, expert in enumerate(model.experts, model.first):
                if way == "names":
                    declare(expert.weight, f"experts.{n}.weight")
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, foreach=False)


def test_experts_with_names_of_their_own(on_ranks, tmp_path):
    others = (4, Parallel, 4, "names"), (1, Parallel, 1, "undeclared")
    loss = check_resumes(on_ranks, tmp_path, (4, Parallel, 2, "names"), *others)
    check_export(tmp_path, Mixture(is_stacked=False), loss)


@pytest.mark.parametrize("way", ["slice", "dtensor"])
def test_experts_that_are_one_tensor_in_the_whole(on_ranks, tmp_path, way):
    others = (4, Parallel, 4, "slice"), (4, Parallel, 2, "dtensor"), (1, Parallel, 1, "slice")
    loss = check_resumes(on_ranks, tmp_path, (2, Parallel, 2, way), *others)
    check_export(tmp_path, Mixture(is_stacked=True), loss)


def open_undeclared(run, is_ddp):
    model = Parallel(1, 2, "undeclared").model
    if is_ddp:  # equal for now, as after one seed
        for expert in model.experts:
            nn.init.ones_(expert.weight)
        model._ddp_params_and_buffers_to_ignore = ["experts.0.weight", "experts.1.weight"]
        model = nn.parallel.DistributedDataParallel(model)
    with pytest.raises(CheckpointError) as failure:
        Checkpointer(run, model)
    return str(failure.value)


@pytest.mark.parametrize("is_ddp", [False, True])
def test_undeclared_experts_fail_on_opening(on_ranks, run, is_ddp):
    for message in on_ranks(2, open_undeclared, run, is_ddp):
        assert "'model/experts.0.weight'" in message and "orchestrator.declare(" in message
    assert not run.exists()


def test_replicas_that_were_seeded_apart_open_and_restore(run):
    with Checkpointer(run, saved := Mixture(is_stacked=False)) as checkpoints:
        checkpoints.save(1)

    def restore(rank):
        with Checkpointer(run, model := Mixture(is_stacked=False)) as checkpoints:
            checkpoints.restore()
        return model.state_dict()

    with pytest.warns(match="number of ranks"):
        for state in on_threads(2, restore):
            assert_same(state, saved.state_dict())


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"name": "experts..weight"}, "a name such as"),
        ({"name": 3}, "a name such as"),
        ({"shape": (4, 3)}, "both shape and offset"),
        ({"shape": (4, 3), "offset": (3, 0)}, "does not lie in"),
        ({"shape": (4, 3), "offset": 2}, "one offset for each axis"),
        ({"shape": (4, 2, 3), "offset": (1, 0, 0)}, "or a name alone"),
        ({"shape": (4, 3), "offset": (-1, 0)}, "does not lie in"),
        ({"shape": (4.5, 3), "offset": (0, 0)}, "must be integers"),
    ],
)
def test_a_wrong_declaration_says_why(arguments, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        declare(torch.zeros(2, 3), **arguments)


def test_slices_that_leave_a_gap_are_named(run):
    def save(rank):
        model = nn.Linear(3, 2, bias=False)
        declare(model.weight, shape=(6, 3), offset=(2 * rank, 0))
        with pytest.raises(CheckpointError, match=r"'model/weight'.*no piece covers element \[4"):
            with Checkpointer(run, model) as checkpoints:
                checkpoints.save(1)

    assert on_threads(2, save) == [None, None]


def test_an_idle_expert_keeps_its_own_step(run):
    def build():
        model = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(3))
        for n, expert in enumerate(model, 5):
            declare(expert.weight, f"{n}.weight")
        return model, torch.optim.AdamW(model.parameters())

    model, optimizer = build()
    for used in (2, 1):
        optimizer.zero_grad()
        sum(expert.weight.sum() for expert in model[:used]).backward()
        optimizer.step()
    with Checkpointer(run, model, optimizer) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, *(fresh := build())) as checkpoints:
        checkpoints.restore()
    assert_same(fresh[1].state_dict(), optimizer.state_dict())


def export_declared_under_fsdp1(folder):
    from torch.distributed.fsdp import FullyShardedDataParallel

    torch.manual_seed(0)
    layer = nn.Linear(3, 4, bias=False)
    whole = declare(layer.weight, "layers.5.weight").detach().clone()
    model = FullyShardedDataParallel(layer, use_orig_params=True, device_id=torch.device("cpu"))
    with Checkpointer(folder / "run", model) as checkpoints:
        checkpoints.export(folder / "export")
    return whole


def test_a_declaration_holds_under_fsdp1(on_ranks, tmp_path):
    whole, _ = on_ranks(2, export_declared_under_fsdp1, tmp_path)
    assert_same(exported(tmp_path / "export"), {"layers.5.weight": whole})


def test_an_adapter_beside_a_slice_needs_no_process_group(run):
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), peft.LoraConfig(target_modules="0"))
    declare(model.base_model.model[0].base_layer.weight, shape=(4, 4), offset=(0, 0))
    with Checkpointer(run, model) as checkpoints:
        saved = checkpoints.save(1).wait()
    assert_same(peft.load_peft_weights(saved), peft.get_peft_model_state_dict(model))


class TransformersExperts(Split):
    def __init__(self, seed, base, size):
        from transformers import AutoModelForCausalLM
        from transformers.distributed import DistributedConfig

        config = {"distributed_config": DistributedConfig(tp_size=size, ep_size=size)}
        self.model = AutoModelForCausalLM.from_pretrained(
            base, **config if size > 1 else {}
        ).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02, foreach=False)

    def loss(self, batch):
        return cross_entropy(self.model(batch).logits, batch)


@pytest.mark.slow
def test_the_expert_parallelism_of_transformers(on_ranks, tmp_path):
    import transformers as hf

    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 2, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
    config = hf.Qwen3MoeConfig(vocab_size=24, num_experts=EXPERTS, **sizes, **heads)
    hf.Qwen3MoeForCausalLM(config).save_pretrained(base := tmp_path / "base")
    saved, *others = ((size, TransformersExperts, base, size) for size in (2, 4, 1))
    loss = check_resumes(on_ranks, tmp_path, saved, *others, tolerance=1e-4)
    check_outputs(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export"), loss)
