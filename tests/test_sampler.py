"""`ElasticSampler`."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from orchestrator import Checkpointer, CheckpointError, ElasticSampler


def global_batches(samples, batch_size, ranks, steps, **options):
    samplers = [
        ElasticSampler(range(samples), batch_size, rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]
    return [[i for own in step for i in own] for step in islice(zip(*samplers, strict=True), steps)]


@given(st.integers(1, 40), st.integers(8, 30), st.integers(1, 8), st.integers(0, 9), st.booleans())
def test_a_step_has_the_same_batch_at_any_world_size(samples, batch_size, ranks, start, shuffle):
    alone = global_batches(samples, batch_size, 1, 12, shuffle=shuffle)
    resumed = global_batches(samples, batch_size, ranks, 12 - start, shuffle=shuffle, start=start)
    assert resumed == alone[start:]
    stream = [index for batch in alone for index in batch]
    for at in range(0, len(stream) - samples + 1, samples):
        assert Counter(stream[at : at + samples]) == Counter(range(samples))


def test_epochs_and_seeds_differ_and_the_order_never_changes():
    first, second = global_batches(10, 10, 1, 2)
    assert first != second and first != global_batches(10, 10, 1, 1, seed=1)[0]
    assert first == [
        6,
        1,
        0,
        5,
        3,
        8,
        7,
        9,
        2,
        4,
    ]  # or runs would change their data with an upgrade


def test_a_loader_may_read_ahead():
    sampler = ElasticSampler(range(10), 4, start=2, stop=9)
    loader = DataLoader(range(10), batch_sampler=sampler, num_workers=2, prefetch_factor=3)
    assert len(loader) == 7
    assert [batch.tolist() for batch in loader] == global_batches(10, 4, 1, 9)[2:]


class Augmented:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + torch.rand(()) + random.random() + np.random.rand()


def drawn(run, last, prepare=lambda loader: loader, kind=DataLoader, **options):
    """By step: the batch, and what dropout would draw."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    with Checkpointer(run, torch.nn.Module()) as checkpoints:
        done, seen = checkpoints.restore(), {}
        sampler = ElasticSampler(Augmented(), 4, start=done, stop=last)
        loader = prepare(kind(Augmented(), batch_sampler=sampler, **options))
        assert len(loader) == last - done
        for step, batch in enumerate(loader, done + 1):
            seen[step] = (batch.tolist(), torch.rand(()).item())
        checkpoints.save(last)
    return seen


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"generator": torch.Generator()}])
def test_dropout_and_augmentation_are_those_of_an_unbroken_run(run, kind, options):
    resumed = drawn(run, 3, kind=kind, **options) | drawn(run, 6, kind=kind, **options)
    assert resumed == drawn(run.with_name("unbroken"), 6, kind=kind, **options)
    noise = [value % 1 for batch, _ in resumed.values() for value in batch]
    assert len(set(noise)) == len(noise)


def under_accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.state import AcceleratorState, GradientState

    def batches(workers=0, **settings):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**settings))
        sampler, before = ElasticSampler(range(9), 5, start=1, stop=4), torch.get_rng_state()
        try:
            loader = DataLoader(range(9), batch_sampler=sampler, num_workers=workers)
            loader = accelerator.prepare(loader)
            seen = [batch.tolist() for batch in loader]
            return seen, len(loader), before.equal(torch.get_rng_state())
        except CheckpointError as error:
            return str(error)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()

    stateful = batches(use_stateful_dataloader=True)
    return batches(), batches(1), batches(even_batches=False), stateful


def test_a_prepared_loader_gives_each_steps_whole_batch(on_ranks):
    for rank, results in enumerate(on_ranks(2, under_accelerate)):
        own = [*ElasticSampler(range(9), 5, start=1, stop=4, rank=rank, world_size=2)]
        assert [*results] == [(own, 3, True)] * 4


def test_a_rank_knows_its_place(on_ranks):
    shares = on_ranks(2, lambda: next(iter(ElasticSampler(range(9), 5, shuffle=False))))
    assert shares == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"dataset": iter([1])}, "that has a length"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 2, "rank": 0, "world_size": 3}, "the global batch size"),
        ({"rank": 1}, "both rank and world_size"),
        ({"start": -1}, "start must be"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(CheckpointError, match=words):
        ElasticSampler(**{"dataset": range(4), "batch_size": 4} | arguments)
