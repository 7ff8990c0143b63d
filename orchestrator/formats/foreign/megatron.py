"""Megatron's `torch_dist` checkpoints: DCP under its own keys, and `common.pt` for the rest."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from orchestrator.errors import parsing
from orchestrator.formats.containers.torch_zip import Archives
from orchestrator.formats.foreign import dcp, torch_save, trees
from orchestrator.formats.foreign.naming import plain_model
from orchestrator.formats.source import Source
from orchestrator.storage import Location

_OWN_FILES = (_COMMON, _) = ("common.pt", "metadata.json")
_NO_WEIGHT = re.compile(r"(chained_[0-9]+\.)?(optimizer|rng_state|rerun_state_machine\w*)[./].*")
_SLOT = re.compile(r"(?:chained_[0-9]+\.)?optimizer\.state\.(\w+)\.(.+)")


def recognises(names: Sequence[str]) -> bool:
    return dcp.recognises(names) and any(name in names for name in _OWN_FILES)


def read(folder: Location) -> Source:
    source, archives = dcp.read(folder), Archives()
    if not _has_its_mark(folder):
        return source
    with parsing(folder / _COMMON):
        common = dict(torch_save.load(folder / _COMMON, archives))
    by_name: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, tensor in source.tensors.items():
        if match := _SLOT.fullmatch(key):
            by_name[match[2]][match[1]] = tensor
    # Its groups list parameters by a position on some rank, which says nothing.
    optimizer = {"optimizer": {"state": dict(by_name), "param_groups": []}} if by_name else {}
    weights = {key: t for key, t in source.tensors.items() if not _NO_WEIGHT.fullmatch(key)}
    step = common.get("iteration")

    def verify_reads() -> None:
        source.verify_reads()
        archives.verify_reads()

    def verify_rest() -> None:
        source.verify_rest()
        archives.verify()

    return replace(
        source,
        models={"": plain_model(weights)},
        step=step if type(step) is int else None,
        own_files={*source.own_files, *_OWN_FILES},
        state=trees.lazy(common | optimizer),
        verify_reads=verify_reads,
        verify_rest=verify_rest,
    )


def _has_its_mark(folder: Location) -> bool:
    """Either name alone could be anyone's."""
    mark = folder / "metadata.json"
    return mark.is_file() and b'"sharded_backend"' in mark.read(0, min(mark.size(), 1024))
