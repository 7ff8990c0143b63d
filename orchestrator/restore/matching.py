"""Pairs a checkpoint's tensors and non-tensor state with the live state, and changes nothing."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from orchestrator.control.world import CALLERS, RankInfo
from orchestrator.errors import CheckpointError, format_names, parsing, reading
from orchestrator.export.opening import open_source
from orchestrator.formats.detect import is_ours
from orchestrator.formats.ours.checkpoint import Checkpoint
from orchestrator.formats.source import Model, Source, usual_model
from orchestrator.restore import skipping, upgrade
from orchestrator.restore.choosing import RestoreRequest
from orchestrator.restore.foreign_training import match_training
from orchestrator.restore.foreign_weights import use_live_names
from orchestrator.restore.mismatches import Mismatches
from orchestrator.restore.models import match_buffers, match_model
from orchestrator.restore.optimizers import Scheduled, match_optimizers
from orchestrator.restore.resharding import buffer_names, join_ranks, lacks_layers, reshard
from orchestrator.restore.stored import StoredState
from orchestrator.restore.targets import BUFFERS, Match, ModelMatch, Restored, Targets
from orchestrator.state import loaders
from orchestrator.state.accumulation import GRADIENTS
from orchestrator.state.extras import (
    LiveDict,
    MainRankState,
    Refill,
    belongs_to_rank,
    is_of_another_generator,
    items_of,
    naming,
    states_in,
)
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.state.sharded import holds_sharded
from orchestrator.state.training_state import RNG
from orchestrator.storage import Location

_OPTIMIZER_FILE = re.compile(r"(.*[-_])?optim(izer|_states)?([-_].*)?(\.(pt|pth|bin))?")


def match(rank: RankInfo, targets: Targets, folder: Location, request: RestoreRequest) -> Match:
    """Pair this rank's live state with what the folder holds, and note each mismatch."""
    wanted = skipping.without(targets, request.skip)
    with reading():
        if is_ours(folder) or not (folder.is_folder() or folder.is_file()):  # or was, until pruned
            found = _match_ours(rank, wanted, Checkpoint(folder), request)
        else:
            found = _match_foreign(rank, wanted, folder, request)
        reshard(found, wanted)
    if found.is_weights_only and not targets.state.traits():
        raise CheckpointError(
            "this would load weights alone, and the Checkpointer was given no model. Pass "
            "resume=True to fill state= from another tool's checkpoint, and leave out weights_only."
        )
    if request.skip:
        found.mismatches.skip = request.skip
        found.mismatches.choices = skipping.choices(targets) | found.mismatches.unused
        skipped = targets.statefuls.keys() - wanted.statefuls.keys()
        found.mismatches.unused -= {name.partition("/")[2] for name in skipped}
        skipping.keep_base_values(found, wanted)
    return found


def _match_ours(
    rank: RankInfo, targets: Targets, checkpoint: Checkpoint, request: RestoreRequest
) -> Match:
    manifest, mismatches = checkpoint.manifest, Mismatches(request.strict)
    restored = Restored(manifest.step, str(checkpoint.folder), manifest.metrics)
    found = Match(restored, request.weights_only, mismatches, checkpoint.entries)
    found.manifest, found.skip, mismatches.id = manifest, request.skip, manifest.lineage.id
    if manifest.non_finite:
        mismatches.notes.add(f"it has diverged: {format_names(manifest.non_finite)} are not finite")
    stored = upgrade.open_state(checkpoint, rank, targets.placement)
    checkpoint.open_ahead(min(stored.own_ranks, default=rank.index))
    models = {name: checkpoint.model(name) for name in manifest.models}
    used = _match_models(found, targets, models, stored)
    if not found.is_weights_only:
        _match_non_tensor_state(found, targets, stored, rank.group_size)
        upgrade.check_optimizers(found)
        mismatches.unused |= models.keys() - used
    if per_rank := set(manifest.per_rank) & {
        *used,
        *(each.name for each in targets.optimizers if not found.is_weights_only),
    }:
        own = stored.own_ranks
        entries = (f"engine/{name}" if name in used else f"optimizer/{name}" for name in per_rank)
        is_same_rank = len(own) == 1 and all(map(stored.is_own, stored.names.intersection(entries)))
        if is_same_rank and _is_sharded_as_saved(found, checkpoint):
            checkpoint.read_as(own[0])
        elif not found.is_weights_only:
            mismatches.from_first_rank |= per_rank
    return found


def _is_sharded_as_saved(found: Match, checkpoint: Checkpoint) -> bool:
    return all(
        checkpoint.entries[weight.info.key][1].tiling.has(region)
        for model in found.models
        for weight, _ in model.weights
        if weight.info.key in checkpoint.entries
        for region, _ in weight.pieces
    )


