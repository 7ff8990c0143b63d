"""Pairs a stored model's tensors, buffers and adapters with a live model. Each is used or named."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.engines.plain import Weight
from orchestrator.errors import format_list, parsing
from orchestrator.formats.source import Model
from orchestrator.libraries.hf_names import ADAPTER_CONFIG, adapter_path
from orchestrator.libraries.owners import has_adapters, is_peft_model, scaling_state, tuner_layers
from orchestrator.libraries.wrappers import is_a
from orchestrator.restore.mismatches import Mismatches
from orchestrator.restore.stored import StoredState
from orchestrator.restore.targets import BUFFERS, ModelMatch
from orchestrator.state.buffers import (
    SavedBuffer,
    are_close,
    sample_of,
    settings_of,
    small_host_copies,
    unsaved,
    whole_buffers,
)
from orchestrator.state.frozen import shares_of
from orchestrator.state.module import ModuleState
from orchestrator.tensors.devices import boxed, load
from orchestrator.tensors.info import BUFFER
from orchestrator.tensors.pieces import Readable


def match_model(found: ModelMatch, stored: StoredState | None, mismatches: Mismatches) -> None:
    """Fill in `found`. `stored` is None if the source is another tool's."""
    live, omitted = found.live, found.stored.omitted
    _match_tensors(found, mismatches)
    if omitted:
        _match_omitted(found, mismatches)
    if stored:
        _match_non_tensor_state(found, stored, mismatches)
        _match_scaling(found, stored, mismatches)
    absent = live.added_names().difference(found.optional, found.tensors, found.objects, omitted)
    could_hold = stored and not found.is_weights_only  # an export never holds these
    (mismatches.missing if could_hold else mismatches.absent).update(
        found.prefix + name for name in absent
    )
    if len(found.weights) < len(live.weights) and any(
        layer.merged_adapters for _, layer in tuner_layers(live.modules)
    ):
        mismatches.refusals.add(
            "an adapter is merged into weights that the checkpoint lacks; call unmerge_adapter()"
        )


def _match_tensors(found: ModelMatch, mismatches: Mismatches) -> None:
    live, stored, prefix = found.live, found.stored, found.prefix
    # Another tool's file holds a state dict, so it has derived what this model derives.
    derived = {*live.derived, *live.objects} if stored.derived is None else stored.derived
    if live.has_own_rules:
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
            mismatches.refusals.add(
                f"{prefix + info.name!r} is quantized in only one of the model and the checkpoint "
                f"({dtypes})"
            )
        elif all(tensor.shape == info.shape for tensor in saved):
            found.weights.append((weight, saved[0]))
            if len(saved) > 1 and _differ(weight, saved):
                mismatches.conflicts.add(
                    f"{' and '.join(repr(prefix + name) for name in names)} are tied here, but "
                    "differ in the checkpoint (untie them to load both)"
                )
        elif info.role == BUFFER and live.has_own_rules and weight.is_live:
            found.tensors[info.name] = saved[0]  # such a model may resize it
        elif id(weight) not in left_out:
            shapes = f"{list(saved[0].shape)} saved, {list(info.shape)} here"
            mismatches.wrong_shape.add(f"{prefix + info.name!r} ({shapes})")
    for name, tensor in stored.tensors.items():
        if id(tensor) not in used:
            used.add(id(tensor))
            if live.has_own_rules and name in stored.buffers:
                found.tensors[name] = tensor  # or register it
            else:
                mismatches.unexpected.add(prefix + name)


def _match_omitted(found: ModelMatch, mismatches: Mismatches) -> None:
    live, stored, prefix = found.live, found.stored, found.prefix
    mismatches.digests |= {prefix + name: digest for name, digest in stored.omitted.items()}
    for each in (*live.weights, *live.left_out, *live.derived_tensors()):
        for name in stored.omitted.keys() & each.info.names:
            _, shares = mismatches.omitted.get(prefix + name, ((), {}))
            mismatches.omitted[prefix + name] = (each.info.shape, {**shares, **shares_of(each)})


def _is_integer(dtype: str) -> bool:
    return dtype.startswith(("I", "U"))


def _differ(weight: Weight, saved: Sequence[Readable]) -> bool:
    """Whether the stored copies of a tied weight differ in this rank's pieces.

    Other formats store a tied weight under each of its names.
    """
    first, *others = {id(tensor): tensor for tensor in saved}.values()
    for other in others:
        for region, view in weight.pieces:
            for box, _ in boxed(region, view, first.shape):
                a, b = (load(each, box).to(view.dtype).view(-1) for each in (first, other))
                if not torch.equal(a.view(torch.uint8), b.view(torch.uint8)):
                    return True
    return False


def _match_non_tensor_state(found: ModelMatch, stored: StoredState, mismatches: Mismatches) -> None:
    live, model = found.live, found.saved_as
    places = {prefix for prefix, _ in live.modules}
    for entry in stored.under(prefix := f"module/{model}/"):
        place = entry[: entry.rfind(".") + 1]
        if entry in live.objects or (live.has_own_rules and place in places):
            found.objects[entry] = stored.read(prefix + entry)
            is_others = not stored.is_own(prefix + entry) and not found.is_weights_only
            if is_others and len(stored.versions(prefix + entry)) > 1:
                mismatches.from_first_rank.add(found.prefix + entry)
        else:
            mismatches.unexpected.add(found.prefix + entry)
    for layer in places.intersection(stored.under(prefix := f"merged/{model}/")):
        found.merges[layer] = stored.read(prefix + layer)
    if (name := f"own_buffers/{model}") in stored.names and stored.is_own(name):
        own = {} if found.is_weights_only else stored.read(name)
        for name, buffer in whole_buffers(weight for weight, _ in found.weights):
            if name in own and own[name].shape == buffer.shape:
                found.own_buffers[name] = (buffer, own[name])


