"""A later save copies while the ranks meet."""

import gc
import threading
from unittest.mock import patch

import pytest
import torch
from helpers import assert_same, eventually, fill, filled, on_threads, restored_value
from torch import nn

from orchestrator import Checkpointer, CheckpointError, read
from orchestrator.save import copying

pytestmark = pytest.mark.filterwarnings("ignore:.*number of ranks has changed")


def test_a_rank_copies_once_and_before_the_others_have_come(run):
    copies, copy = [], copying.copy_to_host

    def counted(host, live):
        copies.append(threading.current_thread())
        copy(host, live)

    def train(rank):
        model = filled(1)
        with Checkpointer(run, model) as checkpoints:
            checkpoints.save(1).wait()
            fill(model, 2)
            eventually(lambda: rank == 0 or len(copies) > tensors)
            checkpoints.save(2)

    tensors = len(filled(0).state_dict())
    with patch.object(copying, "copy_to_host", counted):
        assert on_threads(2, train) == [None, None]
    assert len(copies) == 2 * tensors and restored_value(run) == (2, 2)


def test_another_ranks_change_overturns_the_copy(run):
    weights = {f"w{n}": torch.full((8,), float(n)) for n in range(4)}

    def train(rank):
        model = nn.ParameterDict({name: each.clone() for name, each in weights.items()})
        with Checkpointer(run, model) as checkpoints:
            checkpoints.save(1)
            for name in weights if rank == 1 else ():  # those that it wrote fall to rank 0
                del model[name]
            checkpoints.save(2)

    assert on_threads(2, train) == [None, None]
    assert read(run).step == 2
    assert_same(dict(read(run)), weights)


def test_a_later_save_still_fails_at_the_call_on_every_rank(run):
    def train(rank):
        with Checkpointer(run, filled(1)) as checkpoints:
            checkpoints.save(1)
            with pytest.raises(CheckpointError, match="same calls in the same order"):
                checkpoints.save(2 + rank)
            checkpoints.save(4)

    assert on_threads(2, train) == [None, None] and restored_value(run) == (4, 1)


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_the_cycle_collector_is_left_as_it_was(run, switch):
    try:
        switch()
        with Checkpointer(run, filled(1)) as checkpoints:
            checkpoints.save(1).wait()
            with pytest.raises(CheckpointError):
                checkpoints.restore(step=7)
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()
