"""`average`: the export of the last checkpoint, with each weight replaced by its mean over all.

LoRA adds `scale * up @ down` to a weight. The mean of such products is not the product of the
means, but it is that of the factors laid side by side, whose rank is the sum of theirs.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import sqrt
from statistics import mode
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.export.adapters import setting_for
from orchestrator.export.consolidation import Consolidation, ConsolidationRequest
from orchestrator.export.layout import Export, WeightFile, json_bytes
from orchestrator.formats import limits
from orchestrator.formats.containers.safetensors import read_header
from orchestrator.formats.detect import holds_checkpoint
from orchestrator.libraries.hf_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PREFIX, set_of
from orchestrator.storage import Location
from orchestrator.tensors import dtypes
from orchestrator.tensors.derived import Concat, Reshape, WeightedSum, cast
from orchestrator.tensors.dtypes import Array
from orchestrator.tensors.pieces import Readable, have_same_bytes, read_numbers
from orchestrator.tensors.regions import Box, Shape

_COUNTERS = ("I64", "BOOL")  # and masks; other types may be quantized weights
_MARK = "mean_of"  # in the metadata of the files

Tensors = dict[tuple[str, str], Readable]  # by the name of their file, were it not sharded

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


@dataclass(frozen=True, eq=False)
class Mean:
    name: str
    parts: Sequence[Readable]
    dtype: str
    shape: Shape

    def fill(self, box: Box, out: Array) -> None:
        try:
            mean = self._mean(box, np.float32, over="raise")
        except FloatingPointError:  # of the sum, as a mask of the lowest float causes
            mean = self._mean(box, np.float64, over="ignore")
        sources = {part.dtype for part in self.parts}
        out[...] = dtypes.round_to(mean, self.dtype, self.name, sources).reshape(box.size)

    def _mean(self, box: Box, least: type, over: Literal["raise", "ignore"]) -> Array:
        first = read_numbers(self.parts[0], box).reshape(-1)
        total, is_frozen = first.astype(np.promote_types(first.dtype, least)), True
        with np.errstate(over=over, invalid="ignore"):
            for part in self.parts[1:]:
                total += (values := read_numbers(part, box).reshape(-1))
                is_frozen = is_frozen and np.array_equal(values, first)
        total /= len(self.parts)
        return first if is_frozen else total  # summing would round a frozen weight


class Averaging(Consolidation):
    def __init__(
        self, request: ConsolidationRequest, earlier: Sequence[tuple[Location, ...]]
    ) -> None:
        super().__init__(request, hold=True)  # a job may prune meanwhile
        own = _tensors_of(self.export)
        # A merge into 16 bits would round each model before the mean is taken.
        is_widened = request.options.merge and all(t.dtype != "F64" for t in own.values())
        options = replace(request.options, dtype="F32" if is_widened else None)
        self.parts = [
            Consolidation(replace(request, path_chain=each, options=options), hold=True)
            for each in (*earlier, request.path_chain)
        ]
        self.sources += [source for part in self.parts for source in part.sources]
        self.notes = [*dict.fromkeys(note for each in (self, *self.parts) for note in each.notes)]
        exports = [_tensors_of(part.export) for part in self.parts]
        for part, tensors in zip(self.parts, exports, strict=True):
            self._check_alike(part, "only one has", tensors.keys() ^ own.keys())
        means, configs = self._stack_adapters(exports)
        for part, tensors in zip(self.parts, exports, strict=True):
            reshaped = [key for key in own.keys() - means if tensors[key].shape != own[key].shape]
            self._check_alike(part, "they differ in the shape of", reshaped)
        for key in own.keys() - means:
            means[key] = self._mean(key[1], [each[key] for each in exports], own[key])
        files = [
            WeightFile(
                file.name,
                {name: means[_set(file.name), name] for name in file.tensors},
                {**file.metadata, _MARK: str(len(self.parts))},
            )
            for file in self.export.weights
        ]
        small_files = {**self.export.small_files, **configs}
        self.export = replace(self.export, weights=files, small_files=small_files)

    def _stack_adapters(
        self, exports: Sequence[Tensors]
    ) -> tuple[Tensors, dict[str, Callable[[], bytes]]]:
        """Return the adapters' tensors that are not plain means, and their new configs."""
        stacked: Tensors = {}
        configs = {}
        for path in dict.fromkeys(path for path, _ in exports[-1]):
            held = [{n: t for (at, n), t in each.items() if at == path} for each in exports]
            config = path.removesuffix(ADAPTER_WEIGHTS) + ADAPTER_CONFIG
            if not all(config in part.export.small_files for part in self.parts):
                _check_has_no_trained_adapter(held)
                continue
            with parsing(config):
                read = [limits.parse_json(each.export.small_files[config]()) for each in self.parts]
            mean = _stack([*map(Adapter, read, held)], self.request.options.dtype)
            stacked |= {(path, name): tensor for name, tensor in mean.tensors.items()}
            configs[config] = json_bytes(mean.config).__bytes__
        return stacked, configs

    def _check_alike(
        self, part: Consolidation, fault: str, keys: Collection[tuple[str, str]]
    ) -> None:
        if keys:
            raise CheckpointError(
                f"{part.request.path_chain[-1]} and {self.request.path_chain[-1]} are not of the "
                f"same model: {fault} {format_names({name for _, name in keys})}"
            )

    def _mean(self, name: str, parts: Sequence[Readable], last: Readable) -> Readable:
        if all(part.dtype in dtypes.CASTABLE for part in parts):
            return Mean(name, parts, last.dtype, last.shape)
        if last.dtype not in _COUNTERS and not all(have_same_bytes(p, last) for p in parts):
            raise CheckpointError(
                f"{name!r} is {dtypes.torch_name(last.dtype)} and differs between the checkpoints, "
                "so it has no mean. Average the weights before they are quantized."
            )
        return last


