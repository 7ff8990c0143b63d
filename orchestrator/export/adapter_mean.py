"""The adapter whose model is the mean of several adapters' models.

LoRA adds `scale * up @ down` to a weight. The mean of such products is not the product of the
means, but it is that of the factors laid side by side, whose rank is the sum of theirs.
"""

import re
from collections.abc import Mapping, Sequence
from math import sqrt
from statistics import mode
from typing import Any, NamedTuple, NoReturn

from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.export.adapters import setting_for
from orchestrator.libraries.hf_names import ADAPTER_CONFIG, PREFIX
from orchestrator.tensors.derived import Concat, Reshape, WeightedSum, cast
from orchestrator.tensors.pieces import Readable

_DOWN = re.compile(r"(.+)\.lora_(A\.weight|embedding_A)")
# Their models are linear in what they train, so each tensor is averaged by itself.
_LINEAR = {"IA3", "LN_TUNING", "TRAINABLE_TOKENS", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING"}
_VARIANT = re.compile(r"use_(?!rslora).*|alora_.*|(?!eva_|runtime_|megatron_).*_config")
_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal")  # among initialisations
_MUST_AGREE = (
    "peft_type",
    "fan_in_fan_out",
    "layer_replication",
    "target_parameters",
    "token_indices",
    "trainable_token_indices",
)
_FACTOR = re.compile(r"(?i)(^|[._])lora[._](embedding_)?(a|b|up|down)(\.|$)")


class Adapter(NamedTuple):
    config: Mapping[str, Any]
    tensors: Mapping[str, Readable]


def stack(adapters: Sequence[Adapter], dtype: str | None) -> Adapter:
    """The config of the mean, and those of its tensors that are not plain means."""
    with parsing(ADAPTER_CONFIG):
        _check_has_a_mean([each.config for each in adapters])
        last = adapters[-1]
        if last.config["peft_type"] in _LINEAR:
            return Adapter(last.config, {})
        tensors, ranks = dict[str, Readable](), dict[str, int]()
        for match in filter(None, map(_DOWN.fullmatch, last.tensors)):
            ranks[match[1].removeprefix(PREFIX)], stacked = _stack_layer(adapters, match, dtype)
            tensors |= stacked
        if odd := {name for name in last.tensors if ".lora_" in name} - tensors.keys():
            _refuse(f"{format_names(odd)} are no factors of plain LoRA")
        # The scales are in the factors now, so each layer's alpha is its rank.
        usual = mode(ranks.values())
        pattern = {f"^{re.escape(layer)}": rank for layer, rank in ranks.items() if rank != usual}
        changes = {"r": usual, "lora_alpha": usual, "use_rslora": False, "init_lora_weights": True}
        patterns = {"rank_pattern": pattern, "alpha_pattern": pattern}
        return Adapter({**last.config, **changes, **patterns, "eva_config": None}, tensors)


def adapter_tensors(names: Sequence[str]) -> list[str]:
    """Among a full model's tensors, those of adapters that have not been merged."""
    layers = {name.partition(".base_layer.")[0] + "." for name in names if ".base_layer." in name}
    prefixes = tuple(layers)
    own = (name for name in names if ".base_layer." not in name)
    return [name for name in own if _FACTOR.search(name) or name.startswith(prefixes)]


def _stack_layer(
    adapters: Sequence[Adapter], match: re.Match[str], dtype: str | None
) -> tuple[int, dict[str, Readable]]:
    down_name, layer = match[0], match[1]
    up_name, bias_name = f"{layer}.lora_{match[2].replace('A', 'B')}", f"{layer}.lora_B.bias"
    # Half precision would round the scaled factors.
    dtype = dtype or ("F64" if adapters[-1].tensors[up_name].dtype == "F64" else "F32")
    downs, ups, weights = [], [], []
    for config, tensors in adapters:
        down, up = tensors[down_name], tensors[up_name]
        rank = int(setting_for(layer, config, "r", "rank_pattern"))
        experts = down.shape[0] // rank if config.get("target_parameters") else 1
        if not down.shape[0] == up.shape[1] == experts * rank:
            _refuse(f"the factors of {layer!r} do not have the rank {rank} of their config")
        alpha = setting_for(layer, config, "lora_alpha", "alpha_pattern")
        weights.append(alpha / (sqrt(rank) if config.get("use_rslora") else rank) / len(adapters))
        # PEFT lays stacked experts out as (expert, rank) in `down`, and (rank, expert) in `up`.
        downs.append(Reshape(cast(down, dtype, down_name), (experts, rank, *down.shape[1:])))
        ups.append(WeightedSum(up_name, [up], weights[-1:], dtype))
    try:
        down, up = Concat(downs, 1), Concat(ups, 1)
    except ValueError:
        raise CheckpointError(f"the adapters differ in the shape of {layer!r}") from None
    stacked: dict[str, Readable] = {up_name: up}
    stacked[down_name] = Reshape(down, (up.shape[1], *down.shape[2:]))
    if bias_name in adapters[-1].tensors:
        biases = [each.tensors[bias_name] for each in adapters]
        stacked[bias_name] = WeightedSum(bias_name, biases, weights, dtype)
    return down.shape[1], stacked


def _check_has_a_mean(configs: Sequence[Mapping[str, Any]]) -> None:
    for key in _MUST_AGREE:
        if any((config.get(key) or None) != (configs[-1].get(key) or None) for config in configs):
            _refuse(f"they differ in {key}")
    paths = {str(path) for config in configs if (path := config.get("base_model_name_or_path"))}
    if len({path.rstrip("/").rpartition("/")[2] for path in paths}) > 1:
        _refuse(f"they were trained on the different bases {format_names(paths)}")
    for config in (each for each in configs if each["peft_type"] not in _LINEAR):
        if config["peft_type"] != "LORA":
            _refuse(f"{config['peft_type']} is not linear in its weights")
        if variants := [key for key, value in config.items() if value and _VARIANT.fullmatch(key)]:
            _refuse(f"they have {format_names(variants)}")
        if config.get("init_lora_weights") not in _KEEP_THE_BASE:
            _refuse(f"the initialisation {config['init_lora_weights']!r} depends on the rank")
        if config.get("target_parameters") and (
            config.get("rank_pattern") or config.get("alpha_pattern")
        ):
            _refuse("their files do not show which of target_parameters a pattern applies to")


def _refuse(reason: str) -> NoReturn:
    raise CheckpointError(
        f"no adapter is the mean of these, since {reason}. Average the merged models: add "
        "--merge-adapter (and --base, for adapters' folders), or merge each with PEFT first."
    )
