"""Checks stored shapes against the model that a transformers config describes."""

import json
from collections.abc import Mapping

from orchestrator.errors import CheckpointError, describe, format_list, format_names
from orchestrator.tensors.regions import Shape


def check_against_config(config_json: bytes, shapes: Mapping[str, Shape]) -> list[str]:
    """Raise for missing and misshapen tensors. Returns the names that the model does not have."""
    try:
        import torch
        import transformers
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        raise CheckpointError(
            '--config needs transformers. In your clone, run: pip install ".[hf]"'
        ) from None
    try:
        # Only classes that ship with transformers: a config never brings code of its own.
        fields = json.loads(config_json)
        config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
        names = fields.get("architectures") or []
        kinds = [getattr(transformers, name) for name in names] or [
            mapping[type(config)]
            for mapping in (
                transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
                transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
                transformers.MODEL_MAPPING,
            )
            if type(config) in mapping
        ]
        if not issubclass(kinds[0], transformers.PreTrainedModel):
            raise TypeError(f"{kinds[0].__name__} is not a model")
        with torch.device("meta"):
            model = kinds[0](config)
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot build the model of --config ({describe(error)})"
        ) from None

    in_memory = model.state_dict()
    prefix = f"{model.base_model_prefix}."
    spellings = [in_memory, revert_weight_conversion(model, dict(in_memory))]
    spellings += [{name.removeprefix(prefix): t for name, t in each.items()} for each in spellings]
    wanted = max(spellings, key=lambda tensors: len(tensors.keys() & shapes.keys()))
    tied = getattr(model, "all_tied_weights_keys", {})
    optional = {*tied, *(name.removeprefix(prefix) for name in tied)}
    faults = []
    if missing := wanted.keys() - shapes.keys() - optional:
        faults.append(f"missing: {format_names(missing)}")
    if wrong_shape := [
        f"{name!r} ({list(shapes[name])} stored, {list(tensor.shape)} expected)"
        for name, tensor in wanted.items()
        if name in shapes and shapes[name] != tensor.shape
    ]:
        faults.append(f"of another shape: {format_list(wrong_shape, 4)}")
    if faults:
        raise CheckpointError(
            f"the tensors do not fit {type(model).__name__}; {'; '.join(faults)}. A shard may be "
            "missing, or the config is another model's."
        )
    return sorted(shapes.keys() - wanted.keys())
