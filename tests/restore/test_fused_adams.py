"""Adams that count steps in the group, or for each parameter, go on from each other's state."""

from functools import partial

import fused_adams as fused
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same, command, on_threads
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import orchestrator
from orchestrator import Checkpointer, CheckpointError, CheckpointWarning

pytestmark = pytest.mark.filterwarnings("error::orchestrator.CheckpointWarning")

KINDS = {
    "torch": torch.optim.AdamW,
    "apex": fused.ApexAdam,
    "apex-capturable": partial(fused.ApexAdam, capturable=True),
    "apex-masters": partial(fused.ApexAdam, capturable=True, master_weights=True),
    "engine": fused.EngineAdam,
    "engine-masters": partial(fused.EngineAdam, capturable=True, master_weights=True),
    "deepspeed": fused.DeepSpeedAdam,
    "deepspeed-cpu": fused.DeepSpeedCpuAdam,
}
OTHERS = {
    "copied": fused.CopiedAdam,
    "lamb": partial(fused.ApexLamb, capturable=True, grad_averaging=True),
    "amsgrad": partial(torch.optim.AdamW, amsgrad=True),
    "uncorrected": partial(fused.ApexAdam, bias_correction=False),
}
ONE, BY_LAYER, BY_KIND = [[0, 1, 2, 3]], [[0, 1], [2, 3]], [[0, 2], [1, 3], []]


class Job:
    def __init__(self, kind, groups=BY_KIND, seed=0, dtype=torch.float32, wrap=lambda model: model):
        torch.manual_seed(seed)
        self.model = wrap(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).to(dtype))
        parameters, self.dtype = [*self.model.parameters()], dtype
        listed = [{"params": [parameters[index] for index in group]} for group in groups]
        self.optimizer = (KINDS | OTHERS)[kind](listed, lr=2**-6)

    def train(self, start, stop, without_first_layer=False):
        for step in range(start, stop):
            inputs = torch.randn(5, 4, generator=torch.Generator().manual_seed(step))
            self.model(inputs.to(self.dtype)).square().sum().backward()
            if without_first_layer:
                self.model[0].zero_grad()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def save(self, run, step):
        with Checkpointer(run, self.model, self.optimizer) as checkpoints:
            checkpoints.save(step)
        return self

    def restore(self, run, *source, **options):
        with Checkpointer(run, self.model, self.optimizer) as checkpoints:
            checkpoints.restore(*source, **options)
        return self

    def go_on(self, run, start, stop):
        with Checkpointer(run, self.model, self.optimizer) as checkpoints:
            checkpoints.restore()
            self.train(start, stop)
            checkpoints.save(stop)
        return self

    def weights(self):
        return self.model.state_dict()


@pytest.fixture(scope="module")
def unbroken():
    return Job("torch").train(0, 7).weights()


@pytest.mark.parametrize("old", KINDS)
def test_each_adam_goes_on_from_each_other_as_if_unbroken(run, unbroken, old):
    Job(old).train(0, 4).save(run, 4)
    for new, groups in [*((kind, BY_KIND) for kind in KINDS), ("torch", ONE), ("apex", ONE)]:
        assert_same(Job(new, groups, seed=1).restore(run).train(4, 7).weights(), unbroken)


def test_no_stale_count_or_master_comes_back_after_several_changes(run, unbroken):
    kinds = ["engine-masters", "torch", "deepspeed", "apex", "deepspeed-cpu", "torch"]
    for step, kind in enumerate([*kinds, "engine-masters"]):
        job = Job(kind, seed=step).go_on(run, step, step + 1)
    assert_same(job.weights(), unbroken)


@pytest.mark.parametrize("kind", ["apex", "engine", "copied", "lamb"])
def test_a_resume_leaves_counts_and_slots_as_they_were(run, kind):
    old, new = Job(kind).train(0, 4).save(run, 4), Job(kind, seed=1).restore(run)
    assert_same(*(job.train(4, 6).optimizer.state_dict()["state"] for job in (new, old)))
    if kind != "copied":
        assert_same(*(job.optimizer.state_dict()["param_groups"] for job in (new, old)))


def test_groups_that_come_from_one_do_not_share_a_count(run):
    old = Job("lamb", ONE).train(0, 4).save(run, 4).train(4, 7)
    assert_same(Job("lamb", BY_LAYER, seed=1).restore(run).train(4, 7).weights(), old.weights())


@pytest.mark.parametrize("kind", ["apex", "apex-masters", "engine-masters", "deepspeed", "lamb"])
@pytest.mark.parametrize("step", [0, 2])
def test_a_rollback_takes_the_count_back_and_keeps_its_tensor(run, unbroken, kind, step):
    job = Job(kind).train(0, step).save(run, step).train(step, 5)
    count = job.optimizer.param_groups[0]["step"]
    assert_same(job.restore(run).train(step, 7).weights(), unbroken)
    assert isinstance(count, int) or job.optimizer.param_groups[0]["step"] is count


def test_different_counts_need_different_groups(run):
    old = Job("torch", ONE).train(0, 2, without_first_layer=True).train(2, 4).save(run, 4)
    with pytest.raises(CheckpointError, match=r"each group.*0\.weight.*fewer than the 4 steps"):
        Job("apex", ONE).restore(run)
    new = Job("apex", BY_LAYER, seed=1).go_on(run, 4, 6)
    assert_same(new.weights(), old.train(4, 6).weights())
    with pytest.raises(CheckpointError, match="fewer than the 6 steps"):
        Job("engine", ONE).restore(run)
    assert_same(Job("torch", ONE).restore(run).train(6, 8).weights(), old.train(6, 8).weights())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("amsgrad", "apex", "has no amsgrad=True"),
        ("uncorrected", "torch", "has no bias_correction=False"),
        ("lamb", "torch", "FusedLAMB was saved"),
    ],
)
def test_what_computes_otherwise_is_refused(run, old, new, cause):
    Job(old).train(0, 2).save(run, 2)
    with pytest.raises(CheckpointError, match=cause):
        Job(new).restore(run)


