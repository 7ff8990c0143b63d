"""What a restored state had finite, and must therefore stay so."""

from typing import Any

from orchestrator.restore.match import Match
from orchestrator.state.dicts import Refill
from orchestrator.state.divergence import Baseline, find_non_finite, numbers_in
from orchestrator.tensors.info import BUFFER


def baseline_of(matched: Match) -> Baseline:
    """Once the weights are loaded. Only a sound checkpoint of format 3 vouches for frozen ones."""
    values: list[tuple[str, Any]] = []
    for model in matched.models:
        buffers = (weight for weight, _ in model.weights if weight.info.role == BUFFER)
        values += [(each.info.key, view) for each in buffers for _, view in each.pieces]
        values += numbers_in(model.objects, f"module/{model.live.name}")
    for name, state in matched.documents.items():
        if name.startswith("state/"):
            values += numbers_in(state.state if isinstance(state, Refill) else state, name)
    seen, expected = [*dict(values)], find_non_finite(values)
    if (manifest := matched.manifest) and manifest.version >= 3 and not manifest.non_finite:
        return Baseline([*seen, *matched.entries], manifest.expected_non_finite | expected)
    return Baseline(seen, expected)
