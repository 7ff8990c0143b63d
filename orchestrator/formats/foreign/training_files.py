"""What the Trainer, Accelerate and Lightning's Fabric keep in files beside the weights."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from orchestrator.errors import DamageError, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.torch_zip import Archives
from orchestrator.formats.foreign import dcp, torch_save
from orchestrator.formats.foreign.naming import visible_names
from orchestrator.formats.source import Source
from orchestrator.storage import Location

_STATE = re.compile(
    r"((?:optimizer|scheduler|scaler|sampler|dl_state_dict|custom_checkpoint)(?:_[0-9]+)?|meta)"
    r"\.(?:pt|bin|pkl)"
)
_SHARDED_OPTIMIZER = re.compile(r"optimizer_[0-9]+")
_RANDOM = re.compile(r"rng_state(?:_([0-9]{1,8}))?\.pth|random_states_([0-9]{1,8})\.pkl")
TRAINER_STATE = "trainer_state.json"


def with_training_files(source: Source, folder: Location) -> Source:
    """Nothing is opened until it is asked for."""
    archives, checks = Archives(), [source.verify_reads]
    state: dict[str, Callable[[], Any]] = {}
    random: dict[int, Location] = {}

    def read_sharded(place: Location) -> Any:
        checks.append((inner := dcp.read(place)).verify_reads)
        return {name: read() for name, read in inner.state.items()}

    for name in visible_names(folder):
        if match := _STATE.fullmatch(name):
            state[match[1]] = cache(partial(torch_save.load, folder / name, archives))
        elif _SHARDED_OPTIMIZER.fullmatch(name):
            state[name] = cache(partial(read_sharded, folder / name))
        elif match := _RANDOM.fullmatch(name):
            random[int(match[1] or match[2] or 0)] = folder / name
        elif name == TRAINER_STATE:
            state["trainer_state"] = partial(_read_json, folder / name)

    def read_random(rank: int) -> Any:
        if rank not in random:
            raise DamageError(f"{folder} lacks the random state of rank {rank}")
        return torch_save.load(random[rank], archives)

    def verify_reads() -> None:
        for check in (*checks, archives.verify_reads):
            check()

    ranks = min(max(random, default=-1) + 1, limits.TENSORS)
    return replace(
        source,
        state={**state, **source.state},
        random_states=source.random_states or [partial(read_random, r) for r in range(ranks)],
        verify_reads=verify_reads,
    )


def _read_json(file: Location) -> Any:
    with parsing(file):
        return limits.parse_json(limits.read_small(file))
