"""Pairs one stored model with a live one. Each stored tensor is used, or named."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from orchestrator.engines.plain import Weight
from orchestrator.formats.source import Model
from orchestrator.libraries.owners import tuner_layers
from orchestrator.restore.adapters import match_scaling
from orchestrator.restore.documents import StoredDocuments
from orchestrator.restore.mismatches import Mismatches
from orchestrator.state.frozen import shares_of
from orchestrator.state.module import EXTRA_STATE, ModuleState
from orchestrator.state.own_buffers import whole_buffers
from orchestrator.tensors.devices import boxed, load
from orchestrator.tensors.info import BUFFER
from orchestrator.tensors.pieces import Readable


@dataclass
class ModelMatch:
    live: ModuleState
    original: Model  # as the source has it
    stored: Model  # under the live names
    prefix: str  # of its names in messages
    is_weights_only: bool
    inside: str = ""  # the prefix that it had in the source, where that is a wrapper's state dict
    weights: list[tuple[Weight, Readable]] = field(default_factory=list)  # filled in place
    tensors: dict[str, Readable] = field(default_factory=dict)  # for its `load_state_dict`
    objects: dict[str, Any] = field(default_factory=dict)  # likewise
    merges: dict[str, Any] = field(default_factory=dict)  # by the prefix of a PEFT layer
    optional: set[str] = field(default_factory=set)  # names that the source need not have
    scalings: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # each with its layer
    buffers: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)  # and values
    own_buffers: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    # By layer. Format 1 holds members and this, and nothing that `load_state_dict` should see.
    format_1_extra_state: dict[str, Any] | None = None


def match_model(
    found: ModelMatch,
    documents: tuple[StoredDocuments, str] | None,
    mismatches: Mismatches,
) -> None:
    """`documents` are those of our own format, with the name that the model has there."""
    stored = found.stored
    if documents:
        found.format_1_extra_state = documents[0].format_1_extra_state(documents[1])
    _match_tensors(found, stored, mismatches)
    if stored.omitted:
        _match_omitted(found, stored, mismatches)
    if documents:
        _match_documents(found, *documents, mismatches)
    live = found.live
    wanted = {*live.objects, *(name for name, t in live.derived.items() if not t.is_meta)}
    members = (name for weight in live.members for name in weight.info.names) if wanted else ()
    absent = (
        wanted.difference(members) - found.optional - found.tensors.keys() - found.objects.keys()
    )
    absent -= stored.omitted.keys()
    if found.format_1_extra_state:
        absent = {name for name in absent if not name.endswith(EXTRA_STATE)}
    # Exports and format 1 never hold these.
    could_hold = documents and found.format_1_extra_state is None and not found.is_weights_only
    (mismatches.missing if could_hold else mismatches.absent).update(
        found.prefix + name for name in absent
    )
    if len(found.weights) < len(live.weights) and any(
        layer.merged_adapters for _, layer in tuner_layers(live.modules)
    ):
        mismatches.refusals.add(
            "an adapter is merged into weights that the checkpoint lacks; call unmerge_adapter()"
        )


def _match_tensors(found: ModelMatch, stored: Model, mismatches: Mismatches) -> None:
    live, prefix = found.live, found.prefix
    # Another tool's file holds a state dict, so it has derived what this model derives.
    derived = {*live.derived, *live.objects} if stored.derived is None else stored.derived
    is_asked = live.has_own_rules and found.format_1_extra_state is None
    if is_asked:
        found.tensors = {name: stored.tensors[name] for name in derived if name in stored.tensors}
    used = {id(tensor) for tensor in found.tensors.values()}
    members = {id(member.member): member.info for member in live.members}
    left_out = set(map(id, live.left_out))
    for weight in (*live.weights, *live.left_out):
        info, member = weight.info, members.get(id(weight.member), weight.info)
        known = info.names if member is info else dict.fromkeys(info.names + member.names)
        names = [name for name in known if name in stored.tensors]
        saved = [stored.tensors[name] for name in names if name not in found.tensors]
        used.update(map(id, saved))
        if stored.omitted and stored.omitted.keys() & info.names:
            continue
        if not saved:
            is_needed = id(weight) not in left_out and info.name not in found.optional
            if is_needed and not (names and weight.is_live):
                mismatches.missing.add(prefix + info.name)
        elif info.role != BUFFER and _is_integer(saved[0].dtype) != _is_integer(info.dtype):
            dtypes = f"{saved[0].dtype} saved, {info.dtype} here"
            mismatches.refusals.add(f"{prefix + info.name!r} is quantized on one side ({dtypes})")
        elif all(tensor.shape == info.shape for tensor in saved):
            found.weights.append((weight, saved[0]))
            if len(saved) > 1 and _differ(weight, saved):
                mismatches.conflicts.add(
                    f"{' and '.join(repr(prefix + name) for name in names)} are tied here, but "
                    "differ in the checkpoint (untie them to load both)"
                )
        elif info.role == BUFFER and is_asked and weight.is_live:
            found.tensors[info.name] = saved[0]  # such a model may resize it
        elif id(weight) not in left_out:
            shapes = f"{list(saved[0].shape)} saved, {list(info.shape)} here"
            mismatches.wrong_shape.add(f"{prefix + info.name!r} ({shapes})")
    for name, tensor in stored.tensors.items():
        if id(tensor) not in used:
            used.add(id(tensor))
            if is_asked and name in stored.buffers:
                found.tensors[name] = tensor  # or register it
            else:
                mismatches.unexpected.add(prefix + name)


def _match_omitted(found: ModelMatch, stored: Model, mismatches: Mismatches) -> None:
    live, prefix = found.live, found.prefix
    mismatches.digests |= {prefix + name: digest for name, digest in stored.omitted.items()}
    for each in (*live.weights, *live.left_out, *live.derived_tensors()):
        for name in stored.omitted.keys() & each.info.names:
            _, shares = mismatches.omitted.get(prefix + name, ((), {}))
            mismatches.omitted[prefix + name] = (each.info.shape, {**shares, **shares_of(each)})


def _is_integer(dtype: str) -> bool:
    return dtype.startswith(("I", "U"))


def _differ(weight: Weight, saved: Sequence[Readable]) -> bool:
    """Other formats store a tie under each of its names. Each rank compares its own pieces."""
    first, *others = {id(tensor): tensor for tensor in saved}.values()
    for other in others:
        for region, view in weight.pieces:
            for box, _ in boxed(region, view, first.shape):
                a, b = (load(each, box).to(view.dtype).view(-1) for each in (first, other))
                if not torch.equal(a.view(torch.uint8), b.view(torch.uint8)):
                    return True
    return False


def _match_documents(
    found: ModelMatch, stored: StoredDocuments, model: str, mismatches: Mismatches
) -> None:
    live = found.live

    def read(name: str) -> Any:
        return stored.read(name, stored.versions(name)[0])

    places = {prefix for prefix, _ in live.modules}
    for entry in stored.under(prefix := f"module/{model}/"):
        place = entry[: entry.rfind(".") + 1]
        if entry in live.objects or (live.has_own_rules and place in places):
            found.objects[entry] = read(prefix + entry)
            is_others = not stored.is_own(prefix + entry) and not found.is_weights_only
            if is_others and len(stored.versions(prefix + entry)) > 1:
                mismatches.from_first_rank.add(found.prefix + entry)
        else:
            mismatches.unexpected.add(found.prefix + entry)
    for layer in places.intersection(stored.under(prefix := f"merged/{model}/")):
        found.merges[layer] = read(prefix + layer)
    if (name := f"own_buffers/{model}") in stored.names and stored.is_own(name):
        own = {} if found.is_weights_only else read(name)
        for name, buffer in whole_buffers(weight for weight, _ in found.weights):
            if name in own and own[name].shape == buffer.shape:
                found.own_buffers[name] = (buffer, own[name])
    found.scalings = match_scaling(live, found.stored, stored, model, mismatches)
