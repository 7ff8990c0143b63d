"""Decides what each buffer that is not persistent should hold, in case `to_empty` has wiped it."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from orchestrator.errors import format_list, parsing
from orchestrator.libraries.wrappers import is_a
from orchestrator.restore.documents import StoredDocuments
from orchestrator.restore.mismatches import Mismatches
from orchestrator.state.module import ModuleState
from orchestrator.state.unsaved_buffers import (
    SavedBuffer,
    are_close,
    sample_of,
    settings_of,
    unsaved,
)

BUFFERS = "buffers"  # their name in `skip`


def saved_buffers(live: ModuleState, stored: StoredDocuments, model: str) -> dict[str, SavedBuffer]:
    """One that differed between other ranks than this one says nothing about this one's."""
    found = {}
    with parsing(f"the buffers of {model!r}"):
        if (name := f"buffers/{model}") in stored.names:  # format 2 has only the samples
            samples = stored.read(name, stored.versions(name)[0])
            found = {buffer: SavedBuffer(sample) for buffer, sample in samples.items()}
        for buffer, _, _ in unsaved(live.modules):
            name = f"buffer/{model}/{buffer}"
            if name in stored.names and (stored.is_own(name) or len(stored.versions(name)) == 1):
                found[buffer] = SavedBuffer(*stored.read(name, stored.versions(name)[0]))
    return found


def match_buffers(
    live: ModuleState, saved: Mapping[str, SavedBuffer], prefix: str, mismatches: Mismatches
) -> Iterator[tuple[Tensor, Tensor]]:
    """The buffers to fill, each with its values."""
    for name, module, buffer in unsaved(live.modules):
        old = saved.get(name)
        old = old if old and old.sample[0] == buffer.shape else None
        if old and old.is_like(buffer) and not old.is_cache:
            continue
        before = (old and old.settings) or {}
        changed = [k for k, v in settings_of(module).items() if repr(before.get(k, v)) != repr(v)]
        values = old.values if old else None
        if (initial := _as_initialised(live, name)) is not None:
            if are_close(initial, buffer):
                continue  # it is what the live config makes it
            is_usable = old and values is not None and not (changed or old.is_cache)
            values = values if is_usable else initial
        elif old and not old.is_cache and (changed or values is None):
            why = f"its module differs in {format_list(changed)}" if changed else "was not stored"
            mismatches.cannot_go_on[BUFFERS] = (
                f"the buffer {prefix + name!r}, which is not persistent, differs from the saved "
                f"model's, and {why} (after to_empty(), compute it before restore())"
            )
            continue
        if values is not None:
            yield buffer, values
            # Memory that is blank shows that nobody has computed it.
            if len(set(map(repr, sample_of(buffer)[1]))) > 1 and not (old and old.is_cache):
                mismatches.refilled.add(prefix + name)


def _as_initialised(live: ModuleState, name: str) -> Tensor | None:
    """What transformers would put into that buffer, if it knows."""
    above = [
        module
        for prefix, module in live.modules
        if name.startswith(prefix)
        and is_a(module, "transformers.modeling_utils", "PreTrainedModel")
    ]
    if not above:
        return None
    from orchestrator.libraries.transformers import with_initial_buffers

    key = name.rpartition(".")[2]
    owner = dict(live.modules)[name.removesuffix(key)]
    initial: Tensor = with_initial_buffers(above[-1], owner)._buffers[key]
    is_set = initial._version or not are_close(initial, owner.get_buffer(key))
    return initial if is_set and initial.shape == owner.get_buffer(key).shape else None
