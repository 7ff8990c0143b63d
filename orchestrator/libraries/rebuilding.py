"""Rebuilds a model on `meta` from the configs beside its weights, to ask what a save would ask.

Only classes that ship with the libraries are built, and nothing is downloaded.
"""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants as hub
from torch import nn

from orchestrator.errors import CheckpointError, describe, format_list, format_names
from orchestrator.libraries.hf_names import CONFIG, has_custom_code
from orchestrator.libraries.model_files import recipe_of
from orchestrator.libraries.owners import Library, library_named
from orchestrator.libraries.recipe import NARROW, Recipe
from orchestrator.tensors import dtypes
from orchestrator.tensors.derived import Named, names_in, to_expression
from orchestrator.tensors.devices import torch_dtype
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.tracing import Computed

_MOST_PARAMETERS = 200_000  # tensors; a config could ask for any number of layers


class Rebuilt:
    """A model on the meta device, and how well the stored tensors fit it."""

    def __init__(
        self,
        library: Library,
        model: Any,
        config_file: bytes,
        stored: Mapping[str, Named],
        is_on_disk: bool,
    ) -> None:
        self.library, self.model, self.config_file = library, model, config_file
        self.config: dict[str, Any] = json.loads(config_file)
        self.is_on_disk = is_on_disk  # whether the tensors have the names of `save_pretrained`
        wanted = model.state_dict()
        loaded, optional = library.load(model, stored, is_on_disk)
        self.missing: set[str] = wanted.keys() - loaded.keys() - optional
        self.extra: set[str] = loaded.keys() - wanted.keys()
        found = {name: loaded[name] for name in wanted if name in loaded}
        self.wrong_shape = [
            f"{name!r} ({list(tensor.shape)} stored, {list(wanted[name].shape)} expected)"
            for name, tensor in found.items()
            if tensor.shape != wanted[name].shape
        ]
        self.sources = {  # the stored tensors that each of the model's is made from
            name: tensor.needs if isinstance(tensor, Computed) else names_in(to_expression(tensor))
            for name, tensor in found.items()
        }

    @property
    def misfits(self) -> int:
        return len(self.missing) + len(self.wrong_shape) + len(self.extra)

    def check_fits(self) -> None:
        faults = [f"missing: {format_names(self.missing)}"] if self.missing else []
        if self.wrong_shape:
            faults.append(f"of another shape: {format_list(self.wrong_shape, 4)}")
        if faults:
            raise CheckpointError(
                f"the tensors do not fit {type(self.model).__name__}; {'; '.join(faults)}. A shard "
                "may be missing, or the config is another model's"
            )

    def load(self, tensors: Mapping[str, Readable]) -> dict[str, Readable]:
        """Give stored tensors the model's names."""
        return dict(self.library.load(self.model, tensors, self.is_on_disk).tensors)

    def recipe(self, tensors: Mapping[str, Readable]) -> Recipe:
        if not self.is_on_disk:
            recipe = recipe_of(self.library, self.model, tensors)
        else:
            kept = {d: self.library.uncast(self.model, list(self.sources), d) for d in NARROW}
            uncast = {d: [s for name in kept[d] for s in self.sources[name]] for d in NARROW}
            recipe = Recipe(uncast=uncast)
            # transformers also loads the names that it has in memory, but writes others.
            if set(tensors) <= self.model.state_dict().keys():
                in_memory = recipe_of(self.library, self.model, tensors)
                recipe = in_memory if in_memory.converted.keys() - tensors.keys() else recipe
        scales = sorted(self.extra) if "quantization_config" in self.config else []
        return replace(
            recipe, uncast={d: kept + scales for d, kept in (recipe.uncast or {}).items()}
        )

    def small_files(self, has_changed: bool = False) -> dict[str, bytes]:
        """Return the configs. One that `save_pretrained` has written stays as it is."""
        files = dict(self.library.small_files(self.model, self.library.freeze(self.model)))
        if not has_changed and (self.config.get("architectures") or "_class_name" in self.config):
            files[CONFIG] = self.config_file
        else:
            config = self.config | json.loads(files[CONFIG])
            files[CONFIG] = (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()
        return files


def rebuild(config_file: bytes, tensors: Mapping[str, Readable], may_be_on_disk: bool) -> Rebuilt:
    """Build the model that fits best. `may_be_on_disk` says which form of names to try first."""
    named = {name: Named(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    best, failure = None, "it names no model"
    try:
        config = json.loads(config_file)
        if has_custom_code(config):
            raise CheckpointError("it has code of its own, which we never run")
        library = library_named("diffusers" if "_class_name" in config else "transformers")
        for build in library.candidates(config):
            try:
                model = _build(build, named)
            except Exception as error:
                failure = describe(error)
                continue
            for is_on_disk in (may_be_on_disk, not may_be_on_disk):
                found = Rebuilt(library, model, config_file, named, is_on_disk)
                best = found if best is None or found.misfits < best.misfits else best
                if not best.misfits:
                    return best
            if config.get("architectures"):
                break
    except Exception as error:
        failure = describe(error)
    if best is None:
        raise CheckpointError(f"its model cannot be built ({failure[:300]})")
    return best


def base_config(name_or_path: object) -> bytes | None:
    """Read a model's config from a local folder or the Hub's cache, if it is there."""
    from transformers.utils import cached_file

    with suppress(OSError, ValueError, TypeError):
        return Path(cached_file(str(name_or_path), CONFIG, local_files_only=True)).read_bytes()
    return None


@contextmanager
def offline() -> Iterator[None]:
    """Forbid downloads, since a config can name a backbone, an adapter or a kernel on the Hub."""
    before, hub.HF_HUB_OFFLINE = hub.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        hub.HF_HUB_OFFLINE = before


@contextmanager
def quietly_on_meta() -> Iterator[None]:
    made = count()

    def count_parameter(*_: object) -> None:
        if next(made) > _MOST_PARAMETERS:
            raise CheckpointError(f"it is past the limit of {_MOST_PARAMETERS:,} tensors")

    with (
        nn.modules.module.register_module_parameter_registration_hook(count_parameter),
        warnings.catch_warnings(action="ignore"),
        torch.device("meta"),
    ):
        yield


def _build(build: Callable[[], Any], named: Mapping[str, Named]) -> Any:
    with quietly_on_meta():
        model = build()
    floats = [tensor.dtype for tensor in named.values() if tensor.dtype in dtypes.CASTABLE]
    return nn.Module.to(model, torch_dtype(floats[0])) if floats else model
