"""Checks tensors that are held under one name more than once: on one rank, or as MoE experts."""

from collections.abc import Iterable, Sequence
from itertools import islice

from orchestrator.engines.plain import Weight
from orchestrator.errors import DECLARE, CheckpointError
from orchestrator.libraries.wrappers import is_dtensor
from orchestrator.state.module import ModuleState
from orchestrator.tensors.devices import flat_parts
from orchestrator.tensors.fingerprints import fingerprints
from orchestrator.tensors.info import BUFFER, TRAINABLE
from orchestrator.tensors.live import LiveTensor

Digests = dict[tuple[str, str], str]

_TENSORS, _BYTES = 8, 4096


def joined(tensors: Sequence[LiveTensor]) -> list[LiveTensor]:
    """Join a rank's tensors that share a key: copies, which must be equal, or boxes of a whole."""
    by_key: dict[str, LiveTensor] = {}
    for live in tensors:
        if (first := by_key.setdefault(live.info.key, live)) is not live:
            by_key[live.info.key] = _join(first, live)
    return list(by_key.values())


def _join(first: LiveTensor, second: LiveTensor) -> LiveTensor:
    info, pieces = first.info, dict(first.pieces)
    is_same = (info.shape, info.dtype) == (second.info.shape, second.info.dtype)
    for region, view in second.pieces:
        held = pieces.setdefault(region, view)
        if held is not view:
            is_same = is_same and len({*fingerprints([held, view])}) == 1
    if not is_same:
        raise CheckpointError(f"this rank has two different tensors called {info.key!r}. {DECLARE}")
    return LiveTensor(info, list(pieces.items()))


def sample_experts(models: Iterable[ModuleState], rank: int) -> tuple[Digests, Digests]:
    """Digest some experts that nothing has placed in the whole model, and some other weights."""
    experts: list[Weight] = []
    others: list[Weight] = []
    own: set[str] = set()
    for model in models:
        homes = tuple(p for p, m in model.modules if p and "expert" in type(m).__name__.lower())
        for weight in (w for w in model.weights if _is_comparable(w)):
            if not _is_expert(weight, homes):
                others.append(weight)
            elif not (weight.is_placed or _has_own_axis(weight)):
                experts.append(weight)
                # They may start out equal, but nothing will keep them so.
                is_unsynced = weight.info.name in model.engine.unsynced
                if is_unsynced and weight.info.role == TRAINABLE and not is_dtensor(weight.member):
                    own.add(weight.info.key)
    digests = {p: f"{rank}" if p[0] in own else d for p, d in _sample(experts).items()}
    return digests, _sample(others) if digests else {}


def _is_expert(weight: Weight, homes: tuple[str, ...]) -> bool:
    is_marked = getattr(weight.member, "allreduce", True) is False  # by DeepSpeed or Megatron
    return is_marked or weight.info.name.startswith(homes) or "expert" in weight.info.name.lower()


def _is_comparable(weight: Weight) -> bool:
    has_values = weight.pieces and not weight.pieces[0][1].is_meta
    return bool(has_values) and weight.info.role != BUFFER and len(weight.info.shape) > 1


def _has_own_axis(weight: Weight) -> bool:
    """Whether the weight is on a mesh of several axes, which says itself who holds replicas."""
    member = weight.member
    return is_dtensor(member) and member.device_mesh.ndim > 1


def _sample(weights: list[Weight]) -> Digests:
    return {
        (weight.info.key, str(region)): fingerprints([part])[0].hex()
        for weight in weights[:_TENSORS]
        for region, view in weight.pieces[:1]
        for part in islice(flat_parts(view, _BYTES), 1)
    }
