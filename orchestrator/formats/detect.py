"""Finds the checkpoint that a path means, its format, and the small files beside it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from types import ModuleType
from typing import TypeVar

from orchestrator.errors import CheckpointError, DamageError, format_names
from orchestrator.formats import limits
from orchestrator.formats.containers.lfs import check_not_lfs_pointer
from orchestrator.formats.foreign import (
    dcp,
    dcp_safetensors,
    huggingface,
    megatron,
    series,
    torch_save,
    verl,
    xla_fsdp,
)
from orchestrator.formats.foreign.companions import (
    Companions,
    verify_left_out,
)
from orchestrator.formats.foreign.deepspeed import checkpoint as deepspeed
from orchestrator.formats.foreign.naming import visible_names
from orchestrator.formats.foreign.training_files import with_training_files
from orchestrator.formats.ours.catalog import CATALOG
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.ours.history import History
from orchestrator.formats.ours.manifest import MANIFEST
from orchestrator.formats.ours.run import MARK, MOST_REREADS, PRUNED_TOO_FAST, Attempt, Run
from orchestrator.formats.source import Source
from orchestrator.libraries.hf_names import ADAPTER_CONFIG
from orchestrator.storage import Location

T = TypeVar("T")

# Each has `recognises(names)` and `read(folder)`. Sharded formats come first, since a Trainer
# leaves a rounded or stale copy of the weights beside them.
_FOREIGN = (deepspeed, verl, dcp_safetensors, megatron, dcp, xla_fsdp, huggingface)
_TRAINERS_FSDP = "pytorch_model_fsdp_0"
# Files in which DeepSpeed, Megatron and verl name the newest checkpoint whose save has finished.
_POINTERS = (*_, _ITERATION) = ("latest", "latest_universal", "latest_checkpointed_iteration.txt")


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


def run_to_follow(folder: Location) -> Run:
    """It need not exist yet."""
    if is_ours(folder) or folder.is_file():
        return run_at(folder)
    if not Run(folder).exists() and (_format_of(folder) or series.checkpoints_in(folder)):
        raise CheckpointError(
            f"{folder} is another tool's, whose saves do not show when they are whole; use read()"
        )
    return Run(folder)


def holds_checkpoint(folder: Location) -> bool:
    with suppress(CheckpointError):
        return bool(resolve_source(folder))
    return False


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


def open_resolved(path_chain: Sequence[Location], hold: bool = False) -> Source:
    """`hold` is as in `Checkpoint`."""
    if is_ours(path_chain[-1]):
        return Checkpoint(checkpoints_of(path_chain[-1])[0], hold=hold).as_source()
    return _with_companions(_read_foreign(path_chain[-1]), path_chain)


def _with_companions(source: Source, path_chain: Sequence[Location]) -> Source:
    is_one_file = path_chain[-1].is_file()
    found = Companions()
    if source.format == verl.FORMAT:
        found.add(source.folder / verl.MODEL_FILES, ())
    if not is_one_file or source.format in huggingface.FORMATS:
        source = with_training_files(source, source.folder)
    # One file of `torch.save` may lie anywhere, among things that are not for publishing.
    is_loose = bool(source.file) and not (source.folder / ADAPTER_CONFIG).is_file()
    found.add(source.folder, source.own_files, is_run=is_loose)
    folders = [source.folder, *reversed(path_chain[:-1])]
    # A Trainer's checkpoint has its shards in a folder of their own.
    if source.format.startswith("DeepSpeed") or source.folder.name == _TRAINERS_FSDP:
        is_named, outer, left_out = len(folders) > 1, source.folder.parent, dict(found.left_out)
        found.add(outer, [source.folder.name, *_POINTERS])
        if len(_numbered_names(outer)) < 2:  # or else they could be another step's
            source = with_training_files(source, outer)
        found.left_out = found.left_out if is_named else left_out
        folders = folders[1:]
    others = _numbered_names(source.folder.parent) | _numbered_names(source.folder)
    to_verify = [file for name, file in found.left_out.items() if name not in others]
    for inner, outer in pairwise(folders):
        found.add(outer, [inner.name, *_POINTERS], is_run=True)
    unchecked: list[str] = []

    def verify_rest() -> None:
        source.verify_rest()
        for read in (*found.files.values(), *found.parts.values()):
            read()
        for place in () if is_one_file else to_verify:
            unchecked.extend(_verify_other(place))

    notes = []
    is_final = source.format in huggingface.FORMATS and not is_one_file
    if is_final and (checkpoints := series.beside_final(source.folder)):
        notes.append(f"this is the final model, and not {checkpoints[max(checkpoints)]}")
    models = {n: replace(m, files=found.files, parts=found.parts) for n, m in source.models.items()}
    return replace(
        source,
        models=models,
        left_out={} if is_loose else found.left_out,
        notes=tuple(notes),
        unchecked=lambda: list(dict.fromkeys(source.unchecked() + unchecked)),
        verify_rest=verify_rest,
    )


def _numbered_names(folder: Location) -> set[str]:
    return {each.name for found in series.numbered(folder).values() for each in found.values()}


def _verify_other(place: Location) -> list[str]:
    if not dcp.recognises(visible_names(place)):
        return verify_left_out(place)
    (source := dcp.read(place)).verify()  # a Trainer's optimizer
    return source.unchecked()


def resolve_source(place: Location, finite: bool = False) -> tuple[Location, ...]:
    """The way from what the user named down to one checkpoint: of a run, the newest (`finite`)."""
    path_chain = [place]
    while not place.is_file() and not is_ours(place):
        if history := History(Run(place)):
            newest = (finite and history.newest_finite()) or next(history.line())
            return (*path_chain, newest.attempt.folder)
        if not (inner := _inner(place)):
            break
        if len(path_chain) > 8:
            raise CheckpointError(f"{path_chain[0]} leads round in a circle")
        path_chain.append(place := inner)
    return tuple(path_chain)


def _inner(folder: Location) -> Location | None:
    names = visible_names(folder)
    for pointer in (name for name in _POINTERS if name in names and (folder / name).is_file()):
        return _pointed_at(folder / pointer)
    if "actor" in names and verl.recognises(visible_names(folder / "actor")):
        return folder / "actor"
    if _TRAINERS_FSDP in names:
        return folder / _TRAINERS_FSDP
    if format := _format_of(folder):
        return series.newer_than_final(folder) if format is huggingface else None
    if newest := series.newest(folder):
        return newest
    inside = _models_inside(folder)
    if len(inside) == 1 and (folder / inside[0] / ADAPTER_CONFIG).is_file():
        return folder / inside[0]  # PEFT gives an adapter with a name a folder of that name
    raise _nothing_found(folder)


def _pointed_at(pointer: Location) -> Location:
    tag = limits.read_small(pointer).decode("utf-8-sig", "replace").strip()
    if pointer.name == _ITERATION and tag.isdecimal():
        series_of = series.numbered(pointer.parent).values()
        tag = next((each[n].name for each in series_of for n in each if str(n) == tag), tag)
    if not (pointer.parent / tag).is_folder():
        raise DamageError(f"{pointer} names {tag[:200]!r}, which is not there")
    return pointer.parent / tag


def _format_of(folder: Location) -> ModuleType | None:
    names = visible_names(folder)
    return next((format for format in _FOREIGN if format.recognises(names)), None)


def _models_inside(folder: Location) -> list[str]:
    return [name for name in visible_names(folder)[:100] if _format_of(folder / name)]


def _read_foreign(place: Location) -> Source:
    try:
        if format := _format_of(place):
            source: Source = format.read(place)
            return source
        if huggingface.is_its_file(place.name) and place.is_file() and not is_ours(place.parent):
            return huggingface.read_file(place)
        if xla_fsdp.recognises([place.name]):
            return xla_fsdp.read(place.parent, like=place.name)
        if place.is_file() and (
            deepspeed.recognises([place.name]) or verl.recognises([place.name])
        ):
            raise CheckpointError(f"{place} is one part of a checkpoint; name its folder")
        if place.is_file() and torch_save.is_its_file(place):
            return torch_save.read_file(place)
    except DamageError:
        folder = place.parent if place.is_file() else place
        for name in visible_names(folder):
            check_not_lfs_pointer(folder / name)
        raise
    raise _nothing_found(place)


def _nothing_found(folder: Location) -> CheckpointError:
    if Run(folder).exists():
        return CheckpointError(f"the run {folder} has no committed checkpoint yet")
    names = visible_names(folder)
    if folder.is_file():
        problem = "is a file"
    elif not folder.is_folder():
        problem = "does not exist"
    elif _format_of(folder):
        return CheckpointError(f"{folder} is another tool's checkpoint; try `orchestrator inspect`")
    elif inside := _models_inside(folder):
        return CheckpointError(f"{folder} has models in folders; name one: {format_names(inside)}")
    elif files := [n for n in names if n.endswith(".safetensors") or torch_save.NAME.fullmatch(n)]:
        return CheckpointError(
            f"{folder} holds no checkpoint that we know, but {format_names(files)}. Name the file "
            "that has the weights."
        )
    elif not folder.name.isdigit() and folder.name in _numbered_names(folder.parent):
        return CheckpointError(
            f"{folder} holds no checkpoint: its save did not finish. Name another."
        )
    else:
        problem = "holds no checkpoint" if names else "is empty"
    return CheckpointError(f"{folder} {problem}; name a run's folder or one of its checkpoints")
