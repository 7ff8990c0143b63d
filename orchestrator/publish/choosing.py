"""What the ranks tell each other of a version, and the choice between a full one and a patch."""

from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.control.dag import Decision, DecisionContext
from orchestrator.formats.ours.manifest import Published
from orchestrator.formats.ours.shard import FileDigest
from orchestrator.formats.published.chain import MOST_PATCHES
from orchestrator.save.reports import Collected, Written, collect
from orchestrator.tensors.dtypes import CASTABLE
from orchestrator.tensors.info import TensorInfo

# As shares of a full version.
_ALL_PATCHES = 7 / 8  # since the last one. The rest is left for what a newcomer reads besides.
_PATCH_BESIDE = 1 / 32  # a full one, which spares followers its download


class Base(NamedTuple):
    """The last version that this job has committed."""

    name: str
    sequence: int
    patches: int  # since the last full version
    size: int  # of those, and of the manifests


class Begun(NamedTuple):
    generation: int
    sequence: int
    publisher: str
    base: Base | None  # None if the version has to be a full one


class Narrowing(NamedTuple):
    """How to turn the weights that training holds into those that the export needs."""

    dtype: str | None
    uncast: frozenset[str] = frozenset()  # the names whose bits the export needs as they are
    ignored: frozenset[str] = frozenset()
    is_adapter: bool = False  # which lies wholly in the small files

    def apply(self, info: TensorInfo) -> TensorInfo | None:
        if self.is_adapter or self.ignored.issuperset(info.names):
            return None
        if info.dtype not in CASTABLE or not self.uncast.isdisjoint(info.names):
            return info
        dtype = self.dtype or info.live_dtype
        return info._replace(dtype=dtype, live_dtype=dtype)


class Compared(NamedTuple):
    """One rank's report of its files."""

    written: Written
    begun: Begun
    dtype: str | None
    sizes: dict[str, int]
    patches: dict[str, FileDigest]
    replaced: list[str]


class Choice(NamedTuple):
    is_full: bool
    has_patches: bool
    # For rank 0 alone.
    published: Published | None = None
    ranks: Collected | None = None


def choose(reports: Mapping[int, Compared], context: DecisionContext) -> Decision[Choice]:
    """Check that replicas agree, and choose by size what is to be written."""
    collected = collect({rank: own.written for rank, own in reports.items()}, context).for_rank(0)
    sizes = {name: size for own in reports.values() for name, size in own.sizes.items()}
    patches = {name: file for own in reports.values() for name, file in own.patches.items()}
    replaced = sorted(name for own in reports.values() for name in own.replaced)
    full, base = sum(sizes.values()), reports[0].begun.base
    patch = sum(file.size for file in patches.values()) + sum(sizes[name] for name in replaced)
    is_full = not base or base.patches >= MOST_PATCHES or base.size + patch > _ALL_PATCHES * full
    if base and (not is_full or patch <= _PATCH_BESIDE * full):
        published = Published(reports[0].dtype, is_full, base.name, patches, replaced)
    else:
        published = Published(reports[0].dtype, True, None, {}, [])
    common = Choice(is_full, bool(published.base))
    return Decision(common, {0: common._replace(published=published, ranks=collected)})
