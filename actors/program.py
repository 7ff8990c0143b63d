"""What the ranks are to run: a script, a module, or a function and its arguments."""

import importlib
import io
import os
import runpy
import socket
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ray import cloudpickle

from orchestrator.errors import CheckpointError, describe


class MissingProgram(CheckpointError):
    """A node lacks the script or the module, so restarting would not help."""


class Program:
    """Runs as `python SCRIPT ARGS` or `python -m MODULE ARGS` would."""

    def __init__(self, target: str, arguments: Sequence[str], is_module: bool) -> None:
        self.__name__ = target if is_module else os.path.basename(target).removesuffix(".py")
        self._target, self._arguments, self._is_module = target, arguments, is_module
        self._directory, self._on_driver = os.getcwd(), os.path.abspath(target)

    def __call__(self) -> None:
        # On other nodes the job's working directory may lie elsewhere. Ranks start inside it.
        if os.path.isdir(self._directory) and (self._is_module or os.path.isfile(self._on_driver)):
            os.chdir(self._directory)
        sys.argv = [self._target, *self._arguments]
        if self._is_module:
            sys.path.insert(0, os.getcwd())
            self._check_is_here(find_spec(self._target.partition(".")[0]) is not None)
            runpy.run_module(self._target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(self._target)))
            self._check_is_here(os.path.isfile(self._target))
            runpy.run_path(self._target, run_name="__main__")

    def _check_is_here(self, is_found: bool) -> None:
        if not is_found:
            what = f"module {self._target}" if self._is_module else f"script {self._on_driver}"
            raise MissingProgram(
                f"the node {socket.gethostname()} does not have the {what}. Put it on storage "
                "that every node mounts, or send it with `ray job submit --working-dir`."
            )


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
