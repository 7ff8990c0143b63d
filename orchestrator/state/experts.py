"""Tells experts that nothing has placed in the whole model, and samples them for comparison."""

from collections.abc import Iterable
from itertools import islice

from orchestrator.engines.plain import Weight
from orchestrator.libraries.wrappers import is_dtensor
from orchestrator.state.module import ModuleState
from orchestrator.tensors.devices import fingerprint, flat_parts
from orchestrator.tensors.info import BUFFER, TRAINABLE

Digests = dict[tuple[str, str], str]

_TENSORS, _BYTES = 8, 4096


def sample_experts(models: Iterable[ModuleState], rank: int) -> tuple[Digests, Digests]:
    """Digests of some such experts, and of some weights that are no experts."""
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
    """A mesh of several axes says itself which ranks hold replicas."""
    member = weight.member
    return is_dtensor(member) and member.device_mesh.ndim > 1


def _sample(weights: list[Weight]) -> Digests:
    return {
        (weight.info.key, str(region)): fingerprint(part).hex()
        for weight in weights[:_TENSORS]
        for region, view in weight.pieces[:1]
        for part in islice(flat_parts(view, _BYTES), 1)
    }
