"""Region arithmetic and piece reading, against NumPy slicing."""

from itertools import pairwise, product
from math import prod
from unittest.mock import patch

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.tensors import pieces
from orchestrator.tensors.derived import Part
from orchestrator.tensors.pieces import Piece, StoredTensor, read_raw
from orchestrator.tensors.regions import Box, Span, boxes_of, chunks_of, overlap, tiling_error

shapes = st.lists(st.integers(0, 5), max_size=4).map(tuple)


def ranges(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2).map(sorted)


def boxes(shape):
    return st.tuples(*map(ranges, shape)).map(
        lambda ends: Box(tuple(a for a, _ in ends), tuple(b - a for a, b in ends))
    )


def spans(shape):
    return ranges(prod(shape)).map(lambda ends: Span(*ends))


@st.composite
def tilings(draw, shape):
    def cuts(length):
        return list(
            pairwise(sorted([0, length, *draw(st.lists(st.integers(0, length), max_size=3))]))
        )

    if draw(st.booleans()):
        return [Span(*ends) for ends in cuts(prod(shape))]
    cells = product(*map(cuts, shape))
    return [Box(tuple(a for a, _ in cell), tuple(b - a for a, b in cell)) for cell in cells]


def numbered(shape):
    return np.arange(prod(shape), dtype=np.uint32).reshape(shape)


def take(array, region):
    if isinstance(region, Span):
        return array.reshape(-1)[region.start : region.stop]
    return array[(*(slice(at, at + size) for at, size in zip(*region, strict=True)), ...)]


def piece_of(values, column_major=False):
    data = values.tobytes("F" if column_major else "C")

    def read(offset, out):
        out[:] = data[offset : offset + len(out)]

    strides = tuple(prod(values.shape[:dim]) for dim in range(values.ndim))
    return Piece(read, strides if column_major else None)


@given(shapes, st.data())
def test_a_span_becomes_boxes_of_the_same_elements_in_order(shape, data):
    span, array = data.draw(spans(shape)), numbered(shape)
    found = []
    for box, position in boxes_of(span, shape):
        assert position == len(found)
        found += take(array, box).ravel().tolist()
    assert found == take(array, span).tolist()


@given(shapes, st.data())
def test_overlap_is_the_common_elements(shape, data):
    first, second, array = data.draw(boxes(shape)), data.draw(boxes(shape)), numbered(shape)
    common = overlap(first, second)
    expected = np.intersect1d(take(array, first), take(array, second)).tolist()
    assert ([] if common is None else take(array, common).ravel().tolist()) == expected


@given(shapes, st.integers(1, 30), st.data())
def test_chunks_are_small_and_keep_row_order(shape, limit, data):
    box, array = data.draw(boxes(shape)), numbered(shape)
    chunks = [take(array, chunk).ravel().tolist() for chunk in chunks_of(box, limit)]
    assert all(0 < len(chunk) <= limit for chunk in chunks)
    assert [n for chunk in chunks for n in chunk] == take(array, box).ravel().tolist()


@given(shapes, st.data())
def test_a_tiling_passes_exactly_when_each_element_is_covered_once(shape, data):
    regions = data.draw(tilings(shape))
    regions = regions[data.draw(st.integers(0, 1)) :]
    regions += data.draw(st.lists(boxes(shape) | spans(shape), max_size=2))
    cover = np.zeros(shape, int)
    for region in regions:
        take(cover, region)[...] += 1
    assert (tiling_error(shape, regions) is None) == bool((cover == 1).all())


def test_a_gap_is_not_hidden_by_an_overlap_of_the_same_size():
    assert "overlap at element [2]" in tiling_error((6,), [Span(0, 3), Span(2, 5)])
    assert "no piece covers element [0, 2]" in tiling_error((2, 3), [Box((0, 0), (2, 2))])
    assert "outside" in tiling_error((2, 3), [Box((1, 0), (2, 3))])


@given(shapes, st.sampled_from([4, 24, 1 << 20]), st.booleans(), st.data())
def test_any_box_reads_back_from_any_tiling(shape, chunk_bytes, column_major, data):
    array, wanted = numbered(shape), data.draw(boxes(shape))
    held = [
        (region, piece_of(take(array, region), column_major and isinstance(region, Box)))
        for region in data.draw(tilings(shape))
    ]
    with patch.object(pieces, "CHUNK_BYTES", chunk_bytes):
        actual = read_raw(StoredTensor.of("x", "U32", shape, held), wanted)
    np.testing.assert_array_equal(actual, take(array, wanted), strict=True)


@given(st.permutations([0, 2, 3]), st.data())
def test_a_part_is_a_slice_then_a_transpose(dims, data):
    array = numbered((3, 4, 2, 5))
    part = Part(
        StoredTensor.whole("x", "U32", array.shape, piece_of(array)),
        Box((1, 2, 0, 1), (2, 1, 2, 4)),
        tuple(dims),
    )
    expected = array[1:3, 2:3, :, 1:].transpose(*dims, 1)[..., 0]
    wanted = data.draw(boxes(part.shape))
    np.testing.assert_array_equal(read_raw(part, wanted), take(expected, wanted), strict=True)
