"""Compiles and loads native.cpp, and answers its calls."""

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import traceback
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

DEVICES = 8
_SOURCE = Path(__file__).with_suffix(".cpp")
_BUILD = Path(__file__).parents[3] / "build" / "simulated_gpu"
_SIGNATURES = {
    "get_stream": (c_int64, [c_int]),
    "count_context_uses": (c_int64, [c_int]),
    "is_pinned": (c_bool, [c_void_p, c_size_t]),
    "add_pinned": (c_bool, [c_void_p, c_size_t]),
    "remove_pinned": (c_bool, [c_void_p]),
}
_handlers = {}


class Unavailable(Exception):
    """The simulated GPU cannot run here. The message says what to do."""


def torch_folder():
    """Find torch without importing it."""
    return Path(importlib.util.find_spec("torch").origin).resolve().parent


@cache
def library():
    loaded = ctypes.CDLL(str(_compiled()), ctypes.RTLD_GLOBAL)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    loaded.set_python(_answer)
    return loaded


def handler(function):
    """Let native.cpp call this function by name. It takes integers, and may return one."""
    _handlers[function.__name__.encode()] = function
    return function


@ctypes.CFUNCTYPE(c_int64, c_char_p, POINTER(c_int64), c_int)
def _answer(name, arguments, count):
    try:
        return _handlers[name](*arguments[:count]) or 0
    except BaseException:  # ctypes would drop it, so native.cpp raises one in its place
        traceback.print_exc()
        return -1


def _compiled():
    torch = torch_folder()
    inputs = _SOURCE.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch)
    target = _BUILD / f"{hashlib.sha256(inputs).hexdigest()[:16]}.so"
    _BUILD.mkdir(parents=True, exist_ok=True)
    with open(_BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            _compile(torch, partial := target.with_suffix(".partial"))
            partial.rename(target)
    return target


def _compile(torch, target):
    if not shutil.which(compiler := os.getenv("CXX", "g++")):
        raise Unavailable(
            f"The simulated GPU needs a C++20 compiler, and {compiler} was not found. "
            "Install g++, or set CXX."
        )
    options = ["-std=c++20", "-shared", "-fPIC", "-isystem", torch / "include", "-o", target]
    libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
    result = subprocess.run([compiler, *options, _SOURCE, *libraries], capture_output=True)
    if result.returncode:
        raise Unavailable(f"The simulated GPU did not compile:\n{result.stderr.decode()}")
