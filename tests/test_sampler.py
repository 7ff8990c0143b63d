"""`ElasticSampler`."""

from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from orchestrator import CheckpointError, ElasticSampler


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


def test_a_rank_knows_its_place(on_ranks):
    shares = on_ranks(2, lambda: next(iter(ElasticSampler(range(9), 5, shuffle=False))))
    assert shares == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"dataset": iter([1])}, "with a length"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"batch_size": 2, "rank": 0, "world_size": 3}, "all ranks together"),
        ({"rank": 1}, "both rank and world_size"),
        ({"start": -1}, "start must be"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(CheckpointError, match=words):
        ElasticSampler(**{"dataset": range(4), "batch_size": 4} | arguments)
