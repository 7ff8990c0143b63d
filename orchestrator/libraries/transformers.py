"""What transformers says about a model's folder. The functions are those of `owners.Library`."""

import copy
import importlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.dynamic_module_utils import custom_object_save

from orchestrator.errors import format_names
from orchestrator.libraries import files_written_by
from orchestrator.libraries.hf_names import CONFIG, GENERATION_CONFIG
from orchestrator.libraries.owners import Loaded
from orchestrator.libraries.recipe import Recipe
from orchestrator.tensors.derived import Named, names_in, to_expression
from orchestrator.tensors.devices import torch_dtype
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.streams import is_accelerator
from orchestrator.tensors.tracing import Computed, trace

# Through these, a config could have transformers fetch a kernel, a backbone or a class.
_FETCHES = re.compile(r"_.*|.*implementation.*|auto_map|use_pretrained_backbone|trust_remote_code")


def freeze(model: Any) -> tuple[Any, Any]:
    generation = getattr(model, "generation_config", None) if model.can_generate() else None
    return copy.deepcopy((model.config, generation))


def small_files(model: Any, frozen: tuple[Any, Any]) -> Iterator[tuple[str, bytes]]:
    """Yield the configs, but not by their `save_pretrained`, which fails on a doubtful setting."""
    config, generation = frozen
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    vars(config).pop("transformers_weights", None)
    for custom in (each for each in (model, config) if each._auto_class):
        with suppress(OSError):  # the code may have been deleted since it was imported
            yield from files_written_by(partial(custom_object_save, custom, config=config)).items()
    yield CONFIG, config.to_json_string().encode()
    if generation:
        generation.compile_config = None
        yield GENERATION_CONFIG, generation.to_json_string().encode()


def describe(model: Any, tensors: Mapping[str, Readable]) -> Recipe:
    ignored = sorted(tensors.keys() & set(model._keys_to_ignore_on_save or ()))
    named = {n: Named(n, t.dtype, t.shape) for n, t in tensors.items()}
    wanted = {name: tensor for name, tensor in named.items() if name not in ignored}
    on_disk = trace(partial(conversions.revert_weight_conversion, model), wanted)
    # One that takes arithmetic stays as it is in memory, which transformers loads as well.
    kept = set[str]().union(*(t.needs for t in on_disk.values() if isinstance(t, Computed)))
    converted = {
        name: expression
        for name, tensor in on_disk.items()
        if not isinstance(tensor, Computed)
        and (expression := to_expression(tensor)) != name
        and kept.isdisjoint(names_in(expression))
    }
    note = (
        "only transformers can convert these weights, so they keep the names and layout that they "
        f"have in memory: {format_names(kept)}"
    )
    return Recipe(
        tied={
            alias: owner for alias, owner in _ties(model).items() if {alias, owner} <= named.keys()
        },
        ignored=ignored,
        converted=converted,
        notes=[note] if kept else [],
    )


def uncast(model: Any, names: list[str], dtype: str) -> list[str]:
    if not (plan := model._get_dtype_plan(torch_dtype(dtype))):
        return []
    pattern, *_ = conversions.build_glob_alternation(list(plan))
    return [name for name in names if pattern.search(name)]


def load(model: Any, stored: Mapping[str, Readable], is_on_disk: bool) -> Loaded:
    wanted = model.state_dict()
    transforms = get_model_conversion_mapping(model) if is_on_disk else []
    renamings = [each for each in transforms if isinstance(each, conversions.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, conversions.WeightConverter)]
    tensors: dict[str, Readable] = {}
    unexpected: dict[str, str] = {}
    groups: dict[str, dict[str, str]] = defaultdict(dict)  # by target: each key and its pattern
    for key in sorted(stored, key=conversions.dot_natural_key):
        name, pattern = conversions.rename_source_key(
            key, renamings, converters, model.base_model_prefix, wanted
        )
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted or name in tensors:
            unexpected[key] = name
        elif pattern:
            groups[name][key] = pattern
        else:
            tensors[name] = stored[key]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    for name, group in groups.items():
        convert = partial(_convert, model, by_pattern[next(iter(group.values()))], name, group)
        tensors |= trace(convert, {key: stored[key] for key in group})

    ties = _ties(model)
    for alias, owner in ties.items():
        if alias in tensors:
            tensors.setdefault(owner, tensors[alias])
    tensors = {alias: tensors[owner] for alias, owner in ties.items() if owner in tensors} | tensors
    missing = wanted.keys() - tensors.keys()
    report = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected.values()))
    model._adjust_missing_and_unexpected_keys(report)
    left = {key: stored[key] for key, name in unexpected.items() if name in report.unexpected_keys}
    optional = (missing - report.missing_keys) | set(model._keys_to_ignore_on_save or ())
    return Loaded(left | tensors, optional)


def candidates(config: dict[str, Any]) -> Iterator[Any]:
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    code = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    named: list[Any] = [
        getattr(transformers, name, None) for name in config.get("architectures") or ()
    ]
    defined = [getattr(code, name) for name in code.__all__ if "PreTrainedModel" not in name]
    for model in dict.fromkeys([*named, *defined]):
        is_model = isinstance(model, type) and issubclass(model, transformers.PreTrainedModel)
        if is_model and (model in named or model.config_class is kind):
            settings = kind.from_dict(_without_fetching(config))
            settings._attn_implementation = "eager"  # some ask for a kernel by default
            yield partial(model, settings)


def with_initial_buffers(model: Any, module: Any) -> Any:
    """Copy a module of `model` with only its buffers, filled as `from_pretrained` fills them."""
    alone = object.__new__(type(module))
    vars(alone).update({k: v for k, v in vars(module).items() if not isinstance(v, Tensor)})
    buffers = {  # off the GPU, so that its generator is not drawn from
        name: b.detach().to("cpu" if is_accelerator(b.device) else b.device, copy=True)
        for name, b in module._buffers.items()
        if b is not None
    }
    vars(alone).update(_parameters={}, _modules={}, _buffers=buffers)
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad():
        model._init_weights(alone)  # it may well want the parameters too
    return alone


def _ties(model: Any) -> dict[str, str]:
    """Map each tied weight to its owner, by the config as it is now."""
    with suppress(ValueError):  # a pipeline stage may lack one end
        return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
    return dict(model.all_tied_weights_keys)


def _convert(
    model: Any, converter: Any, name: str, group: dict[str, str], given: dict[str, Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern in group.items():
        converter.add_tensor(name, key, pattern, given[key])
    results = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def _without_fetching(config: Any) -> Any:
    if not isinstance(config, dict):
        return copy.deepcopy(config)
    return {k: _without_fetching(v) for k, v in config.items() if not _FETCHES.fullmatch(k)}