def _match_foreign(
    rank: RankInfo, targets: Targets, folder: Location, request: RestoreRequest
) -> Match:
    source, main_models = open_source(folder), targets.state.main_models
    models = dict(source.models)
    if len(main_models) == 1 and (usual := usual_model(source)):
        # Under Lightning's `WeightAveraging`, the usual model is the average of the trained one.
        trained = models.get("current_model_state", usual) if request.resume else usual
        models.setdefault(main_models[0], trained)
    restored = Restored(source.step, str(folder), {})
    found = Match(restored, not request.resume, Mismatches(request.strict))
    found.verify_reads, found.skip = source.verify_reads, request.skip
    found.mismatches.notes.update(source.notes)
    used = [models[name] for name in _match_models(found, targets, models, None)]
    if request.resume:
        match_training(found, rank, targets, source, request.step)
        taken = tuple(f"{name.removeprefix('state/')}." for name in found.states)  # by a Stateful
        others = (name for name, model in source.models.items() if model not in used)
        found.mismatches.unused |= {*others}
        found.mismatches.unused -= {n for n in found.mismatches.unused if f"{n}.".startswith(taken)}
        source.verify_reads()  # of the small state, before it is believed
    elif targets.state.torch_optimizers and not request.weights_only and _has_optimizer(source):
        found.mismatches.notes.add(
            "only the weights were loaded. The source's optimizer is another tool's, so this one "
            "and the step start afresh. Pass resume=True to continue that run or, if this is "
            "meant, weights_only=True."
        )
    return found


def _has_optimizer(source: Source) -> bool:
    of_models = {id(t) for model in source.models.values() for t in model.tensors.values()}
    others = [name for name, tensor in source.tensors.items() if id(tensor) not in of_models]
    beside = filter(_OPTIMIZER_FILE.fullmatch, source.folder.names())
    return any("optim" in name for name in (*others, *source.state, *beside))


def _match_models(
    found: Match, targets: Targets, models: Mapping[str, Model], stored: StoredState | None
) -> set[str]:
    """Match each live model, and return the names of the stored models that were used."""
    main_models, used = targets.state.main_models, set()
    for name, live in targets.models.items():
        saved_as = next(iter(models)) if len(models) == 1 and main_models == [name] else name
        if saved_as in models:
            used.add(saved_as)
            prefix = f"{name}/" if len(targets.state.job_models or targets.models) > 1 else ""
            model = models[saved_as]
            own = ModelMatch(live, saved_as, model, model, prefix, found.is_weights_only)
            if stored:
                upgrade.adapt_model(own, stored, found.mismatches)
            else:
                use_live_names(own, found.mismatches)
            match_model(own, stored, found.mismatches)
            if BUFFERS not in found.skip:
                match_buffers(own, stored, found.mismatches)
            found.models.append(own)
        elif stored and not found.is_weights_only:
            found.mismatches.missing.add(name)
            found.mismatches.to_skip.add(name)
        elif name not in main_models:
            fault = f"it has no model {name!r}, but {format_names(models)}"
            if not found.is_weights_only:
                found.mismatches.conflict(fault, name)
        elif CALLERS not in targets.state.given:
            raise CheckpointError(
                f"{found.restored.path} has no model {name!r}. Say which group it is for, as in "
                f"restore({{{targets.state.group_of(name)!r}: path}})."
            )
        else:
            raise CheckpointError(
                f"{found.restored.path} has no model {name!r}. Name one of its models, as in "
                f"Checkpointer(run, {{NAME: model}}): {format_names(models) or 'it has none'}"
            )
    return used


def _match_non_tensor_state(
    found: Match, targets: Targets, stored: StoredState, ranks: int
) -> None:
    mismatches, scheduled, used = found.mismatches, [], set()
    for name, value in targets.statefuls.items():
        saved_as = name
        if isinstance(value, OptimizerSet):
            is_alone = len(targets.optimizers) == 1 and CALLERS in targets.state.given
            value.rename(_saved_name(value, stored, is_alone))
            saved_as = f"optimizer/{value.name}"
        kind, _, key = name.partition("/")
        used.add(saved_as)
        if name == RNG:
            found.branches_rng = mismatches.has_new_seeds = not stored.is_own(name)
            if not found.branches_rng:
                found.states[name] = stored.read(name)
        elif saved_as not in stored.names:
            if kind != "engine":
                mismatches.missing.add(key)
                mismatches.to_skip.add(key)
        elif name == GRADIENTS:
            _match_gradients(found, stored)
        elif isinstance(value, OptimizerSet):
            ranks_of, is_own = stored.versions(saved_as), stored.is_own(saved_as)
            versions = {rank: stored.read(saved_as, rank, value.packages) for rank in ranks_of}
            scheduled.append(match_optimizers(found, name, value, versions, is_own))
        elif kind == "engine":
            found.states[name] = stored.read(name)
        elif (state := _regrouped(name, value, scheduled, stored)) is not None:
            found.states[name] = state
        else:
            try:
                found.states[name] = _state_for(
                    key, value, stored, ranks, targets.templates.get(key)
                )
            except _CannotGoOnError as reason:
                mismatches.cannot_go_on[key] = f"state[{key!r}] {reason}"
    for kind in ("optimizer/", "state/"):
        unused = (name for name in stored.under(kind) if kind + name not in used)
        mismatches.unused |= {name.removeprefix("optimizer.") for name in unused}


