"""The position in the data, and other state of a rank's own, at another world size."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import Box, on_threads
from torch import nn
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from orchestrator import Checkpointer, CheckpointError, ElasticSampler

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*number of ranks has changed", "ignore:This DataLoader will create"
)
DATA = range(50)


def loaders(ranks, batch, kind=DistributedSampler, shuffle=True, seed=0, **options):
    samplers = [kind(DATA, ranks, rank, shuffle, seed) for rank in range(ranks)]
    if ranks > 1:  # a worker that was forked on a pool's thread fails as it exits
        options.pop("num_workers", None)
    if options.pop("is_batched_by_hand", False):
        return [
            StatefulDataLoader(DATA, batch_sampler=BatchSampler(s, batch, False)) for s in samplers
        ]
    return [StatefulDataLoader(DATA, batch, sampler=sampler, **options) for sampler in samplers]


def on_each(run, values, call):
    def job(rank):
        with Checkpointer(run, nn.Module(), state={"data": values[rank]}) as checkpoints:
            call(checkpoints)

    for error in filter(None, on_threads(len(values), job) if values[1:] else [job(0)]):
        raise error


def save(run, values):
    on_each(run, values, lambda checkpoints: checkpoints.save(1))


def restore(run, values, **options):
    on_each(run, values, lambda checkpoints: checkpoints.restore(**options))
    return values


def taken(loaders, steps=None):
    """The samples in the order in which the sampler dealt them out."""
    own = [[i for b in islice(each, steps) for i in np.ravel(b).tolist()] for each in loaders]
    return [sample for turn in zip(*own, strict=True) for sample in turn]


def order(epoch, shuffle=True):
    sampler = DistributedSampler(DATA, 1, 0, shuffle)
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.mark.parametrize(
    ("before", "after", "options"),
    [
        ((2, 2), (1, 4), {"shuffle": False}),
        ((2, 2), (2, 2), {}),
        ((1, 4), (2, 5), {}),
        ((2, 2), (3, 3), {"kind": StatefulDistributedSampler}),
        ((4, 1), (2, None), {}),
        ((2, 2), (1, 3), {"is_batched_by_hand": True}),
        ((2, 2), (1, 5), {"drop_last": True}),
        ((1, 4), (1, 5), {"num_workers": 2, "snapshot_every_n_steps": 2}),
        ((2, 2), (1, 5), {"num_workers": 1, "kind": StatefulDistributedSampler}),
    ],
)
def test_a_loader_goes_on_where_all_ranks_together_were(run, before, after, options):
    old = loaders(*before, **options)
    for each in old:
        (each.batch_sampler or each).sampler.set_epoch(3)
    seen = taken(old, 3)
    save(run, old)
    new = restore(run, loaders(*after, **options))
    seen += taken(new, 1)
    save(run, new)
    seen += taken(restore(run, loaders(*after, **options)))
    count = 47 if options.get("drop_last") else 50
    assert seen[:50] == order(3, options.get("shuffle", True))[:count]


@pytest.mark.parametrize("steps", [7, None], ids=["at the last batch", "after the loop"])
def test_the_end_of_an_epoch_is_that_at_any_size(run, steps):
    taken(old := loaders(2, 4), steps)
    save(run, old)
    new = restore(run, loaders(3, 4))
    if steps:
        assert taken(new) == []
    for each in new:
        each.sampler.set_epoch(1)
    assert taken(new)[:50] == order(1)


def test_a_loader_with_an_elastic_sampler_keeps_its_step(run):
    def build(ranks):
        samplers = (ElasticSampler(DATA, 6, rank=r, world_size=ranks) for r in range(ranks))
        return [StatefulDataLoader(DATA, batch_sampler=sampler) for sampler in samplers]

    taken(old := build(2), 3)
    save(run, old)
    assert sorted(taken(restore(run, build(3)), 1)) == sorted(taken(build(1), 4)[18:])


@pytest.mark.parametrize(
    ("ranks", "seed", "reason"), [(5, 0, "cannot share evenly"), (2, 1, "another order")]
)
def test_a_position_that_cannot_be_converted_exactly_is_refused(run, ranks, seed, reason):
    taken(old := loaders(2, 2), 3)
    save(run, old)
    with pytest.raises(CheckpointError, match=rf"state\['data'\].*{reason}.*skip=\['data'\]"):
        restore(run, loaders(ranks, 2, seed=seed))


class Stream(Box, IterableDataset):
    def __iter__(self):
        yield from range(self.value, 9)


@pytest.mark.parametrize(
    ("ranks", "make"),
    [
        (1, lambda rank: Stream(3)),
        (3, lambda rank: Stream(3)),
        (3, Box),
        (1, lambda rank: StatefulDataLoader(DATA, shuffle=True)),
        (3, lambda rank: {"inner": StatefulDataLoader(DATA).state_dict()}),
    ],
)
def test_any_other_state_of_a_rank_is_refused(run, ranks, make):
    save(run, [make(rank) for rank in range(ranks)])
    restore(run, [make(rank) for rank in range(ranks)])
    with pytest.raises(CheckpointError, match=r"state\['data'\].*skip=\['data'\]"):
        restore(run, [make(0), make(1)])
    restore(run, [make(0), make(1)], skip=["data"])


def test_an_object_may_reshard_itself(run):
    class Files(Box):
        def reshard_state_dict(self, states):
            return [name for state in states for name in state][self.value :: 2]

    save(run, [Files(["a"]), Files(["b", "c"]), Files(["a"])])
    assert [each.value for each in restore(run, [Files(0), Files(1)])] == [["a", "c"], ["b", "a"]]


def test_at_another_size_no_stream_is_replayed_and_ranks_differ_as_their_seeds_do(run):
    def draws(seed, is_resumed=True):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        if is_resumed:
            restore(run, [Box()])
        return random.random(), np.random.rand(), torch.rand(()).item()

    save(run, [Box(), Box()])
    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1), *draws(0, False), *draws(1, False)}) == 12
