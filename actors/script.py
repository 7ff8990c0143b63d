"""Runs a program on a rank as `python SCRIPT ARGS` or `python -m MODULE ARGS` would."""

import os
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Script:
    path: str
    arguments: Sequence[str]

    def __post_init__(self) -> None:
        self.__name__ = os.path.basename(self.path).removesuffix(".py")
        # On other nodes the job's working directory may lie elsewhere; ranks start inside it.
        self._on_driver = os.path.abspath(self.path)
        self._directory = os.getcwd()

    def __call__(self) -> None:
        if os.path.isfile(self._on_driver) and os.path.isdir(self._directory):
            os.chdir(self._directory)
        sys.argv = [self.path, *self.arguments]
        sys.path.insert(0, os.path.dirname(os.path.realpath(self.path)))
        runpy.run_path(self.path, run_name="__main__")


@dataclass
class Module:
    name: str
    arguments: Sequence[str]

    def __post_init__(self) -> None:
        self.__name__ = self.name
        self._directory = os.getcwd()

    def __call__(self) -> None:
        if os.path.isdir(self._directory):
            os.chdir(self._directory)
        sys.argv = [self.name, *self.arguments]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(self.name, run_name="__main__", alter_sys=True)
