"""torch.distributed.pipelining: ranks hold stages, and some several."""

import copy

import pytest
import torch
import torch.distributed as dist
from splits import Split, check_export, check_outputs, check_resumes, cross_entropy
from torch import nn
from training import VOCABULARY, Block, adapted, transformer

import orchestrator
from orchestrator import Checkpointer, CheckpointError

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")

LAYERS = 4


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 10)
        self.layers = nn.ModuleDict({str(n): Block(0.0) for n in range(LAYERS)})
        self.head = nn.Linear(10, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        for layer in (self.embed, *self.layers.values(), self.head):
            x = layer(x) if layer else x
        return x

    def keep(self, layers):
        self.layers = nn.ModuleDict({str(n): self.layers[str(n)] for n in layers})
        self.embed = self.embed if 0 in layers else None
        self.head = self.head if LAYERS - 1 in layers else None
        return self


class Whole(Split):
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = Stack()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02)


class Pipeline(Split):
    """Stages are dealt to the ranks in turn. The two ends keep their copies of the tie equal."""

    def __init__(self, seed, ranks, stages, inside=None):
        from torch.distributed import pipelining
        from torch.distributed.device_mesh import init_device_mesh

        torch.manual_seed(seed)
        shape = (ranks, dist.get_world_size() // ranks)
        self.mesh = init_device_mesh("cpu", shape, mesh_dim_names=("stage", "inner"))
        indices = range(self.mesh["stage"].get_local_rank(), stages, ranks)
        whole, group = self.build(), self.mesh["stage"].get_group()
        parts = [self.cut(copy.deepcopy(whole), index, stages) for index in indices]
        self.model = [self.shard(part, inside) for part in parts]
        self.optimizer = [
            torch.optim.AdamW([p for p in part.parameters() if p.requires_grad], lr=0.02)
            for part in self.model
        ]
        own = [
            pipelining.PipelineStage(self.runnable(part), index, stages, "cpu", group=group)
            for part, index in zip(self.model, indices, strict=True)
        ]
        self.is_first, self.is_last = own[0].is_first, own[-1].is_last
        self.schedule = pipelining.ScheduleLoopedBFS(own, 4, cross_entropy)

    def build(self):
        return Stack()

    def cut(self, whole, index, stages):
        return whole.keep(range(index * LAYERS // stages, (index + 1) * LAYERS // stages))

    def runnable(self, part):
        return part

    def shard(self, part, inside):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        for block in (m for m in part.modules() if isinstance(m, Block) and inside):
            if inside == "tp":
                parallel.parallelize_module(block, self.mesh["inner"], plan)
            else:
                fully_shard(block, mesh=self.mesh["inner"])
        return fully_shard(part, mesh=self.mesh["inner"]) if inside == "fsdp2" else part

    def backward(self, batch):
        losses = []
        ends = {"target": batch, "losses": losses} if self.is_last else {}
        self.schedule.step(*[batch] * self.is_first, **ends)
        self.sum_tied_gradients()
        return torch.stack(losses).mean().item() if losses else None

    def sum_tied_gradients(self):
        ends = (self.model[0].embed, self.model[-1].head)
        gradients = [getattr(e.weight.grad, "_local_tensor", e.weight.grad) for e in ends if e]
        total = sum(gradients) if gradients else torch.zeros(VOCABULARY, 10)
        dist.all_reduce(total, group=self.mesh["stage"].get_group())
        for gradient in gradients:
            gradient.copy_(total)


class Renumbered(Pipeline):
    """Each stage counts its layers from 0, as a slice of a ModuleList does."""

    declares = True

    def cut(self, whole, index, stages):
        part = super().cut(whole, index, stages)
        for name, tensor in part.named_parameters() if self.declares else ():
            orchestrator.declare(tensor, name)
        part.layers = nn.ModuleDict({str(n): m for n, m in enumerate(part.layers.values())})
        return part


class Undeclared(Renumbered):
    declares = False


def test_several_stages_on_a_rank_resume_under_other_splits(on_ranks, tmp_path):
    others = (2, Pipeline, 2, 2), (1, Whole), (2, Renumbered, 2, 4)
    check_export(tmp_path, Stack(), check_resumes(on_ranks, tmp_path, (2, Pipeline, 2, 4), *others))


def test_a_whole_model_resumes_in_stages_that_part_its_tie(on_ranks, tmp_path):
    check_resumes(on_ranks, tmp_path, (1, Whole), (2, Pipeline, 2, 4), (1, Pipeline, 1, 2))


def test_stages_that_renumber_their_layers_are_saved_as_declared(on_ranks, tmp_path):
    loss = check_resumes(on_ranks, tmp_path, (2, Renumbered, 2, 4), (1, Whole))
    check_export(tmp_path, Stack(), loss)


def save_undeclared(run, stages):
    training = Undeclared(1, 2, stages)
    with pytest.raises(CheckpointError) as failure:
        with Checkpointer(run, training.model, training.optimizer) as checkpoints:
            checkpoints.save(1)
    return str(failure.value)


@pytest.mark.parametrize("stages", [2, 4])
def test_layers_that_share_a_name_fail_and_show_the_call(on_ranks, run, stages):
    for message in on_ranks(2, save_undeclared, run, stages):
        assert "model/layers.0." in message and "orchestrator.declare(" in message


@pytest.mark.slow
@pytest.mark.parametrize(("saved", "resumed"), [("fsdp2", "tp"), ("tp", "fsdp2")])
def test_sharding_inside_stages(on_ranks, tmp_path, saved, resumed):
    others = (4, Pipeline, 2, 2, resumed), (4, Pipeline, 4, 4), (1, Whole)
    loss = check_resumes(on_ranks, tmp_path, (4, Pipeline, 2, 4, saved), *others)
    check_export(tmp_path, Stack(), loss)


def llama(lora):
    model = transformer("llama")
    return adapted(model, "lora") if lora else model


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        given = {"inputs_embeds" if x.is_floating_point() else "input_ids": x}
        return self.model(**given, use_cache=False).logits


class WholeLlama(Split):
    def __init__(self, seed, lora):
        torch.manual_seed(seed)
        self.model = llama(lora)
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.02)

    def loss(self, batch):
        return cross_entropy(self.model(batch).logits, batch)


class Skipped(nn.Identity):
    def forward(self, x, **_):
        return x


class LlamaPipeline(Pipeline):
    def __init__(self, seed, ranks, lora):
        self.lora = lora
        super().__init__(seed, ranks, 2)

    def build(self):
        return llama(self.lora)

    def cut(self, whole, index, stages):
        base = whole.get_base_model() if self.lora else whole
        base.model.layers[1 - index] = Skipped()
        if index:
            base.model.embed_tokens = None
        else:
            base.model.norm = base.lm_head = nn.Identity()
        return whole

    def runnable(self, part):
        return Logits(part)

    def sum_tied_gradients(self):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_stages_of_a_transformer_export_as_the_whole(on_ranks, tmp_path, ranks, lora):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    others = (3 - ranks, LlamaPipeline, 3 - ranks, lora), (1, WholeLlama, lora)
    loss = check_resumes(on_ranks, tmp_path, (ranks, LlamaPipeline, ranks, lora), *others)
    torch.manual_seed(1)
    if lora:
        check_outputs(PeftModel.from_pretrained(llama(False), tmp_path / "export"), loss)
    else:
        check_outputs(AutoModelForCausalLM.from_pretrained(tmp_path / "export"), loss)


class Counting(Stack):
    def __init__(self, seen):
        super().__init__()
        self.counts = {"seen": seen}

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, state):
        self.counts.update(state)


@pytest.mark.parametrize("is_on_both", [False, True])
def test_the_extra_state_of_parts_comes_back(run, is_on_both):
    def parts(seen):
        return [(Counting(seen) if is_on_both else Stack()).keep([0, 1]), Counting(seen).keep([2])]

    with Checkpointer(run, parts(7)) as checkpoints:
        checkpoints.save(1)
    with Checkpointer(run, fresh := parts(0)) as checkpoints:
        checkpoints.restore()
    assert [part.counts["seen"] for part in fresh[not is_on_both :]] == [7] * (1 + is_on_both)
    assert [list(part.layers) for part in fresh] == [["0", "1"], ["2"]]


def test_parts_that_disagree_under_one_name_fail(run):
    with Checkpointer(run, parts := [Counting(1).keep([0]), Counting(2).keep([1])]) as checkpoints:
        with pytest.raises(CheckpointError, match="differ in '_extra_state'"):
            checkpoints.save(1)
        for n, part in enumerate(parts):
            part.counts, part.shift = {}, nn.Buffer(torch.tensor(n))
        with pytest.raises(CheckpointError, match="two different tensors called 'model/shift'"):
            checkpoints.save(2)
