"""Opens a checkpoint of any format. A published version opens as the export that it stands for."""

from collections.abc import Sequence
from functools import partial

from orchestrator.errors import parsing
from orchestrator.export.layout import UNSHARDED, Export, ExportOptions, lay_out
from orchestrator.formats.detect import checkpoints_of, is_ours, open_foreign, resolve_source
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.published.chain import Link, open_version
from orchestrator.formats.published.versions import VERSION_MANIFEST, is_version
from orchestrator.formats.source import Model, Source, WeightSet
from orchestrator.storage import Location

PUBLISHED = "published"  # as the format of a `Source`


def open_source(place: Location) -> Source:
    """Open a checkpoint of any format. If `place` is a run, open its newest checkpoint."""
    return open_resolved(resolve_source(place))


def open_resolved(path_chain: Sequence[Location], hold: bool = False) -> Source:
    """Open the checkpoint that ends `path_chain`. With `hold`, our own keeps its files open."""
    if is_ours(place := path_chain[-1]):
        return Checkpoint(checkpoints_of(place)[0], hold=hold).as_source()
    if is_version(place):
        link = Link.read(place)
        return as_exported(link, open_version(link, hold))[0]
    return open_foreign(path_chain)


def as_exported(link: Link, version: Checkpoint) -> tuple[Source, Export]:
    """Describe a version as a Hugging Face folder with unsharded weights."""
    with parsing(link.folder / VERSION_MANIFEST):
        (name,) = link.manifest.models
    stored = version.model(name)
    export = lay_out(stored, ExportOptions(link.published.dtype, True, max_shard_size=UNSHARDED))
    main = export.main_file
    others = (file for file in export.weights if file is not main)
    model = Model(
        main.tensors,
        buffers=stored.buffers.intersection(main.tensors),
        files=export.small_files,
        parts={file.name: partial(WeightSet, file.tensors, file.metadata) for file in others},
        file_name=main.name,
        metadata=main.metadata,
    )
    source = Source(
        PUBLISHED,
        link.folder,
        main.tensors,
        {name: model},
        step=link.manifest.step,
        ranks=len(link.manifest.nodes),
        read_rest=partial(version.verify_files, all_shards=True),
    )
    return source, export
