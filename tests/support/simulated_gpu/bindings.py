"""Supplies the bindings that the CPU build lacks, so that torch's own `torch.cuda` runs on them."""

import itertools
import weakref
from functools import partial
from types import SimpleNamespace

import torch

from . import copies, kernels, native, pinning, streams

_MEMORY = 80 << 30
_CUDA = int(torch._C._autograd.DeviceType.CUDA)
_graphs, _pools = weakref.WeakSet(), itertools.count(1)
_registrations = []  # torch drops the kernels of a library that is no longer referred to


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        torch.cuda.init()
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)


class CUDAGraph:
    """Keeps the work that one stream is given, and queues it again for each replay."""

    def capture_begin(self, pool=None, **options):
        self._pool, self._queue = pool or (next(_pools), 0), _current_queue()
        self._queue.captured = self._work = []
        _graphs.add(self)

    def capture_end(self):
        self._queue.captured = None

    def replay(self):
        for work in self._work:
            streams.current_queue(self._queue.device).add(work)

    def pool(self):
        return self._pool


def install():
    _register_operators()
    # Dynamo keeps a table of these, so each must be hashable and have no other name.
    vars(torch._C).update(
        _cuda_init=_initialize,
        _cuda_getArchFlags=lambda: None,
        _cuda_getDeviceCount=lambda: native.DEVICES,
        _cuda_getDevice=lambda: native.library().get_device(),
        _cuda_setDevice=_set_device,
        _cuda_hasPrimaryContext=lambda device: native.library().count_context_uses(device) > 0,
        _cuda_getCurrentStream=lambda device: (native.library().get_stream(device), device, _CUDA),
        _cuda_getCurrentRawStream=lambda device: native.library().get_stream(device),
        _cuda_getDefaultStream=lambda device: (0, device, _CUDA),
        _cuda_setStream=lambda **identity: torch.accelerator.set_stream(Stream(**identity)),
        _cuda_synchronize=lambda: torch.accelerator.synchronize(),
        _cuda_sleep=lambda cycles: None,  # all work is late already
        _cuda_emptyCache=lambda: None,
        _host_emptyCache=lambda: None,
        _cuda_memoryStats=partial(torch._C._accelerator_getDeviceStats),
        _cuda_resetPeakMemoryStats=partial(torch._C._accelerator_resetPeakStats),
        _cuda_memorySnapshot=_memory_snapshot,
    )
    # These were bound to stand-ins when torch was imported.
    for module in (torch.cuda, torch.cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
    vars(torch.cuda).update(
        CUDAGraph=CUDAGraph,
        _cached_device_count=native.DEVICES,
        _exchange_device=partial(_exchange, torch._C._accelerator_exchangeDevice),
        _maybe_exchange_device=partial(_exchange, torch._C._accelerator_maybeExchangeDevice),
        _get_device_properties=_properties,
        _cudart=SimpleNamespace(
            cudaHostRegister=pinning.register,
            cudaHostUnregister=pinning.unregister,
            cudaGetErrorString=pinning.ERRORS.get,
            cudaError=SimpleNamespace(success=pinning.SUCCESS),
            cudaMemGetInfo=_free_and_total,
        ),
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: _current_queue().captured is not None
    torch.UntypedStorage.__new__ = _new_storage


def _register_operators():
    aten, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _registrations.extend([aten, others])
    aten.impl("copy_", copies.copy, "CUDA")
    aten.impl("resize_", kernels.resize, "CUDA")
    aten.impl("native_dropout", kernels.dropout, "CUDA")
    aten.impl("record_stream", lambda tensor, stream: None, "CUDA")
    others.fallback(kernels.launch, "CUDA")
    # A generic kernel wins over the fallback, and would do in several steps what CUDA does in one.
    having = torch._C._dispatch_get_registrations_for_dispatch_key
    generic = {
        *having("CompositeExplicitAutograd"),
        *having("CompositeExplicitAutogradNonFunctional"),
    }
    for name in generic.intersection(having("CPU")).difference(having("CUDA")):
        if name.startswith("aten::"):
            aten.impl(name, partial(_launch_by_name, name), "CUDA")


def _launch_by_name(name, /, *args, **kwargs):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return kernels.launch(op, *args, **kwargs)


def _initialize():
    native.library().initialize()
    torch.cuda._tls.is_initializing = True  # or making a generator would initialize once more
    devices = (torch.device("cuda", index) for index in range(native.DEVICES))
    torch.cuda.default_generators = tuple(map(torch.Generator, devices))


def _set_device(index):
    torch.accelerator.set_device_index(index)
    native.library().use_context(index)


def _exchange(function, index):
    return -1 if index < 0 else function(index)


def _current_queue():
    return streams.current_queue(native.library().get_device())


def _properties(index):
    return SimpleNamespace(
        name="Simulated GPU", major=9, minor=0, total_memory=_MEMORY, multi_processor_count=132
    )


def _free_and_total(index):
    native.library().use_context(index)
    return _MEMORY - torch.cuda.memory_allocated(index), _MEMORY


def _memory_snapshot(*_):
    return {"segments": [{"segment_pool_id": graph.pool()} for graph in _graphs]}


def _new_storage(cls, *args, device=None, **kwargs):
    """`deepcopy` and `torch.load` make storages, which the CPU build refuses to do on `cuda`."""
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
    options = kwargs if device is None else kwargs | {"device": device}
    return torch._C.StorageBase.__new__(cls, *args, **options)
