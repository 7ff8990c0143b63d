"""The files of a Hugging Face folder, and how PEFT renames the weights that it wraps."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODEL_CARD = "README.md"
WEIGHTS = "model.safetensors"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

PROMPT_ENCODER = "prompt_encoder."  # starts the names of its weights in a PeftModel
PREFIX = "base_model.model."
_WEIGHT_FILE = re.compile(
    r"(.+?)(?:-[0-9]{5}-of-[0-9]{5})?(\.[\w-]+?)??(?:-[0-9]{5}-of-[0-9]{5})?"
    r"\.safetensors(?:\.index(\.\w+)?\.json)?"
)
_ADAPTER_PART = re.compile(r"\.(lora_\w+|trainable_tokens_\w+)\.")
_SAVED_MODULE = re.compile(r"(.+)\.modules_to_save\.([^.]+)\.(.+)")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.)")

# Files that load together. Where the first is replaced, those that match would override it.
_OVERRIDES = {
    "tokenizer_config.json": re.compile(
        r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
        r"|(special_tokens_map|added_tokens|tokenizer|normalizer)\.json"
    ),
    "preprocessor_config.json": re.compile(r"processor_config\.json"),
    "processor_config.json": re.compile(r"(video_)?preprocessor_config\.json"),
    CONFIG: re.compile(re.escape(GENERATION_CONFIG)),
}


def set_of(path: str) -> str | None:
    """Return the path that a safetensors file, shard or index would have if unsharded."""
    match = _WEIGHT_FILE.fullmatch(path)
    return match and f"{match[1]}{match[2] or match[3] or ''}.safetensors"


def index_of(path: str) -> str:
    return f"{path}.index.json"


def shard_of(path: str, number: int, total: int) -> str:
    return f"{path.removesuffix('.safetensors')}-{number:05}-of-{total:05}.safetensors"


def would_override(old: str, new: Iterable[str]) -> bool:
    """Whether the file `old`, left beside the files `new`, could change what those load as."""
    return any(_OVERRIDES[name].fullmatch(old) for name in _OVERRIDES.keys() & new)


def has_custom_code(config: Mapping[str, Any]) -> bool:
    return "AutoModel" in str(config.get("auto_map"))


def adapter_path(adapter: str, name: str) -> str:
    return name if adapter == "default" else f"{adapter}/{name}"


def base_name(name: str) -> str:
    return _WRAPPERS.sub("", name.removeprefix(PREFIX))


def base_names(names: Iterable[str], active: list[str]) -> dict[str, str]:
    """Map each name of the base model to the weight that stands for it under `active` adapters."""
    sources: dict[str, str] = {}
    for source in names:
        name = base_name(source)
        if saved := _SAVED_MODULE.fullmatch(name):
            if saved[2] in active:
                sources[f"{saved[1]}.{saved[3]}"] = source
        elif not _ADAPTER_PART.search(name):
            sources.setdefault(name, source)
    return sources