def _match_gradients(found: Match, stored: StoredState) -> None:
    rank, *others = stored.versions(GRADIENTS)
    fault = "it was saved in the middle of gradient accumulation, with gradients that"
    if others and not stored.is_own(GRADIENTS):
        found.mismatches.cannot_go_on[GRADIENTS] = f"{fault} only its {stored.ranks} ranks can use"
    elif (state := stored.read(GRADIENTS, rank)) is None:
        found.mismatches.cannot_go_on[GRADIENTS] = (
            f"{fault} could not be saved (step= can name an earlier checkpoint)"
        )
    else:
        found.states[GRADIENTS] = state


def _saved_name(optimizers: OptimizerSet, stored: StoredState, is_alone: bool) -> str:
    """Find an optimizer's stored name, which is "optimizer" if it was the only one at the save."""
    names = [optimizers.name, f"optimizer.{optimizers.given_name}", *["optimizer"] * is_alone]
    return next((name for name in names if f"optimizer/{name}" in stored.names), optimizers.name)


def _regrouped(name: str, value: Any, scheduled: list[Scheduled], stored: StoredState) -> Any:
    for each in scheduled:
        if each.has_moved(value) and all(stored.is_of(name, rank) for rank in each.saved):
            with parsing(name):
                return each.regrouped(name.partition("/")[2], partial(stored.read, name))
    return None


class _CannotGoOnError(Exception):
    """An entry of `state=` cannot be restored. The message says why, after the entry's name."""


def _state_for(name: str, value: Any, stored: StoredState, ranks: int, template: Any) -> Any:
    """Find the state to load into an entry of `state=`, in a job that now has `ranks` ranks."""
    entry, position = f"state/{name}", f"position/{name}"
    if position in stored.names and (layout := loaders.layout_of(value, ranks == 1)):
        return _place_loader(value, layout, stored, entry, position)
    versions = stored.versions(entry)
    own = [stored.read(entry)] if stored.is_own(entry) else []
    if own and not (len(versions) > 1 and lacks_layers(own[0], template)):
        state = own[0]
    elif hasattr(type(value), "reshard_state_dict"):
        states = [stored.read(entry, rank) for rank in stored.ranks_with(entry)]
        with naming(f"the reshard_state_dict() of state[{name!r}]"):
            return value.reshard_state_dict(states)
    elif isinstance(value, MainRankState):
        state = stored.read(entry, (versions or stored.ranks_with(entry))[0])
    else:
        state = stored.read(entry) if versions else None
        is_position = belongs_to_rank(value) or loaders.holds_position(state)
        what, buffers = "differed by rank", buffer_names(value)
        if not is_position and len(versions) > 1 and (buffers or holds_sharded(state)):
            try:
                state, versions = (
                    join_ranks([stored.read(entry, r) for r in versions], buffers),
                    [0],
                )
            except CheckpointError as error:
                what = str(error)
        if is_position or len(versions) != 1:
            what = "holds each rank's own position in the data" if is_position else what
            saved = len(stored.ranks_with(entry))
            raise _CannotGoOnError(
                f"{what}, and this rank did not save it (resume on the {saved} rank(s) of "
                "the save, or give it a reshard_state_dict() method)"
            )
    if is_of_another_generator(state, value):
        raise _CannotGoOnError("was a generator on another kind of device")
    if isinstance(value, LiveDict) and (paths := f"in_place/{name}") in stored.names:
        ranks_of = stored.versions(paths)[: None if holds_sharded(state) else 1]
        return Refill(state, [path for rank in ranks_of for path in stored.read(paths, rank)])
    if (saved := len(states_in(state, live := len(items_of(value))))) != live:
        raise _CannotGoOnError(f"was a list of {saved} that differed, and has {live} here")
    return state


def _place_loader(
    loader: Any, layout: loaders.Layout, stored: StoredState, entry: str, position: str
) -> loaders.Placed:
    rank, *others = stored.versions(position)
    with parsing(position):
        fields, *rest = stored.read(position, rank)
        saved = loaders.Position(loaders.Layout(*fields), *rest)
    if stored.is_own(entry) and loaders.fits(saved.layout, layout):
        return loaders.Placed(saved, stored.read(entry, rank))
    try:
        if others:
            raise CheckpointError("was at different positions on different ranks")
        return loaders.Placed(loaders.converted(saved, loader, layout))
    except CheckpointError as reason:
        raise _CannotGoOnError(f"{reason} (build it as it was, on as many ranks)") from None
