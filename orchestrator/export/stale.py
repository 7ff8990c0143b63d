"""Which of a destination's files would load in place of an export's, or change what it loads as."""

import re
from collections.abc import Collection

from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHTS,
    set_of,
    would_override,
)

_FOR_PEOPLE = re.compile(r"(?i).*\.(md|rst)|(.*/)?(readme|license|notice|notes)[^/]*")


def old_weights(present: Collection[str], new: Collection[str]) -> list[str]:
    """Those of the same name, however they are split, and any earlier adapter."""
    # Loaders prefer safetensors, so those must also make way for the older format.
    sets = {set_of(re.sub(r"\bpytorch_model\.bin", WEIGHTS, name)) for name in new} - {None}
    adapters = {ADAPTER_CONFIG, ADAPTER_WEIGHTS, *(n for n in new if n.endswith(ADAPTER_CONFIG))}
    return [name for name in present if name in adapters or set_of(name) in sets]


def overriding(present: Collection[str], new: Collection[str]) -> list[str]:
    """Small files, which may be the work of someone's hands."""
    left = [name for name in present if name not in new]
    # Beside a processor that stays, templates are that processor's, unless the export has its own.
    keeps_templates = any(name.endswith("processor_config.json") for name in left) and not any(
        "chat_template" in name or name.endswith("processor_config.json") for name in new
    )
    found = (name for name in left if would_override(name, new))
    return [name for name in found if not (keeps_templates and "chat_template" in name)]


def is_only_an_adapter(new: Collection[str]) -> bool:
    return any(name.endswith(ADAPTER_CONFIG) for name in new) and WEIGHTS not in map(set_of, new)


def is_for_people(name: str) -> bool:
    """No loader reads it, so the destination's own is never replaced."""
    return bool(_FOR_PEOPLE.fullmatch(name))
