"""Rank 0's step that makes a version's small files, and says what the ranks are to publish."""

import logging
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from orchestrator.errors import printable
from orchestrator.export.layout import ExportOptions, lay_out, read_recipe
from orchestrator.formats.ours.catalog import CATALOG, Catalog
from orchestrator.formats.source import Model
from orchestrator.libraries.recipe import RECIPE
from orchestrator.publish.casting import check_finite
from orchestrator.publish.choosing import Narrowing
from orchestrator.save.describing import Rendered
from orchestrator.save.exporting import ExportArguments
from orchestrator.save.snapshot import Snapshot
from orchestrator.tensors.info import TRAINABLE, ParameterCount
from orchestrator.tensors.pieces import chunk_boxes, read_raw, zeros
from orchestrator.util.lease import Leased

log = logging.getLogger("orchestrator")


class Described(NamedTuple):
    narrowing: Narrowing
    files: Mapping[str, bytes]
    parameters: ParameterCount


def describe(
    arguments: ExportArguments,
    is_adapter: bool,
    leased: Leased[Snapshot],
    rendered: Rendered | None,
) -> Described:
    with leased.lease() as snapshot:
        files = {name: file.data for name, file in snapshot.describe(rendered).files.items()}
        parameters = snapshot.assignment.parameters
    catalog, dtype = files.pop(CATALOG), arguments.options.dtype
    if is_adapter:
        narrowing, catalog = Narrowing(dtype, is_adapter=True), Catalog([], []).encode()
        files = _of_adapter(files, arguments.options)
    else:
        narrowing, catalog = _narrow(catalog, files.get(RECIPE, b"{}"), dtype)
    return Described(narrowing, {**files, CATALOG: catalog}, parameters)


def _of_adapter(files: Mapping[str, bytes], options: ExportOptions) -> dict[str, bytes]:
    export = lay_out(Model({}, files={n: data.__bytes__ for n, data in files.items()}), options)
    for name, tensor in (item for file in export.weights for item in file.tensors.items()):
        for box in chunk_boxes(tensor):
            check_finite(name, read_raw(tensor, box), tensor.dtype, TRAINABLE)
    weights = {file.name: b"".join(map(bytes, file.chunks(1))) for file in export.weights}
    return weights | {name: files[name] for name in (*export.small_files, RECIPE)}


@lru_cache(maxsize=8)
def _narrow(stored: bytes, recipe_file: bytes, dtype: str | None) -> tuple[Narrowing, bytes]:
    """Also give the catalog of the result. A reader's own cast then finds nothing left to do."""
    catalog = Catalog.decode(stored)
    blanks = [(info, zeros(info.dtype, info.shape)) for info, _ in catalog.tensors]
    tensors = {name: blank for info, blank in blanks for name in info.names}
    model = Model(tensors, files={RECIPE: recipe_file.__bytes__})
    for note in lay_out(model, ExportOptions(dtype)).notes:  # it refuses what an export would
        log.warning("publishing: %s", printable(note))
    recipe = read_recipe(model)
    uncast = frozenset((recipe.uncast or {}).get(str(dtype), ()))
    narrowing = Narrowing(dtype, uncast, frozenset(recipe.ignored))
    kept = [(new, layout) for info, layout in catalog.tensors if (new := narrowing.apply(info))]
    return narrowing, Catalog(kept, catalog.layouts).encode()
