"""What engines and formats both say of a tensor."""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple

from orchestrator import dtypes, limits
from orchestrator.regions import Shape

# What a tensor is.
TRAINABLE, FROZEN, BUFFER = "trainable", "frozen", "buffer"
MOMENT = "moment"  # optimizer state with one value for each element of its parameter
STATISTIC = "statistic"  # any other optimizer tensor, such as Adam's step
NUMBER = "number"  # optimizer state that was a Python number
_ROLES = (TRAINABLE, FROZEN, BUFFER, MOMENT, STATISTIC, NUMBER)


class Info(NamedTuple):
    key: str  # `model/layer.weight`, or `optimizer/model/layer.weight/exp_avg`
    role: str
    dtype: str
    shape: Shape
    live_dtype: str  # differs from `dtype` where fp32 masters stand behind half-precision weights
    aliases: tuple[str, ...] = ()
    # The file and the name under which an adapter holds these very bytes, in place of the shards.
    in_adapter: tuple[str, ...] = ()

    @property
    def component(self) -> str:
        return self.key.partition("/")[0]

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]

    @classmethod
    def from_row(cls, row: list[Any]) -> "Info":
        key, role, dtype, shape, live_dtype, aliases, in_adapter = row
        dtypes.size_of(dtype), dtypes.size_of(live_dtype), _ROLES.index(role)  # each must be known
        if not all(isinstance(name, str) for name in (key, *aliases, *in_adapter)):
            raise TypeError("a tensor's name is not text")
        return cls(
            key, role, dtype, limits.shape(shape), live_dtype, tuple(aliases), tuple(in_adapter)
        )


class ParameterCount(NamedTuple):
    total: int
    trainable: int


def count(tensors: Iterable[tuple[str, Shape]]) -> ParameterCount:
    """Count the parameters among (role, shape) pairs."""
    sizes: Counter[str] = Counter()
    for role, shape in tensors:
        sizes[role] += prod(shape)
    return ParameterCount(sizes[TRAINABLE] + sizes[FROZEN], sizes[TRAINABLE])
