"""megatron-core trains only on a GPU. Its layers are built here, and given values by position."""

import warnings
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from helpers import assert_same, consolidate, exported

import orchestrator
from orchestrator import Checkpointer

pytestmark = pytest.mark.slow

HEAD = "output_layer.weight"


def gpt(tensor_size, stages, experts_size):
    """With `use_cpu_initialization`, each rank cuts its slice from the same whole weight."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    sizes = {
        "tensor_model_parallel_size": tensor_size,
        "pipeline_model_parallel_size": stages,
        "expert_model_parallel_size": experts_size or 1,
    }
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)
    config = TransformerConfig(
        **sizes,
        num_layers=2,
        hidden_size=16,
        num_attention_heads=4,
        gated_linear_unit=True,
        add_bias_linear=False,
        num_moe_experts=experts_size and 4,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=experts_size and 4),
        vocab_size=24,
        max_sequence_length=8,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )


def shards_with_their_values(model):
    """Each shard, and what it holds if an element's value is its position in Megatron's whole."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    apply_factories(state := model.sharded_state_dict())
    for shard in (each for each in nested_values(state) if isinstance(each, ShardedTensor)):
        whole = torch.arange(torch.Size(shard.global_shape).numel()) + sum(shard.key.encode())
        yield shard.data, whole.view(shard.global_shape)[shard.global_slice()].float()


@torch.no_grad()
def save(run, *shape):
    for data, values in shards_with_their_values(model := gpt(*shape)):
        data.copy_(values)
    with Checkpointer(run, model) as checkpoints:
        checkpoints.save(1, export=run.parent / "export")


def restore(run, *shape, source=None):
    with Checkpointer(run, model := gpt(*shape)) as checkpoints:
        with warnings.catch_warnings(action="ignore"):
            checkpoints.restore(source)
    for data, values in shards_with_their_values(model):
        assert_same(data.detach(), values)
    return {name: tensor.detach() for name, tensor in model.named_parameters()}


@pytest.mark.parametrize(
    ("saved", "resumed", "whole"),
    [((2, 2, None), (4, 1, None), (1, 1, None)), ((1, 2, 2), (1, 1, 4), (1, 1, 1))],
)
def test_it_resumes_at_other_sizes_and_exports_whole(on_ranks, run, saved, resumed, whole):
    on_ranks(4, save, run, *saved)
    on_ranks(4, restore, run, *resumed)
    assert_same(exported(run.parent / "export"), on_ranks(1, restore, run, *whole)[0])


def save_with_megatron(folder):
    """The optimizer, which needs a GPU, is stood in for by tensors under its two kinds of key."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    with torch.no_grad():
        for data, values in shards_with_their_values(model := gpt(2, 1, 2)):
            data.copy_(values)
    state, rank = model.sharded_state_dict(), torch.distributed.get_rank()
    flat = (
        "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.float32).bucket_idx_0.param"
    )
    optimizer = {
        "flat": ShardedTensor.from_rank_offsets(flat, torch.ones(5), (0, rank, 4)),
        "moment": replace(state[HEAD], key=f"optimizer.state.exp_avg.{HEAD}"),
    }
    with patch("torch.cuda.synchronize"), patch("torch.cuda.current_device", lambda: "cpu"):
        dist_checkpointing.save({"model": state, "optimizer": optimizer, "iteration": 7}, folder)


def test_megatrons_own_checkpoint(on_ranks, run, tmp_path):
    (folder := tmp_path / "theirs/iter_0000007").mkdir(parents=True)
    on_ranks(4, save_with_megatron, str(folder))
    (folder.parent / "latest_checkpointed_iteration.txt").write_text("7")
    on_ranks(2, restore, run, 1, 2, 1, source=folder.parent)
    consolidate(folder.parent, tmp_path / "out")
    weights = orchestrator.read(folder.parent)
    assert exported(tmp_path / "out").keys() == weights.keys()
    assert not any("optimizer" in name for name in weights)
    assert_same(weights.optimizer_state(HEAD), {"exp_avg": weights[HEAD]})
    assert weights.step == 7
