"""The steps that change the live state: fill its tensors, then hand the rest to their owners."""

from contextlib import closing
from itertools import islice, starmap

from torch import Tensor, nn

from orchestrator.control.progress import track_progress
from orchestrator.control.rank import Rank
from orchestrator.errors import reading
from orchestrator.formats.ours.shard import SMALL_BYTES
from orchestrator.libraries.merged_adapters import load_merge_state, tuner_layers
from orchestrator.restore.match import Match
from orchestrator.restore.mismatches import Leftovers
from orchestrator.restore.targets import Targets
from orchestrator.state import unsaved_buffers
from orchestrator.state.extras import label_of, load_document, naming
from orchestrator.state.optimizer_set import OptimizerSet
from orchestrator.storage import Location
from orchestrator.tensors.devices import boxed, load_into, wait_for_gpus
from orchestrator.tensors.pieces import Readable
from orchestrator.tensors.regions import Region
from orchestrator.util.threads import prefetch_map

Loaded = dict[str, dict[str, Tensor]]  # by model and name: what `load_state_dict` is to take
_Piece = tuple[Region, Tensor, Readable]

_BATCH = 32  # of small pieces, which one request mostly serves together
_AHEAD = 16  # so that one slow read does not hold up the others


def load(rank: Rank, targets: Targets, folder: Location, matched: Match) -> Loaded:
    tensors, loaded = [], Loaded()
    for model in matched.models:
        live = model.live
        rooms = loaded[live.name] = {n: live.room_for(n, t) for n, t in model.tensors.items()}
        tensors += [(weight.pieces, stored) for weight, stored in model.weights]
        tensors += [(live.cut(rooms[name]), stored) for name, stored in model.tensors.items()]
    with reading():
        for name, saved in matched.documents.items():
            if isinstance(optimizer := targets.documents[name], OptimizerSet):
                tensors += optimizer.prepare(saved, matched.entries)
        small: list[_Piece] = []
        large: list[_Piece] = []
        for pieces, stored in tensors:
            for region, view in pieces:
                (small if view.nbytes <= SMALL_BYTES else large).append((region, view, stored))
        readers = folder.readers(rank.cores)
        _load(large, 1, readers)
        # With no wait to hide, threads would only pass the GIL back and forth.
        _load(small, _BATCH, 1 if folder.is_local else readers)
        matched.verify_reads()
    return loaded


def _load(pieces: list[_Piece], batch: int, readers: int) -> None:
    chunks = (
        (target, stored, box)
        for region, view, stored in pieces
        for box, target in boxed(region, view, stored.shape)
    )
    batches = iter(lambda: [*islice(chunks, batch)], [])
    loading = prefetch_map(lambda each: [*starmap(load_into, each)], batches, readers, _AHEAD)
    with closing(loading):  # so that no read outlasts this step
        for _ in track_progress(loading):
            pass


def apply(targets: Targets, matched: Match, loaded: Loaded) -> Leftovers:
    wait_for_gpus(targets.views)
    engines = [model.engine for model in targets.models.values()]
    for engine in engines:
        engine.after_load()
    left = Leftovers(matched.mismatches, set(), set(), set())
    for model in matched.models:
        live = model.live
        entries, filled = loaded[live.name] | model.objects, (w for w, _ in model.weights)
        old = model.format_1_extra_state
        for prefix, module in live.modules if old else ():
            if (
                old
                and prefix in old
                and type(module).set_extra_state is not nn.Module.set_extra_state
            ):
                module.set_extra_state(old[prefix])
        for name in live.load(entries, filled) if old is None else ():
            is_its_own = name in live.derived or name in live.objects
            (left.ignored if is_its_own else left.refused).add(model.prefix + name)
        for prefix, layer in tuner_layers(live.modules):
            load_merge_state(layer, model.merges.get(prefix))
        stale = unsaved_buffers.differing(live.modules, model.buffer_samples)
        left.stale_buffers.update(model.prefix + name for name in stale)
    if matched.branches_rng:
        targets.state.rng.branch(matched.restored.step or 0)
    for name, saved in matched.documents.items():
        advice = f". To go on without it, pass skip={[name.rpartition('/')[2]]}."
        with naming(f"the load_state_dict() of {label_of(name)}", advice):
            load_document(targets.documents[name], saved)
    for engine in engines:
        engine.after_optimizer_load()
    return left
