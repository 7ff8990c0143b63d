"""Our casts, against torch's."""

import numpy as np
import pytest
import torch
from helpers import assert_same

from orchestrator.errors import CheckpointError
from orchestrator.tensors import dtypes
from orchestrator.tensors.devices import raw_array, torch_dtype
from orchestrator.util.units import parse_size


def some_of(dtype):
    """Every bit pattern of a narrow type; random ones and the rounding ties of a wide one."""
    size = dtypes.size_of(dtype)
    if size <= 2:
        bits = np.arange(1 << 8 * size).astype(f"u{size}")
    else:
        bits = np.random.default_rng(0).integers(0, 1 << 8 * size, 100_000, f"u{size}")
        bits = np.concatenate([bits, (np.arange(1 << 16) << 16 | 0x8000).astype(bits.dtype)])
    return torch.from_numpy(bits.view(f"i{size}")).view(torch_dtype(dtype))


@pytest.mark.parametrize(
    "source", [*dtypes.CASTABLE, "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"]
)
@pytest.mark.parametrize("target", dtypes.CASTABLE)
def test_casts_round_as_torch_does(source, target):
    values = some_of(source)
    raw = dtypes.from_numbers(dtypes.to_numbers(raw_array(values), source), target)
    actual = torch.from_numpy(raw.view(f"i{raw.itemsize}")).view(torch_dtype(target))
    assert_same(actual, values.to(torch_dtype(target)))


@pytest.mark.parametrize(
    "spelling", ["bf16", "BF16", " bfloat16", "torch.bfloat16", torch.bfloat16]
)
def test_dtype_spellings(spelling):
    assert dtypes.parse_float_type(spelling) == "BF16"


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("5GB", 5 * 10**9),
        ("500 MiB", 500 << 20),
        ("1.5gb", 15 * 10**8),
        ("2k", 2000),
        (77, 77),
        (np.int64(77), 77),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1GB", "GB", "1,5GB", "5 gigs", "1e9", "5iB"])
def test_bad_sizes(text):
    with pytest.raises(CheckpointError, match="write it like 5GB"):
        parse_size(text)


@pytest.mark.parametrize("dtype", [*dtypes.CASTABLE, "F8_E4M3", "F8_E5M2"])
def test_values_that_are_not_finite_are_told_apart_as_torch_does(dtype):
    limit = torch.finfo(torch_dtype(dtype))
    for value in (limit.max, limit.min, -0.0, np.inf, -np.inf, np.nan, -np.nan):
        values = torch.tensor([1, value, -1], dtype=torch.float64).to(torch_dtype(dtype))
        tests = {"NaN": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
        expected = {kind for kind, test in tests.items() if test(values.double()).any()}
        assert dtypes.non_finite(raw_array(values), dtype) == expected
