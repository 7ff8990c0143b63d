"""Which library a model belongs to, and which PEFT adapters are attached to it.

The library decides what the model's folder holds. None is imported until a model of it is seen.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

from torch import nn

from orchestrator.libraries.recipe import Recipe
from orchestrator.libraries.wrappers import is_a, unwrap
from orchestrator.tensors.pieces import Readable

_BASE_CLASSES = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}
_TUNERS = "peft.tuners.tuners_utils"
# Modules whose `save_pretrained` a recipe can stand for. That of a PeftMixedModel only raises.
_KNOWN_WRITERS = (
    "peft.peft_model",
    "peft.mixed_model",
    *(module for module, _ in _BASE_CLASSES.values()),
)


class Loaded(NamedTuple):
    """Stored tensors as a model would take them."""

    tensors: dict[str, Readable]  # by the model's names; one that it has no use for keeps its own
    optional: set[str]  # the model's names that may be missing


class Library(Protocol):
    """A module of this package. Only `freeze` gets the live model, and not a meta-device copy."""

    def freeze(self, model: Any) -> Any:
        """Copy what `small_files` needs. Training waits for this."""

    def small_files(self, model: Any, frozen: Any) -> Iterator[tuple[str, bytes]]: ...

    def describe(self, model: Any, tensors: Mapping[str, Readable]) -> Recipe:
        """Return what `save_pretrained` does with this state dict."""

    def uncast(self, model: Any, names: list[str], dtype: str) -> list[str]:
        """Return the names that `from_pretrained` does not narrow when it is given `dtype`."""

    def load(self, model: Any, stored: Mapping[str, Readable], is_on_disk: bool) -> Loaded:
        """Convert as `from_pretrained` does a file's tensors, or a state dict's if not on disk."""

    def candidates(self, config: dict[str, Any]) -> Iterator[Callable[[], Any]]:
        """Yield a function to build each model that `config` may describe."""


def library_named(name: str) -> Library:
    return cast(Library, import_module(f"orchestrator.libraries.{name}"))


def library_of(model: Any) -> Library | None:
    name = next((name for name, base in _BASE_CLASSES.items() if is_a(model, *base)), None)
    return library_named(name) if name else None


def writes_own_folder(model: Any) -> bool:
    """Whether the model has a `save_pretrained` other than its library's."""
    method = getattr(type(model), "save_pretrained", None)
    if method is None or method.__module__ in _KNOWN_WRITERS:
        return False
    with suppress(TypeError):  # it needs more than a folder
        return bool(inspect.signature(method).bind(model, "folder"))
    return False


def is_peft_model(model: Any) -> bool:
    return is_a(model, "peft.peft_model", "PeftModel")


def without_unloaded_peft(model: Any) -> Any:
    """Return the base of a PeftModel that `merge_and_unload()` has emptied, or else `model`."""
    if is_peft_model(model) and is_a(tuner := model.base_model, _TUNERS, "BaseTuner"):
        return model if any(tuner_layers(tuner.named_modules())) else unwrap(tuner.model)
    return model


def has_adapters(model: Any) -> bool:
    """Whether `save_pretrained` writes an adapter, as it also does after `add_adapter`."""
    is_attached = vars(model).get("_hf_peft_config_loaded") and vars(model).get("peft_config")
    return is_peft_model(model) or bool(is_attached and is_a(model, *_BASE_CLASSES["transformers"]))


def learns_prompts(adapted: Any) -> bool:
    return any(config.is_prompt_learning for config in adapted.peft_config.values())


def base_of(model: Any) -> Any:
    return unwrap(model.get_base_model()) if is_peft_model(model) else model


def tuner_layers(modules: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, Any]]:
    return (each for each in modules if is_a(each[1], _TUNERS, "BaseTunerLayer"))


def scaling_state(layer: Any) -> dict[str, dict[str, Any]]:
    """Return each adapter's scaling and the settings behind it, which no state dict holds."""
    names = ("scaling", "lora_alpha", "alpha", "use_rslora")
    tables = {name: table for name in names if type(table := vars(layer).get(name)) is dict}
    return {
        adapter: {name: table[adapter] for name, table in tables.items() if adapter in table}
        for adapter in tables.get("scaling", ())
    }


def merge_state(layer: Any) -> dict[str, Any]:
    """Return which adapters a layer has merged, which no state dict holds."""
    # DoRA keeps the norms that it needs in order to unmerge.
    return {"adapters": list(layer.merged_adapters), "caches": vars(layer).get("_caches", {})}


def load_merge_state(layer: Any, state: dict[str, Any] | None) -> None:
    if state or layer.merged_adapters:
        layer.merged_adapters = state["adapters"] if state else []
        if "_caches" in vars(layer):
            layer._caches = state["caches"] if state else {}
