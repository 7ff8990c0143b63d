"""Asks PEFT where the tensors of an adapter's file go."""

import copy
import json
import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from peft import get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor

from orchestrator.libraries.hf_names import PREFIX
from orchestrator.libraries.owners import is_peft_model
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.tracing import trace

_COMPUTING = re.compile(r".*(alpha|scal|rslora|token_indices|invocation_tokens|prng_key|seed).*")
_INIT = "init_lora_weights"
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def load(twin: Any, adapter: str, stored: Mapping[str, Readable]) -> dict[str, Readable]:
    """By the model's names. It uses up the twin."""
    return trace(partial(_as_loaded, _recording(twin), adapter), stored)


def required(twin: Any, adapter: str) -> set[str]:
    """The model's names that an adapter's file must fill. It uses up the twin."""
    twin, state = _recording(twin), twin.state_dict()
    if twin.peft_config[adapter].is_prompt_learning:
        return {name for name in state if name.startswith(f"prompt_encoder.{adapter}.")}
    saved = get_peft_model_state_dict(twin, state, adapter, save_embedding_layers=False)
    return set(_as_loaded(twin, adapter, saved))


def other_settings(config: Any, saved: Mapping[str, Any]) -> list[str]:
    """Settings that change what the same weights compute."""
    return [
        f"{name} ({saved[name]} saved, {value} here)"
        for name, value in config.to_dict().items()
        if _COMPUTING.fullmatch(name)
        or (name == _INIT and changes_the_base(value, saved.get(name)))
        if name in saved and saved[name] != json.loads(json.dumps(value))
    ]


def changes_the_base(*initialisations: object) -> bool:
    return any(str(each).lower().startswith(_CHANGES_THE_BASE) for each in initialisations)


def _recording(twin: Any) -> Any:
    """Its `load_state_dict` only notes what it is given."""
    configs, twin._taken = copy.deepcopy(twin.peft_config), {}
    for prefix, module in twin.named_modules():
        vars(module)["load_state_dict"] = partial(_note, twin._taken, prefix and f"{prefix}.")
        for attribute in vars(module).keys() & {"peft_config", "_peft_config"}:
            vars(module)[attribute] = configs  # PEFT may change them
    return twin


def _note(taken: dict[str, Tensor], prefix: str, state: Mapping[str, Tensor], **_: Any) -> None:
    taken.update({prefix + name: tensor for name, tensor in state.items()})


def _as_loaded(twin: Any, adapter: str, given: dict[str, Tensor]) -> dict[str, Tensor]:
    if not is_peft_model(twin):
        given = {name.removeprefix(PREFIX): tensor for name, tensor in given.items()}
    twin._taken.clear()
    with warnings.catch_warnings(action="ignore"):
        set_peft_model_state_dict(twin, given, adapter)
    # A prompt is offered to the whole model first, and then to its encoder.
    wanted = twin.state_dict()
    placed = {id(tensor) for name, tensor in twin._taken.items() if name in wanted}
    return {n: t for n, t in twin._taken.items() if n in wanted or id(t) not in placed}
