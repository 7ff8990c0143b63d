"""Finds the checkpoint that a path means, its format, and the small files beside it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from orchestrator.errors import CheckpointError, DamageError, format_names
from orchestrator.formats import limits
from orchestrator.formats.foreign import dcp, dcp_safetensors, huggingface, xla_fsdp, zero
from orchestrator.formats.ours.catalog import CATALOG
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.manifest import MANIFEST
from orchestrator.formats.ours.run import MARK, MOST_REREADS, PRUNED_TOO_FAST, Attempt, Run
from orchestrator.formats.source import Source
from orchestrator.libraries.hf_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from orchestrator.storage import Location

T = TypeVar("T")

# Each has `recognises(names)` and `read(folder)`. Sharded formats come first, since a Trainer
# leaves a rounded or stale copy of the weights beside them.
_FOREIGN = (zero, dcp_safetensors, dcp, xla_fsdp, huggingface)
_TRAINERS_FSDP = "pytorch_model_fsdp_0"
_NUMBERED = re.compile(r"(checkpoint|global_step|step|iter|epoch|)[-_]?([0-9]+)")
_DESCRIBES_A_MODEL = re.compile(
    r"(config|generation_config|(pre|video_pre)?processor_config|tokenizer|tokenizer_config"
    r"|special_tokens_map|added_tokens|vocab|chat_template)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.jinja"
)


def is_ours(folder: Location) -> bool:
    names = folder.names()
    return MARK in names or (MANIFEST in names and CATALOG in names)


def checkpoints_of(folder: Location) -> list[Location]:
    """Our commits in a run, oldest first. One checkpoint is a run of one."""
    if is_ours(folder):
        if not (folder / MANIFEST).is_file():
            raise DamageError(f"{folder / MANIFEST} is missing: this save was never committed")
        return [folder]
    if commits := Run(folder).commits():
        return [commit.folder for commit in commits]
    raise _nothing_found(folder)


def run_at(folder: Location) -> Run:
    if is_ours(folder):
        raise CheckpointError(f"{folder} is one checkpoint; name its run, {folder.parent}")
    if not Run(folder).exists():
        raise _nothing_found(folder)
    return Run(folder)


def open_source(place: Location) -> Source:
    """Open a checkpoint of any format. Of several in a run, the newest."""
    return open_resolved(resolve_source(place))


def read_newest(
    place: Location, read: Callable[[tuple[Location, ...]], T], finite: bool = False
) -> T:
    """`read(resolve_source(place))`, and again if a job prunes that checkpoint meanwhile."""
    for _ in range(MOST_REREADS):
        path_chain = resolve_source(place, finite)
        try:
            return read(path_chain)
        except (CheckpointError, OSError):
            attempt = Attempt.named(path_chain[-1].name, path_chain[-1].parent)
            if len(path_chain) == 1 or not attempt or attempt.is_committed():
                raise
    raise CheckpointError(f"cannot read {place}: {PRUNED_TOO_FAST}")


def open_resolved(path_chain: Sequence[Location]) -> Source:
    place = path_chain[0]
    if is_ours(path_chain[-1]):
        return Checkpoint(checkpoints_of(path_chain[-1])[0]).as_source()
    source = _read_foreign(path_chain[-1])
    folders = [source.folder, *reversed(path_chain[:-1])]
    if len(path_chain) == 1 and (
        source.format.startswith("DeepSpeed") or place.name == _TRAINERS_FSDP
    ):
        folders.append(place.parent)
    files: dict[str, Callable[[], bytes]] = {}
    for folder in reversed(folders):
        files |= describing_files(folder)
    # An adapter changes from step to step, so only one in the same checkpoint counts.
    for folder in reversed(folders[:2]):
        for name in {ADAPTER_CONFIG, ADAPTER_WEIGHTS}.intersection(folder.names()):
            files[name] = (folder / name).read
    return replace(
        source, models={name: replace(m, files=files) for name, m in source.models.items()}
    )


def describing_files(folder: Location) -> dict[str, Callable[[], bytes]]:
    """Configs and tokenizer files. Never code."""
    files = (folder / name for name in folder.names() if _DESCRIBES_A_MODEL.fullmatch(name))
    return {file.name: partial(limits.read_small, file) for file in files if file.is_file()}


def resolve_source(place: Location, finite: bool = False) -> tuple[Location, ...]:
    """The way from what the user named down to one checkpoint: of a run, the newest (`finite`)."""
    path_chain = [place]
    while not place.is_file() and not is_ours(place):
        if commits := Run(place).commits():
            wanted = (c for c in reversed(commits) if not (finite and c.has_diverged()))
            return (*path_chain, next(wanted, commits[-1]).folder)
        if not (inner := _inner(place)):
            break
        if len(path_chain) > 8:
            raise CheckpointError(f"{path_chain[0]} leads round in a circle")
        path_chain.append(place := inner)
    return tuple(path_chain)


def _inner(folder: Location) -> Location | None:
    names = folder.names()
    if (folder / "latest").is_file():
        tag = limits.read_small(folder / "latest").decode("utf-8-sig", "replace").strip()
        if not (folder / tag).is_folder():
            raise DamageError(f"{folder / 'latest'} names {tag[:200]!r}, which is not there")
        return folder / tag
    if _TRAINERS_FSDP in names:
        return folder / _TRAINERS_FSDP
    if any(format.recognises(names) for format in _FOREIGN):
        return None
    numbered = [
        m for name in names if (m := _NUMBERED.fullmatch(name)) and (folder / name).is_folder()
    ]
    if len({match[1] for match in numbered}) > 1:
        raise CheckpointError(
            f"{folder} holds several series; name one of {format_names(m[0] for m in numbered)}"
        )
    if not numbered:
        raise _nothing_found(folder)
    return folder / max(numbered, key=lambda match: int(match[2]))[0]


def _read_foreign(place: Location) -> Source:
    if place.is_folder():
        names = place.names()
        if format := next((f for f in _FOREIGN if f.recognises(names)), None):
            source: Source = format.read(place)
            return source
    if place.name.endswith((".safetensors", ".safetensors.index.json")) and not is_ours(
        place.parent
    ):
        return huggingface.read_file(place)
    if xla_fsdp.recognises([place.name]):
        return xla_fsdp.read(place.parent, like=place.name)
    raise _nothing_found(place)


def _nothing_found(folder: Location) -> CheckpointError:
    if Run(folder).exists():
        return CheckpointError(f"the run {folder} has no committed checkpoint yet")
    names = folder.names()
    if folder.is_file():
        problem = "is a file"
    elif not folder.is_folder():
        problem = "does not exist"
    elif any(format.recognises(names) for format in _FOREIGN):
        return CheckpointError(f"{folder} is another tool's checkpoint; try `orchestrator inspect`")
    else:
        problem = "holds no checkpoint" if names else "is empty"
    return CheckpointError(f"{folder} {problem}; name a run's folder or one of its checkpoints")