@pytest.mark.parametrize("old", ["apex", "apex-masters", "engine-masters"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_resumes_exactly_with_its_masters(run, old, dtype):
    job = Job(old, dtype=dtype).train(0, 4).save(run, 4).train(4, 9)
    expected = {name: tensor.clone() for name, tensor in job.weights().items()}
    assert_same(job.restore(run).train(4, 9).weights(), expected)
    are_alike = "masters" in old and dtype is torch.float16  # apex uses no master for bf16
    for new in ("apex-masters", "engine-masters") if are_alike else [old]:
        assert_same(Job(new, seed=1, dtype=dtype).restore(run).train(4, 9).weights(), expected)


@pytest.mark.parametrize(("old", "new"), [("torch", "apex"), ("engine-masters", "torch")])
def test_moments_take_the_dtype_that_the_new_optimizer_needs(run, old, new):
    saved = Job(old, dtype=torch.bfloat16).train(0, 4).save(run, 4).optimizer.state_dict()["state"]
    job = Job(new, seed=1, dtype=torch.bfloat16).restore(run)
    dtype = torch.float32 if new == "apex" else torch.bfloat16
    for index, state in job.optimizer.state_dict()["state"].items():
        assert_same(state["exp_avg"], saved[index]["exp_avg"].to(dtype))
    job.train(4, 5)


@pytest.mark.parametrize("kind", ["apex-masters", "engine-masters"])
def test_masters_follow_weights_that_are_restored_alone(run, kind):
    old = Job("torch").train(0, 2).save(run, 2)
    job = Job(kind, seed=1).train(0, 1).restore(run, weights_only=True)
    for group in job.optimizer.param_groups:
        group["lr"].zero_()
    assert_same(job.train(1, 2).weights(), old.weights())


def saved_by_torch(job, file):
    state = {"model": job.weights(), "optimizer": job.optimizer.state_dict(), "step": 4}
    torch.save(state, file)
    return file


@pytest.mark.parametrize("old", ["torch", "apex-capturable", "engine-masters", "deepspeed"])
def test_another_tools_checkpoint_is_continued(tmp_path, unbroken, old):
    source = saved_by_torch(Job(old).train(0, 4), tmp_path / "checkpoint.pt")
    for new in ("torch", "apex", "engine-masters", "deepspeed"):
        job = Job(new, seed=1).restore(tmp_path / new, source, resume=True)
        assert_same(job.train(4, 7).weights(), unbroken)


def test_another_tools_lamb_is_not_taken_for_adam(run, tmp_path, unbroken):
    source = saved_by_torch(Job("lamb").train(0, 4), tmp_path / "checkpoint.pt")
    with pytest.raises(CheckpointError, match="grad_averaging"):
        Job("torch").restore(run, source, resume=True)
    job = Job("lamb", seed=1).restore(run, source, resume=True)
    assert_same(job.train(4, 7).weights(), unbroken)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["apex", "engine-masters", "deepspeed"])
def test_read_and_dcp_give_each_parameter_the_count(run, tmp_path, unbroken, kind):
    old = Job(kind, ONE).train(0, 4).save(run, 4)
    for source in (run, saved_by_torch(old, tmp_path / "checkpoint.pt")):
        assert orchestrator.read(source).optimizer_state("0.weight")["step"] == 4
    result = command("consolidate", run, tmp_path / "dcp", "--format", "dcp")
    assert result.exit_code == 0, result.output
    job = Job("torch", ONE, seed=1)
    model, optimizer = get_state_dict(job.model, job.optimizer)
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / "dcp")
    set_state_dict(job.model, job.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    assert_same(job.train(4, 7).weights(), unbroken)


@pytest.mark.parametrize(("old", "new"), [("apex-capturable", "torch"), ("torch", "engine")])
def test_the_count_is_carried_to_another_number_of_ranks(run, unbroken, old, new):
    jobs = [Job(old).train(0, 4) for _ in range(2)]
    on_threads(2, lambda rank: jobs[rank].save(run, 4))
    jobs = [Job(new, ONE, seed=1) for _ in range(3)]
    with pytest.warns(CheckpointWarning, match="number of ranks has changed"):
        assert on_threads(3, lambda rank: jobs[rank].restore(run)) == jobs
    for job in jobs:
        assert_same(job.train(4, 7).weights(), unbroken)


def save_sharded(run, sharding):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    job = Job("engine-masters", wrap=fully_shard if sharding == "fsdp2" else lambda model: model)
    if sharding == "zero":  # one rank then steps nothing of each group
        groups = [{"params": [parameter]} for parameter in job.model.parameters()]
        job.optimizer = ZeroRedundancyOptimizer(groups, fused.ApexAdam, lr=2**-6)
    job.train(0, 4).save(run, 4)


@pytest.mark.parametrize("sharding", ["fsdp2", "zero"])
def test_a_sharded_fused_adam_goes_on_as_torchs(on_ranks, run, unbroken, sharding):
    on_ranks(2, save_sharded, run, sharding)
    with pytest.warns(CheckpointWarning, match="number of ranks has changed"):
        job = Job("torch", seed=1).restore(run)
    assert_same(job.train(4, 7).weights(), unbroken)
