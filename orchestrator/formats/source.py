"""What a checkpoint offers, whichever tool wrote it: its tensors, and the models among them."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, TypeVar

from orchestrator.errors import CheckpointError, format_names, parsing
from orchestrator.formats import limits
from orchestrator.formats.containers.torch_zip import Archives
from orchestrator.storage import Location
from orchestrator.tensors.pieces import Readable, chunk_boxes, read_raw
from orchestrator.util.threads import default_workers, prefetch_map

OTHER_STEPS = "whether all ranks' files are from the same step"
NO_CHECKSUMS = "flipped bytes, or shards from another step"
MASTER = "fp32_param"  # among a parameter's optimizer state: the weight itself, before rounding

_WRAPPERS = {
    "_orig_mod",
    "_orig_module",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_fpw_module",
}
_OPTIMIZER = re.compile(r"(.*\.)?optim\w*\.(.*\.)?(state|param_groups)\..*")

Value = TypeVar("Value")
_BY_WAY_OF_DCP = "Consolidate it with --format dcp, and then consolidate that folder."
_USUAL_NAMES = ("model", "state_dict", "model_state_dict", "model_state", "module")


class WeightSet(NamedTuple):
    """A safetensors file, or an index and its shards."""

    tensors: Mapping[str, Readable]
    metadata: Mapping[str, str] = {}


@dataclass(frozen=True)
class Model:
    tensors: Mapping[str, Readable]  # tied names hold the same object
    buffers: frozenset[str] = frozenset()  # where the format tells them from parameters
    # Those that the model's `state_dict()` made, where the format tells them from its weights.
    derived: frozenset[str] | None = None
    live_dtypes: Mapping[str, str] = field(default_factory=dict)
    omitted: Mapping[str, str] = field(default_factory=dict)  # digests of frozen weights, by name
    # Entries of its state dict that our format keeps apart. None for one that is no tensor.
    extra_state: Callable[[], Mapping[str, Readable | None]] = dict
    files: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)  # config, tokenizer
    # Further weights, by their paths: a second adapter, or the head of a sentence model.
    parts: Mapping[str, Callable[[], WeightSet]] = field(default_factory=dict)
    # Of a Hugging Face folder: the name of the weights' file, and that file's metadata.
    file_name: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    is_ordered: bool = True  # as its state dict was

    @property
    def parameters(self) -> int:
        return count_elements(t for name, t in self.tensors.items() if name not in self.buffers)

    def read_json(self, name: str) -> dict[str, Any]:
        with parsing(name):
            return dict(limits.parse_json(self.files[name]()))


def count_elements(tensors: Iterable[Readable]) -> int:
    """Count the elements of `tensors`, with tied tensors counted once."""
    return sum(prod(tensor.shape) for tensor in {id(t): t for t in tensors}.values())


@dataclass(frozen=True)
class Source:
    format: str
    folder: Location
    tensors: Mapping[str, Readable]  # all of them, under dotted names
    models: Mapping[str, Model]
    step: int | None = None
    ranks: int | None = None
    file: Location | None = None  # if it is that alone
    own_files: Collection[str] = ()  # in `folder`, those that the tensors come from
    # The tensors that an index lists in vain, each with the file that should hold it.
    absent: Mapping[str, str] = field(default_factory=dict)
    missing_index: Location | None = None  # if it is one shard of several
    left_out: Mapping[str, Location] = field(default_factory=dict)  # files that no model takes
    notes: tuple[str, ...] = ()
    # Another tool's optimizers, schedulers and so on, as plain values with tensors still unread.
    state: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    random_states: Sequence[Callable[[], Any]] = ()  # by rank
    archives: Archives = field(default_factory=Archives)  # the `torch.save` files opened so far
    undetectable: Sequence[str] = ()  # faults of which the format holds no evidence
    read_rest: Callable[[], object] = list  # opens and checks what `tensors` does not cover

    @property
    def place(self) -> Location:
        return self.file or self.folder

    def unchecked(self) -> list[str]:
        """Return the faults that no check could find. Reading more files may add to them."""
        return list(dict.fromkeys([*self.undetectable, *self.archives.unchecked()]))

    def verify_reads(self) -> None:
        """Check the CRCs of what has been read. No value can be trusted before this passes."""
        self.archives.verify_reads()

    def verify_rest(self) -> None:
        """Check everything that reading `tensors` does not."""
        self.read_rest()
        self.archives.verify()

    def verify(self) -> int:
        """Read everything, and check all that the format allows. Returns the tensors' bytes."""
        chunks = ((tensor, box) for tensor in self.tensors.values() for box in chunk_boxes(tensor))
        size = sum(prefetch_map(lambda chunk: read_raw(*chunk).nbytes, chunks, default_workers()))
        self.verify_rest()
        return size


