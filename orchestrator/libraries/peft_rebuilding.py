"""Adds PEFT adapters to a model that was rebuilt on the meta device, to save or load them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import peft
import torch

from orchestrator.errors import CheckpointError, describe, format_names
from orchestrator.libraries.hf_names import ADAPTER_WEIGHTS, GENERATION_CONFIG, base_names
from orchestrator.libraries.meta_copy import make_meta_copy
from orchestrator.libraries.model_files import recipe_of
from orchestrator.libraries.peft import Adapters, changes_the_base, load_adapter
from orchestrator.libraries.rebuilding import Rebuilt, quietly_on_meta, rebuild
from orchestrator.libraries.recipe import RECIPE
from orchestrator.tensors.devices import load
from orchestrator.tensors.info import BUFFER, FROZEN, TensorInfo
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Box

# They import a module, or load a tokenizer or data, only to give the weights their first values.
_INITIALISING = {
    "megatron_config",
    "megatron_core",
    "loftq_config",
    "eva_config",
    "corda_config",
    "prompt_tuning_init",
    "prompt_tuning_init_text",
    "prompt_tuning_init_state_dict_path",
    "tokenizer_name_or_path",
    "tokenizer_kwargs",
}


def describe_adapters(
    base: Rebuilt, tensors: Mapping[str, Readable], configs: Mapping[str, dict[str, Any]]
) -> dict[str, bytes]:
    """Return the recipe, and the files that it cannot stand for. The first adapter is active."""
    active = [next(iter(configs))]
    sources = base_names(tensors, active)
    has_grown = _grow_vocabulary(base.model, {name: tensors[s] for name, s in sources.items()})
    recipe, files = recipe_of(base.library, base.model, None), base.small_files(has_grown)
    frozen = base.model.state_dict().keys() - sources.keys() - recipe.tied.keys()
    is_wrapped = any(name.startswith(("base_model.", "prompt_encoder.")) for name in tensors)
    model = _adapt(base.model, configs, is_wrapped)
    wanted = model.state_dict(keep_vars=True)
    if odd := [n for n, t in tensors.items() if n not in wanted or wanted[n].shape != t.shape]:
        raise CheckpointError(
            f"the model of its configs does not have {format_names(odd)} as saved"
        )

    infos = [_info(name, tensors.get(name), tensor) for name, tensor in wanted.items()]
    adapters = Adapters(make_meta_copy(model, infos), infos, has_grown)
    contents = {
        path: {name: source for name, source in names.items() if source in tensors}
        for path, names in adapters.contents.items()
    }
    needed = {key.removeprefix("/") for key in adapters.needed}
    own = {name for name in needed if configs.keys() & name.split(".")}
    if missing := {name for name in own - tensors.keys() if wanted[name].requires_grad}:
        raise CheckpointError(f"it lacks the adapter's {format_names(missing)}")
    if len(contents) < len(configs) and (is_wrapped or not contents):
        whole = {f"/{n}": load(tensors[n], Box.whole(tensors[n].shape)) for n in needed}
        prompts = adapters.run_prompt_encoders(whole, torch.device("cpu"))
        made = adapters.files(whole, prompts, {})
        files |= {path: data for path, data in made if path.endswith(ADAPTER_WEIGHTS)}
    merge = adapters.merge_recipe
    if frozen:
        merge = replace(
            merge, folds=None, unmergeable="the checkpoint leaves out the frozen weights"
        )
    shared = [] if is_wrapped else [GENERATION_CONFIG]
    base_files = [name for name in recipe.base_files if name not in shared]
    recipe = replace(recipe, adapters=contents, base_files=base_files).with_merge([merge])
    return files | {RECIPE: recipe.encode()}


def attach_adapter(
    config_file: bytes,
    base: Mapping[str, Readable],
    adapter_config: dict[str, Any],
    adapter: Mapping[str, Readable],
) -> dict[str, Readable]:
    """Return the state dict that `PeftModel.from_pretrained` makes of a base and an adapter."""
    if changes_the_base(adapter_config.get("init_lora_weights")):
        raise CheckpointError("the adapter's initialisation changes the base; use PEFT's own merge")
    rebuilt = rebuild(config_file, base, may_be_on_disk=True)
    rebuilt.check_fits()
    loaded = rebuilt.load(base)
    model = _adapt(rebuilt.model, {"default": adapter_config}, is_wrapped=True)
    sources = base_names(live := model.state_dict(keep_vars=True), ["default"])
    try:
        own = load_adapter(model, "default", adapter)
    except (KeyError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"PEFT cannot load the adapter ({describe(error)[:300]})") from None
    # The adapter's file has a tie under one name. A grown vocabulary is that of both.
    by_tensor = {id(live[name]): stored for name, stored in own.items() if name in live}
    own |= {name: by_tensor[id(each)] for name, each in live.items() if id(each) in by_tensor}
    return {source: loaded[name] for name, source in sources.items() if name in loaded} | own


def _info(name: str, stored: Readable | None, placeholder: torch.Tensor) -> TensorInfo:
    role = FROZEN if isinstance(placeholder, torch.nn.Parameter) else BUFFER
    dtype = stored.dtype if stored else "F32"
    return TensorInfo(f"/{name}", role, dtype, tuple(placeholder.shape), dtype)


def _grow_vocabulary(model: Any, tensors: Mapping[str, Readable]) -> bool:
    table: Any = None
    with suppress(AttributeError, NotImplementedError):  # it reads no tokens
        table = model.get_input_embeddings()
    for name, module in model.named_modules():
        stored = tensors.get(f"{name}.weight")
        if (
            module is table
            and isinstance(table, torch.nn.Embedding)
            and stored
            and stored.shape[0] != module.weight.shape[0]
        ):
            with quietly_on_meta():
                model.resize_token_embeddings(stored.shape[0], mean_resizing=False)
            return True
    return False


def _adapt(base: Any, configs: Mapping[str, dict[str, Any]], is_wrapped: bool) -> Any:
    model = base
    try:
        for index, (name, saved) in enumerate(configs.items()):
            if saved["peft_type"] == "XLORA":
                raise CheckpointError("X-LoRA loads other adapters by their paths")
            kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[saved["peft_type"]]
            known = {each.name for each in fields(kind) if each.init} - _INITIALISING
            settings = {key: value for key, value in saved.items() if key in known}
            if isinstance(settings.get("init_lora_weights"), str):
                settings["init_lora_weights"] = True
            config = kind(**settings | {"inference_mode": False})
            base.name_or_path = config.base_model_name_or_path  # PEFT takes the name from there
            with quietly_on_meta():
                if not is_wrapped:
                    model.add_adapter(config, name)
                elif index:
                    model.add_adapter(name, config)
                else:
                    model = peft.get_peft_model(base, config, name)
    except Exception as error:
        raise CheckpointError(
            f"PEFT cannot rebuild its adapter ({describe(error)[:300]})"
        ) from None
    tokens = vars(model).get("prompt_tokens", {})  # they were counted on `meta` too
    tokens.update({name: torch.arange(len(each)) for name, each in tokens.items()})
    model.set_adapter(next(iter(configs)))
    return model
