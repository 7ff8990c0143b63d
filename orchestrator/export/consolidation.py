"""`consolidate`: the export steps of a save's DAG, run on a stored checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from orchestrator.errors import CheckpointError
from orchestrator.export.layout import ExportOptions, lay_out
from orchestrator.export.selection import select
from orchestrator.export.staging import Staging
from orchestrator.formats.detect import describing_files, open_resolved
from orchestrator.libraries.hf_names import CONFIG
from orchestrator.storage import Location, locate, new_token
from orchestrator.storage.base import Bytes

Advance = Callable[[int], None]  # told of each so many bytes written


@dataclass(frozen=True)
class ConsolidationRequest:
    """Small and picklable, so that other machines can work on the same consolidation."""

    path_chain: tuple[Location, ...]  # to one checkpoint, which a newer save does not change
    destination: Location
    options: ExportOptions
    prefix: str | None = None
    config: Location | None = None


class Consolidation:
    def __init__(self, request: ConsolidationRequest) -> None:
        self.request = request
        self.source = open_resolved(request.path_chain)
        model = select(self.source, request.prefix)
        if request.config:
            if CONFIG not in (given := describing_files(request.config)):
                raise CheckpointError(f"{request.config / CONFIG} does not exist")
            model = replace(model, files={**model.files, **given})
        self.export = lay_out(model, request.options)
        self._protect_source()

    def run(self, write: Callable[[Staging], None]) -> list[str]:
        """`write` stages every file. Returns the names of the stale files that were deleted."""
        staging = Staging(self.request.destination, new_token())
        try:
            staging.begin()
            write(staging)
            stale = staging.delete_stale(self.export.names)
            staging.publish(self.export.names)
        finally:
            staging.discard()
        return [name for name in stale if name not in self.export.names]

    def write_share(
        self, staging: Staging, index: int, writers: int, workers: int, advance: Advance
    ) -> None:
        def counted(chunks: Iterable[Bytes]) -> Iterator[Bytes]:
            for chunk in chunks:
                yield chunk
                advance(len(chunk))

        for name, chunks in self.export.share(index, writers, workers).items():
            staging.write(name, counted(chunks))
        self.source.verify_reads()

    def _protect_source(self) -> None:
        folder, destination = self.source.folder, self.request.destination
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
