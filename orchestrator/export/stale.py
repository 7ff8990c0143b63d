"""Which of a destination's files would load in place of an export's, or change what it loads as."""

import re
from collections.abc import Collection

from orchestrator.libraries.hf_names import ADAPTER_CONFIG, WEIGHTS, set_of, would_override

_PICKLED = re.compile(
    r"(.*/)?((?:diffusion_pytorch|pytorch|adapter)_model)([^/]*)\.bin(\.index.*)?"
)
_FOR_PEOPLE = re.compile(r"(?i).*\.(md|rst)|(.*/)?(readme|license|notice|notes)[^/]*")


def loads_as(path: str) -> str:
    """One name for all the files of a set of weights, however split, in either file format."""
    if match := _PICKLED.fullmatch(path):
        stem = match[2].removeprefix("pytorch_")
        path = f"{match[1] or ''}{stem}{match[3]}.safetensors{match[4] or ''}"
    return set_of(path) or path


def old_weights(present: Collection[str], new: Collection[str]) -> list[str]:
    """Those of the same name, however they are split, and the configs of adapters among them."""
    # Loaders prefer safetensors, so those must also make way for the older format.
    sets, configs = set(map(loads_as, new)), {n for n in new if n.endswith(ADAPTER_CONFIG)}
    return [name for name in present if name in configs or set_of(name) in sets]


def overriding(present: Collection[str], new: Collection[str]) -> list[str]:
    """Small files, which may be the work of someone's hands."""
    left = [name for name in present if name not in new]
    # Beside a processor that stays, templates are that processor's, unless the export has its own.
    keeps_templates = any(name.endswith("processor_config.json") for name in left) and not any(
        "chat_template" in name or name.endswith("processor_config.json") for name in new
    )
    # An adapter with weights has refused the export by now, but a config alone would fail a load.
    lone = ADAPTER_CONFIG if WEIGHTS in map(loads_as, new) else None
    found = (name for name in left if would_override(name, new) or name == lone)
    return [name for name in found if not (keeps_templates and "chat_template" in name)]


def is_for_people(name: str) -> bool:
    """No loader reads it, so the destination's own is never replaced."""
    return bool(_FOR_PEOPLE.fullmatch(name))
