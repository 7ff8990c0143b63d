"""Another tool's values, read and made like the live ones."""

from collections import Counter
from typing import Any

from orchestrator.errors import CheckpointError
from orchestrator.formats.containers.values import Opaque
from orchestrator.formats.foreign import trees
from orchestrator.tensors.devices import load
from orchestrator.tensors.regions import Box


def loaded(name: str, saved: Any, live: Any = None) -> Any:
    """With its tensors read. From `live` come the keys that DCP has turned into text, and code."""
    if isinstance(saved, Opaque):
        if callable(live):
            return live
        raise CheckpointError(
            f"the source's {name!r} holds {saved.class_name}, which cannot be taken over: no code "
            "from a checkpoint is run"
        )
    if isinstance(saved, dict):
        live = live if isinstance(live, dict) else {}
        keys = {str(key): key for key in live}
        entries = {keys.get(key, key): value for key, value in saved.items()}
        entries = {key: loaded(name, value, live.get(key)) for key, value in entries.items()}
        is_counter = isinstance(live, Counter) or isinstance(saved, Counter)
        return Counter(entries) if is_counter else {**live, **entries}
    if isinstance(saved, list | tuple):
        twins = (
            live
            if isinstance(live, list | tuple) and len(live) == len(saved)
            else [None] * len(saved)
        )
        return type(saved)(loaded(name, *pair) for pair in zip(saved, twins, strict=True))
    return load(saved, Box.whole(saved.shape)) if trees.is_tensor(saved) else saved