def _check_has_no_trained_adapter(models: Sequence[Mapping[str, Readable]]) -> None:
    for name in _adapter_tensors(list(models[-1])):
        if not all(have_same_bytes(each[name], models[-1][name]) for each in models):
            raise CheckpointError(
                f"{name!r} belongs to an adapter that has no {ADAPTER_CONFIG} here, and the mean "
                "of its factors is not that of the models. Merge each adapter into its model first."
            )


def check_is_no_checkpoint(destination: Location) -> None:
    """Refuse a checkpoint as the destination, as `average checkpoint-*` would make the last one."""
    files = [destination / name for name in destination.names() if name.endswith(".safetensors")]
    is_a_mean = any(_MARK in read_header(file).metadata for file in files)
    if holds_checkpoint(destination) and not is_a_mean:
        raise CheckpointError(f"{destination} holds a checkpoint; name a new folder as DST")


def _tensors_of(export: Export) -> Tensors:
    return {(_set(f.name), name): t for f in export.weights for name, t in f.tensors.items()}


def _set(path: str) -> str:
    return set_of(path) or path


class Adapter(NamedTuple):
    config: Mapping[str, Any]
    tensors: Mapping[str, Readable]


def _stack(adapters: Sequence[Adapter], dtype: str | None) -> Adapter:
    """Return the config of the adapters' mean, and its tensors that are not plain means."""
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
            _refuse(f"{format_names(odd)} are not the A and B matrices of plain LoRA")
        # The scales are in the factors now, so each layer's alpha is its rank.
        usual = mode(ranks.values())
        pattern = {f"^{re.escape(layer)}": rank for layer, rank in ranks.items() if rank != usual}
        changes = {"r": usual, "lora_alpha": usual, "use_rslora": False, "init_lora_weights": True}
        patterns = {"rank_pattern": pattern, "alpha_pattern": pattern}
        return Adapter({**last.config, **changes, **patterns, "eva_config": None}, tensors)


def _adapter_tensors(names: Sequence[str]) -> list[str]:
    """Return the names of a full model's tensors that belong to unmerged adapters."""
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
        has_patterns = config.get("rank_pattern") or config.get("alpha_pattern")
        if config.get("target_parameters") and has_patterns:
            _refuse("their files do not show which of target_parameters a pattern applies to")


def _refuse(reason: str) -> NoReturn:
    raise CheckpointError(
        f"these adapters cannot be averaged into one adapter, since {reason}. Average the merged "
        "models: add --merge-adapter (and --base, for adapters' folders), or merge each with PEFT "
        "first."
    )
