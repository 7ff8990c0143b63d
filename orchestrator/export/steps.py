"""A rank's part in turning a checkpoint that was just committed into an export."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.export.layout import Export, ExportOptions, lay_out
from orchestrator.export.staging import Staging
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.storage import Location

Progress = Callable[[Iterable[Any]], Iterator[Any]]


@dataclass(frozen=True)
class ExportRequest:
    destination: Location
    model: str
    options: ExportOptions


class Exporting:
    """Where nodes share a destination, the ranks of one consolidate and the others stand by."""

    def __init__(self, request: ExportRequest, token: str) -> None:
        self.request = request
        self._staging = Staging(request.destination, token)
        self._is_publisher = False
        self._layout: Export | None = None

    def scratch(self, main_rank: int) -> Location:
        """Room for the shards of an export that is not part of a save."""
        return self._staging.folder / f"checkpoint-{main_rank}"

    def begin(self) -> bool:
        self._is_publisher = self._staging.begin()
        return self._is_publisher

    def consolidate(self, folder: Location, index: int, writers: int, progress: Progress) -> None:
        model = Checkpoint(folder, just_written=True).model(self.request.model)
        self._layout = lay_out(model, self.request.options)
        for name, chunks in self._layout.share(index, writers, folder.readers(1)).items():
            self._staging.write(name, progress(chunks))

    def delete_stale(self) -> None:
        if self._layout:
            self._staging.delete_stale(self._layout.names)

    def publish(self, progress: Progress) -> None:
        if self._layout:
            self._staging.publish(self._layout.names, progress)

    def discard(self) -> None:
        if self._is_publisher:
            self._staging.discard()
