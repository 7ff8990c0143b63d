"""Eight simulated GPUs for the CPU build of torch.

Tensors have the true device type `cuda`, and torch's own `torch.cuda` and `torch.accelerator` work.
Each kernel and copy is only queued, and runs when the host waits for it, directly or through an
event. So a missing wait gives a stale value every time. Unwritten memory holds NaNs.
They show values, ordering and counts, but not times, NCCL, CUDA's own kernels, the caching
allocator or the real driver. They are compiled on first use, which needs g++.
`pytest --gpu FILE` runs any other test with the models of tests/support on them.

Write a test in tests/gpu as for a real GPU. Two things in its conftest.py skip it where it cannot
run: `@pytest.mark.gpus(4)` if it needs so many, and the fixture `simulator`, which is this module:

    with simulator.watch() as seen:        # covers all threads
        checkpoints.save(1).wait()
    seen.waits        # Counter of the host's waits: "stream", "device", "event", "copy", "value"
    seen.kernels      # Counter by operator, such as "aten::mm"
    seen.copies       # Counter: "to host, pinned", "to host, blocking", "to device, pinned",
                      # "to device, blocking", "on device", "between devices"
    seen.copied       # the bytes of those copies, as a Counter with the same keys
    seen.read, seen.written, seen.traffic  # bytes of device memory, by kernels and copies
    seen.pinnings     # a list, each with .size, .thread and .device
    seen.contexts     # the set of GPUs that would have a context now, had none had one before
    seen.on(threading.current_thread())    # the same for one thread, apart from the contexts

    with simulator.pinning_fails(): ...    # as when the limit on locked memory is too low
    with simulator.pinning_held() as begun: ...  # pinning blocks until the end; begun is an Event

A wait of the kind "copy" is a blocking copy, and one of the kind "value" is `item()`, `equal()`,
`nonzero()` and the like. Outside pytest, call `simulated_gpu.install()` before importing torch.

    native.cpp   devices, events, memory and generators    kernels.py   all operators that compute
    native.py    compiles and loads that                   copies.py    `copy_`
    streams.py   the queues                                pinning.py   cudaHostRegister
    activity.py  the counters                              bindings.py  what `torch.cuda` calls
"""

import sys

from . import native
from .activity import watch
from .native import Unavailable
from .pinning import pinning_fails, pinning_held

__all__ = ["Unavailable", "install", "is_installed", "pinning_fails", "pinning_held", "watch"]


def install():
    """Simulate GPUs, unless this torch was built for real ones."""
    libraries = {file.stem for file in (native.torch_folder() / "lib").iterdir()}
    if is_installed() or libraries & {"libc10_cuda", "libc10_hip"}:
        return
    if "torch" in sys.modules:  # it has then settled that there is no CUDA
        raise Unavailable("The simulated GPU must be installed before torch is imported.")
    native.library()
    from . import bindings

    bindings.install()


def is_installed():
    return f"{__name__}.bindings" in sys.modules
