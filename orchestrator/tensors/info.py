"""What engines and formats both say of a tensor."""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from orchestrator.tensors.dtypes import CASTABLE
from orchestrator.tensors.regions import Shape

# What a tensor is.
TRAINABLE, FROZEN, BUFFER = "trainable", "frozen", "buffer"
MOMENT = "moment"  # optimizer state with one value for each element of its parameter
STATISTIC = "statistic"  # any other optimizer tensor, such as Adam's step
NUMBER = "number"  # optimizer state that was a Python number
SHARDED = "sharded"  # within the state dict of an entry of `state=`, or of an optimizer
WEIGHT_ROLES = (TRAINABLE, FROZEN, BUFFER)
ROLES = (*WEIGHT_ROLES, MOMENT, STATISTIC, NUMBER, SHARDED)

# In a weight's name: what follows is a part that only the model that saved it can make sense of.
PART = "::"


class TensorInfo(NamedTuple):
    key: str  # `model/layer.weight`, or `optimizer/model/layer.weight/exp_avg`
    role: str
    dtype: str
    shape: Shape
    live_dtype: str  # differs from `dtype` where fp32 masters stand behind half-precision weights
    aliases: tuple[str, ...] = ()
    # The file and the name under which an adapter holds these very bytes, in place of the shards.
    in_adapter: tuple[str, ...] = ()
    # Whether the model's `state_dict()` made it, so that only its `load_state_dict()` can take it.
    is_derived: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @property
    def may_differ_by_rank(self) -> bool:
        """Whether replicas of this tensor may differ, in which case each rank's is saved."""
        return self.role in (MOMENT, STATISTIC, NUMBER) or (self.is_derived and self.role == BUFFER)

    @property
    def may_drift(self) -> bool:
        """Whether rounding may move its replicas apart. A single number may be a count of steps."""
        is_float = self.dtype in CASTABLE
        return is_float and (self.role in (TRAINABLE, FROZEN, MOMENT) or prod(self.shape) > 1)

    @property
    def component(self) -> str:
        return self.key.partition("/")[0]

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]


class ParameterCount(NamedTuple):
    total: int
    trainable: int


def count(tensors: Iterable[tuple[str, Shape]]) -> ParameterCount:
    """Count the parameters among (role, shape) pairs."""
    sizes: Counter[str] = Counter()
    for role, shape in tensors:
        sizes[role] += prod(shape)
    return ParameterCount(sizes[TRAINABLE] + sizes[FROZEN], sizes[TRAINABLE])
