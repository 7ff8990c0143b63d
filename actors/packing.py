"""Packs a call for the ranks."""

import importlib
import io
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ray import cloudpickle

from orchestrator.errors import CheckpointError, describe


class _Pickler(cloudpickle.CloudPickler):
    def reducer_override(self, value: Any) -> Any:
        # `torch.ops` and `torch.backends.cudnn` are modules of classes of their own, which
        # cloudpickle pulls in by their mere names and then cannot pickle.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            for name in (name for name, module in list(sys.modules.items()) if module is value):
                return importlib.import_module, (name,)
        return super().reducer_override(value)


def pack(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> bytes:
    stream = io.BytesIO()
    try:
        _Pickler(stream).dump((function, arguments, keywords))
    except Exception as error:
        raise CheckpointError(
            f"the function or its arguments cannot be sent to the ranks ({describe(error)}). "
            "Create such objects inside the function."
        ) from error
    return stream.getvalue()
