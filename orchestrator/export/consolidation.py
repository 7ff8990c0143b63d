"""`consolidate`: the export steps of a save's DAG, run on a stored checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from orchestrator.errors import CheckpointError
from orchestrator.export.completion import LibraryAnswer, ask, check_complete, onto_base
from orchestrator.export.destination import Destination, old_shards
from orchestrator.export.layout import ExportOptions, lay_out
from orchestrator.export.opening import open_resolved, open_source
from orchestrator.export.staging import Staging
from orchestrator.formats.foreign.companions import Companions
from orchestrator.formats.source import Model, select
from orchestrator.libraries.hf_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    GENERATION_CONFIG,
    set_of,
    would_override,
)
from orchestrator.libraries.recipe import RECIPE
from orchestrator.storage import Location, locate, new_token
from orchestrator.storage.base import Bytes

Advance = Callable[[int], None]  # told of each so many bytes written


@dataclass(frozen=True)
class ConsolidationRequest:
    """What to consolidate. It is picklable, so that other machines can share the work."""

    path_chain: tuple[Location, ...]  # to one checkpoint, which a newer save does not change
    destination: Location
    options: ExportOptions
    prefix: str | None = None
    config: Location | None = None
    base: Location | None = None
    answer: LibraryAnswer | None = None  # once the model's library has been asked


class Consolidation:
    def __init__(self, request: ConsolidationRequest, hold: bool = False) -> None:
        self.source = source = open_resolved(request.path_chain, hold)
        chosen = select(source, request.prefix)
        model = _apart_from(chosen, source.folder, request.destination)
        self.sources, self.notes = [source], list(source.notes)
        if request.base:
            self.sources.append(base := open_source(request.base))
            model, notes = onto_base(model, select(base, None), request.options.merge)
            self.notes += notes
        if request.config:
            model = _with_files_of(model, request.config, request.options)
        if request.answer is None:
            for each in self.sources:
                check_complete(each)
            answer = ask(model, request.options, bool(request.config))
            options = replace(request.options, present=old_shards(request.destination))
            request = replace(request, answer=answer, options=options)
        assert request.answer
        self.request = request
        self.export = lay_out(request.answer.apply(model), request.options)
        self.notes += [*request.answer.notes, *self.export.notes]
        offered = (name for each in source.models.values() for name in (*each.files, *each.parts))
        written = {*self.export.names, *map(set_of, self.export.names), RECIPE}
        self.left_out = sorted({*source.left_out, *offered} - written)
        self.other_models = [name for name, each in source.models.items() if each is not chosen]
        for each in self.sources:
            self._protect(each.folder)

    def check_destination(self) -> None:
        Destination(self.request.destination, self.export).check_replaces_the_like()

    def run(self, write: Callable[[Staging], None]) -> list[str]:
        """Stage all files with `write` and publish them. Return what became of the old files."""
        staging = Staging(self.request.destination, new_token())
        try:
            staging.begin()
            write(staging)
            done = staging.delete_stale(self.export.names)
            staging.publish(self.export.names)
        finally:
            staging.discard()
        return done

    def write_share(
        self, staging: Staging, index: int, writers: int, workers: int, advance: Advance
    ) -> None:
        def counted(chunks: Iterable[Bytes]) -> Iterator[Bytes]:
            for chunk in chunks:
                yield chunk
                advance(len(chunk))

        export = Destination(staging.destination, self.export).guarded()
        for name, chunks in export.share(index, writers, workers).items():
            staging.write(name, counted(chunks))
        for source in self.sources:
            source.verify_reads()

    def _protect(self, folder: Location) -> None:
        destination = self.request.destination
        touched = {str((destination / name).parent) for name in self.export.names}
        # `locate` follows links, through which the source may keep its files in the destination.
        homes = {
            str(locate(str(folder / name)).parent)
            for name in folder.names()
            if (folder / name).is_file()
        }
        if (touched | {str(destination)}) & homes:
            raise CheckpointError(
                f"{destination} holds the source's own files, which could be lost. "
                "Name another folder."
            )


def _apart_from(model: Model, folder: Location, destination: Location) -> Model:
    """Return the model without the files of an earlier export that lies inside the source."""
    inside = f"{destination}/".removeprefix(f"{folder}/")
    return replace(
        model,
        files={name: read for name, read in model.files.items() if not name.startswith(inside)},
        parts={name: read for name, read in model.parts.items() if not name.startswith(inside)},
    )


def _with_files_of(model: Model, folder: Location, options: ExportOptions) -> Model:
    given = Companions()
    given.add(folder, ())
    if given.files.keys().isdisjoint({CONFIG, ADAPTER_CONFIG}):
        raise CheckpointError(f"{folder / CONFIG} does not exist")
    is_ours = RECIPE in model.files and any(name.endswith(ADAPTER_WEIGHTS) for name in model.files)
    if model.file_name == ADAPTER_WEIGHTS:
        raise CheckpointError("--config describes a full model, but this is an adapter alone")
    if is_ours and not options.merge:
        raise CheckpointError(
            "--config describes a full model, but this is an adapter. Add --merge-adapter."
        )
    kept = {
        name: read
        for name, read in model.files.items()
        if not would_override(name, given.files) or name == GENERATION_CONFIG
    }
    return replace(model, files=kept | given.files)