def _match_scaling(found: ModelMatch, stored: StoredState, mismatches: Mismatches) -> None:
    """Find each adapter's saved scaling, which `set_scale` changes and no state dict holds.

    Another config is a conflict, since its exports would not compute what the model does.
    """
    live = found.live
    others = _other_configs(live.engine.module, found.stored)
    by_layer: dict[str, Any] = {}
    if (name := f"scaling/{found.saved_as}") in stored.names:
        for rank in reversed(stored.versions(name)):
            by_layer |= stored.read(name, rank)
    for prefix, layer in tuner_layers(live.modules):
        here, there = scaling_state(layer), by_layer.get(prefix, {})
        for adapter in here.keys() & there.keys():
            old, new = there[adapter], here[adapter]
            differing = [k for k in old.keys() & new.keys() - {"scaling"} if old[k] != new[k]]
            if differing:
                others.setdefault(
                    adapter, [f"{k} ({old[k]} saved, {new[k]} here)" for k in differing]
                )
            elif adapter not in others:
                found.scalings.append((layer, {adapter: old["scaling"]}))
    for adapter, settings in others.items():
        mismatches.conflicts.add(
            f"the adapter {adapter!r} differs in {format_list(settings)} (configure it as it was)"
        )


def _other_configs(module: Any, saved: Model) -> dict[str, list[str]]:
    if not has_adapters(module):
        return {}
    from orchestrator.libraries.peft import other_settings

    others = {}
    for adapter, config in module.peft_config.items():
        # transformers puts the active adapter at the top, whatever its name.
        is_alone = not is_peft_model(module) and len(module.peft_config) == 1
        path = ADAPTER_CONFIG if is_alone else adapter_path(adapter, ADAPTER_CONFIG)
        if path in saved.files and (is_alone or is_peft_model(module)):
            # The base is restored too, so it does not matter how the adapter was initialised.
            fields = {k: v for k, v in saved.read_json(path).items() if k != "init_lora_weights"}
            others[adapter] = other_settings(config, fields)
    return {adapter: settings for adapter, settings in others.items() if settings}


def match_buffers(found: ModelMatch, stored: StoredState | None, mismatches: Mismatches) -> None:
    """Decide what each non-persistent buffer should hold, in case `to_empty` has wiped it."""
    live, prefix = found.live, found.prefix
    buffers = [*unsaved(live.modules)]
    on_host = small_host_copies({name: buffer for name, _, buffer in buffers})
    for name, module, buffer in buffers:
        old = _saved_buffer(stored, f"buffer/{found.saved_as}/{name}") if stored else None
        old = old if old and old.sample[0] == buffer.shape else None
        if old and old.is_like(on_host.get(name, buffer)) and not old.is_cache:
            continue
        before = (old and old.settings) or {}
        changed = [k for k, v in settings_of(module).items() if repr(before.get(k, v)) != repr(v)]
        values = old.values if old else None
        if (initial := _as_initialised(live, name)) is not None:
            if are_close(initial, buffer):
                continue  # it is what the live config makes it
            is_usable = old and values is not None and not (changed or old.is_cache)
            values = values if is_usable else initial
        elif old and not old.is_cache and (changed or values is None):
            why = f"its module differs in {format_list(changed)}" if changed else "was not stored"
            mismatches.cannot_go_on[BUFFERS] = (
                f"the buffer {prefix + name!r}, which is not persistent, differs from the saved "
                f"model's, and {why} (after to_empty(), compute it before restore())"
            )
            continue
        if values is not None:
            found.buffers.append((buffer, values))
            # Memory that is blank shows that nobody has computed it.
            if len(set(map(repr, sample_of(buffer)[1]))) > 1 and not (old and old.is_cache):
                mismatches.refilled.add(prefix + name)


def _saved_buffer(stored: StoredState, name: str) -> SavedBuffer | None:
    """Read a saved buffer. One that differed between other ranks says nothing about this rank's."""
    if name not in stored.names or not (stored.is_own(name) or len(stored.versions(name)) == 1):
        return None
    with parsing(name):
        return SavedBuffer(*stored.read(name))


def _as_initialised(live: ModuleState, name: str) -> Tensor | None:
    """Compute what transformers would put into the buffer, if it knows how."""
    above = [
        module
        for prefix, module in live.modules
        if name.startswith(prefix)
        and is_a(module, "transformers.modeling_utils", "PreTrainedModel")
    ]
    if not above:
        return None
    from orchestrator.libraries.transformers import with_initial_buffers

    key = name.rpartition(".")[2]
    owner = dict(live.modules)[name.removesuffix(key)]
    initial: Tensor = with_initial_buffers(above[-1], owner)._buffers[key]
    is_set = initial._version or not are_close(initial, owner.get_buffer(key))
    return initial if is_set and initial.shape == owner.get_buffer(key).shape else None
