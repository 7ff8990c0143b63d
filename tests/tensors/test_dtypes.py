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
    [("5GB", 5 * 10**9), ("500 MiB", 500 << 20), ("1.5gb", 15 * 10**8), ("2k", 2000), (77, 77)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1GB", "GB", "1,5GB", "5 gigs", "1e9", "5iB"])
def test_bad_sizes(text):
    with pytest.raises(CheckpointError, match="write it like 5GB"):
        parse_size(text)
