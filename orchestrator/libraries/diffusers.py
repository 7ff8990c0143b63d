"""What diffusers says about a model's folder. The functions are those of `owners.Library`."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import diffusers

from orchestrator.libraries.hf_names import CONFIG, DIFFUSERS_WEIGHTS
from orchestrator.libraries.owners import Loaded
from orchestrator.libraries.recipe import Recipe
from orchestrator.tensors.pieces import Readable


def freeze(model: Any) -> Any:
    return model._internal_dict  # it is replaced, and never changed


def small_files(model: Any, frozen: Any) -> Iterator[tuple[str, bytes]]:
    model._internal_dict = frozen
    yield CONFIG, model.to_json_string().encode()


def describe(model: Any, tensors: Mapping[str, Readable]) -> Recipe:
    return Recipe(weights_file=DIFFUSERS_WEIGHTS)


def uncast(model: Any, names: list[str], dtype: str) -> list[str]:
    modules = set(model._keep_in_fp32_modules or ())
    return [name for name in names if not modules.isdisjoint(name.split("."))]


def load(model: Any, stored: Mapping[str, Readable], is_on_disk: bool) -> Loaded:
    tensors, wanted = dict(stored), model.state_dict()
    model._fix_state_dict_keys_on_load(tensors)
    for pattern in model._keys_to_ignore_on_load_unexpected or ():
        tensors = {n: t for n, t in tensors.items() if n in wanted or not re.search(pattern, n)}
    return Loaded(tensors, set())


def candidates(config: dict[str, Any]) -> Iterator[Any]:
    kind = getattr(diffusers, config["_class_name"])
    if issubclass(kind, diffusers.ModelMixin):
        yield partial(kind.from_config, config)