def plain_names(wrapped: Iterable[str]) -> dict[str, str]:
    names = {
        name: ".".join(part for part in name.split(".") if part not in _WRAPPERS)
        for name in wrapped
    }
    # Unlike the others, DDP's wrapper has a name that a real submodule may have.
    if all(name.startswith("module.") for name in names.values()):
        names = {name: plain.removeprefix("module.") for name, plain in names.items()}
    if len(set(names.values())) < len(names):
        raise CheckpointError("two tensors have the same name once their wrappers are removed")
    return names


def plain_model(tensors: Mapping[str, Readable], buffers: Iterable[str] = ()) -> Model:
    names = plain_names(tensors)
    return Model(
        {names[name]: tensor for name, tensor in tensors.items()},
        frozenset(names[name] for name in buffers if name in names),
    )


def models_in(
    tensors: Mapping[str, Readable], paths: Mapping[str, Sequence[object]]
) -> dict[str, Model]:
    """Split a flattened state dict into its models. `paths` has the nesting, where known."""
    in_groups = (key for key, path in paths.items() if "param_groups" in path)
    optimizers = tuple({key.partition("param_groups.")[0] + "state." for key in in_groups})
    keys = [
        key for key in tensors if not key.startswith(optimizers) and not _OPTIMIZER.fullmatch(key)
    ]
    # With only the keys to go by, `model.` is a container unless something stands beside it.
    is_nested = all(key.startswith("model.") for key in keys) or (
        len(keys) < len(tensors) and any(key.startswith("model.model.") for key in keys)
    )
    containers: dict[str, dict[str, Readable]] = defaultdict(dict)
    for key in keys:
        *outer, name = paths.get(key) or (key.split(".", 1) if is_nested else [key])
        containers[".".join(map(str, outer))][str(name)] = tensors[key]
    # Step counts and RNG states are tensors too, but no model consists of those alone.
    with_weights = {
        name: found
        for name, found in containers.items()
        if any(tensor.shape and "F" in tensor.dtype for tensor in found.values())
    }
    return {name: plain_model(found) for name, found in (with_weights or containers).items()}


def usual_model(source: Source) -> Model | None:
    """Return the only model, or the only one with a usual name such as `model`."""
    names = list(source.models)
    for usual in _USUAL_NAMES if len(names) > 1 else ():
        if called := [name for name in names if name.rpartition(".")[2] == usual]:
            return source.models[called[0]] if len(called) == 1 else None
    return source.models[names[0]] if len(names) == 1 else None


def select(source: Source, prefix: str | None, option: str = "--select") -> Model:
    usual = usual_model(source)
    if prefix is None:
        if usual:
            return usual
        if not source.models and source.format == "orchestrator":
            raise CheckpointError(
                f"{source.place} holds no model, but state= alone. {_BY_WAY_OF_DCP}"
            )
        if not source.models:
            raise CheckpointError(f"{source.place} holds no model; choose tensors with {option}")
        choices = format_names(source.models)
        raise CheckpointError(
            f"{source.place} holds several models; choose with {option}: {choices}"
        )
    prefix = prefix.strip().removesuffix(".")
    if prefix in source.models:
        return source.models[prefix]
    if source.format == "orchestrator" and prefix.startswith("state."):
        raise CheckpointError(
            f"{prefix!r} is part of an entry of state=, whose tensors that were not sharded would "
            f"be missing. {_BY_WAY_OF_DCP}"
        )
    # A part of a model is not what the config and tokenizer describe, so they stay behind.
    for whole in (Model(source.tensors), usual):
        if whole and (part := _under(whole.tensors, f"{prefix}.")):
            buffers = _under(dict.fromkeys(whole.buffers), f"{prefix}.")
            is_plain = source.format == "orchestrator"  # so a `module` in it is a real submodule
            return Model(part, frozenset(buffers)) if is_plain else plain_model(part, buffers)
    starts = {name.partition(".")[0] for name in source.tensors}
    raise CheckpointError(
        f"no tensor's name starts with {prefix + '.'!r}; try {format_names(starts)}"
    )


def _under(named: Mapping[str, Value], prefix: str) -> dict[str, Value]:
    return {name.removeprefix(prefix): v for name, v in named.items() if name.startswith(prefix)}
