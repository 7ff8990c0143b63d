"""Element types by their safetensors names, and casts between them without torch.

NumPy lacks bfloat16 and float8, so tensor data travels as unsigned integers of the same width.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from orchestrator.errors import CheckpointError

Array = np.ndarray[Any, np.dtype[Any]]


class _Type(NamedTuple):
    torch_name: str
    size: int
    numpy_name: str | None


_TYPES = {
    "BOOL": _Type("bool", 1, "u1"),
    "U8": _Type("uint8", 1, "u1"),
    "U16": _Type("uint16", 2, "u2"),
    "U32": _Type("uint32", 4, "u4"),
    "U64": _Type("uint64", 8, "u8"),
    "I8": _Type("int8", 1, "i1"),
    "I16": _Type("int16", 2, "i2"),
    "I32": _Type("int32", 4, "i4"),
    "I64": _Type("int64", 8, "i8"),
    "F8_E4M3": _Type("float8_e4m3fn", 1, None),
    "F8_E5M2": _Type("float8_e5m2", 1, None),
    "F8_E4M3FNUZ": _Type("float8_e4m3fnuz", 1, None),
    "F8_E5M2FNUZ": _Type("float8_e5m2fnuz", 1, None),
    "F8_E8M0": _Type("float8_e8m0fnu", 1, None),
    # Here an element of these is a byte of packed values, as in torch. It compares as that byte.
    "F4": _Type("float4_e2m1fn_x2", 1, "u1"),
    "F6_E2M3": _Type("float6_e2m3", 1, "u1"),
    "F6_E3M2": _Type("float6_e3m2", 1, "u1"),
    "BF16": _Type("bfloat16", 2, None),
    "F16": _Type("float16", 2, "f2"),
    "F32": _Type("float32", 4, "f4"),
    "F64": _Type("float64", 8, "f8"),
    "C64": _Type("complex64", 8, "c8"),
}
BY_TORCH_NAME = {type_.torch_name: name for name, type_ in _TYPES.items()}
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
CASTABLE = ("BF16", "F16", "F32", "F64")
# The bits of infinity. One less is the largest number, and any more is a NaN.
_INFINITY = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F80 << 16, "F64": 0x7FF << 52}
_NICKNAMES = {
    "bf16": "BF16",
    "fp16": "F16",
    "half": "F16",
    "fp32": "F32",
    "float": "F32",
    "fp64": "F64",
    "double": "F64",
}


def size_of(dtype: str) -> int:
    return _TYPES[dtype].size


def torch_name(dtype: str) -> str:
    return _TYPES[dtype].torch_name


def parse_float_type(value: object) -> str:
    """Return the dtype that a user means by `bf16`, `float32` or `torch.float16`."""
    text = str(value).strip().lower().removeprefix("torch.")
    dtype = _NICKNAMES.get(text) or BY_TORCH_NAME.get(text) or text.upper()
    if dtype not in CASTABLE:
        choices = ", ".join(map(torch_name, CASTABLE))
        raise CheckpointError(f"cannot cast weights to {str(value)!r}; choose from {choices}")
    return dtype


def to_numbers(raw: Array, dtype: str) -> Array:
    """Return the values that `raw` holds, exactly, in a type that NumPy can compute with."""
    if numpy_name := _TYPES[dtype].numpy_name:
        return raw.view(numpy_name)
    if dtype == "BF16":
        return (raw.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return _float8_values(dtype).take(raw)


@cache
def _float8_values(dtype: str) -> Array:
    """Return the value of each of the 256 bit patterns."""
    bits = np.arange(256)
    if dtype == "F8_E8M0":
        return np.array([*np.exp2(bits[:-1] - 127.0), np.nan], np.float32)
    width = int(dtype[6])  # of the mantissa
    has_no_negative_zero = dtype.endswith("UZ")
    bias = 2 ** (6 - width) - 1 + has_no_negative_zero
    exponent, mantissa = np.divmod(bits & 0x7F, 2**width)
    values = (mantissa / 2**width + (exponent > 0)) * np.exp2(np.maximum(exponent, 1) - bias)
    if has_no_negative_zero:
        values[0x80] = np.nan
    elif dtype == "F8_E5M2":
        values[exponent == 31] = np.where(mantissa[exponent == 31], np.nan, np.inf)
    else:
        values[[0x7F, 0xFF]] = np.nan
    return np.array(np.where(bits & 0x80, -values, values), np.float32)


def from_numbers(values: Array, dtype: str) -> Array:
    """Convert `values` to raw elements of a castable `dtype`, rounded as torch rounds."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype == "F64":
            return values.astype(np.float64, copy=False).view(np.uint64)
        single = values.astype(np.float32, copy=False)
        if dtype == "F16":
            return single.astype(np.float16).view(np.uint16)
        bits = single.view(np.uint32)
        if dtype == "F32":
            return bits
        # Round to nearest, ties to even. The carry would turn some NaNs into infinities.
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        return np.where(np.isnan(single), 0x7FC0, rounded).astype(np.uint16)


def round_to(values: Array, dtype: str, name: str, sources: Iterable[str] = ()) -> Array:
    """Convert the values of the tensor `name` to raw elements. Finite values stay finite.

    Masks are filled with the extremes of their type. Those of the types `sources` become the
    extremes of `dtype`, and any other value that is too large is an error.
    """
    raw = from_numbers(values, dtype)
    if _is_finite(raw, dtype):
        return raw
    overflows = np.isfinite(values) & np.isinf(to_numbers(raw, dtype))
    sizes = np.abs(values[overflows])
    if (sizes := sizes[~np.isin(sizes, [_largest(each) for each in sources])]).size:
        wider = "bfloat16 or float32" if sizes.max() <= _largest("BF16") else "float64"
        raise CheckpointError(
            f"{name!r} holds {sizes.max():.6g}, which overflows {torch_name(dtype)}. Export it "
            f"with a wider dtype, such as {wider}."
        )
    return np.subtract(raw, overflows, dtype=raw.dtype)


def non_finite(raw: Array, dtype: str) -> set[str]:
    """Return which of "NaN", "inf" and "-inf" occur among the elements."""
    if _is_finite(raw, dtype) if dtype in CASTABLE else not dtype.startswith(("F8", "C")):
        return set()
    values = to_numbers(raw.reshape(-1), dtype)
    values = values.view(np.float32) if dtype == "C64" else values
    found = {"NaN": np.isnan(values), "inf": np.isposinf(values), "-inf": np.isneginf(values)}
    return {kind for kind, where in found.items() if where.any()}


def _is_finite(raw: Array, dtype: str) -> bool:
    """Test by two maxima of the bits, one for each sign. That is far faster than `isfinite`."""
    infinity, sign = _INFINITY[dtype], 1 << 8 * raw.itemsize - 1
    positive, negative = raw.view(f"i{raw.itemsize}").max(initial=0), raw.max(initial=0)
    return int(positive) < infinity and int(negative) < sign + infinity


def _largest(dtype: str) -> float:
    return float(to_numbers(np.array([_INFINITY[dtype] - 1], f"u{size_of(dtype)}"), dtype)[0])
