"""Large blocks of memory, and how much this process may still take within its cgroups."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For each version of cgroups: its folder, the files of the limit and the usage, and the prefix of
# the keys in `memory.stat` that count the groups below too.
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_VERSION_2 = "", "memory.max", "memory.current", ""


def private_memory(size: int) -> mmap.mmap:
    """Map page-aligned memory. It gets huge pages, which makes the first copy into it faster."""
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(OSError):  # the kernel has none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def total_and_free(root: Path = Path("/")) -> tuple[int, int]:
    machine = psutil.virtual_memory()
    totals, frees = zip((machine.total, machine.available), *_limits(root), strict=True)
    return min(totals), min(frees)


def _limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield the limit and the free bytes of each cgroup above this process. Slurm nests them."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, prefix = _VERSION_1 if controllers else _VERSION_2
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # a container hides it, or its limit is "max"
                limit, used = (int((folder / n).read_text()) for n in (limit_file, usage_file))
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = (int(stat[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
                yield limit, limit - used + sum(cache)
