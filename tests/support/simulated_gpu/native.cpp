// What torch asks of a device in C++: the current device and stream, events, memory and generators.
// The CPU build of torch leaves the places of all these empty for the `cuda` device type.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>
#include <map>

using namespace c10;
using at::Tensor;

namespace {

constexpr int kDevices = 8;

// ---- Calls into Python, which keeps the streams' queues. See `native.handler`.

int64_t (*python)(const char* name, const int64_t* arguments, int count);

int64_t call(const char* name, std::initializer_list<int64_t> arguments) {
  int64_t result = python(name, arguments.begin(), arguments.size());
  TORCH_CHECK(result >= 0, "CUDA error in ", name, ". Its traceback is on stderr.");
  return result;
}

// ---- Devices, streams and events

thread_local DeviceIndex current_device = 0;
thread_local StreamId current_streams[kDevices] = {};
std::atomic<StreamId> last_stream;
std::atomic<int64_t> context_uses[kDevices];

DeviceIndex resolve(DeviceIndex index) {
  TORCH_CHECK(index < kDevices, "CUDA error: invalid device ordinal");
  return index < 0 ? current_device : index;
}

// Returns the index of a device on which CUDA would now open a context, if it had none.
DeviceIndex use(DeviceIndex index) {
  ++context_uses[resolve(index)];
  return resolve(index);
}

Stream stream_of(DeviceIndex index, StreamId id) {
  return Stream(Stream::UNSAFE, Device(kCUDA, resolve(index)), id);
}

// An event is a position in the queue of a stream.
struct Position {
  int64_t device, stream, count;
};

Position end_of(const Stream& stream) {
  DeviceIndex device = use(stream.device_index());
  return {device, stream.id(), call("length", {device, stream.id()})};
}

struct Driver final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kCUDA, current_device); }

  // Since CUDA 12, a change of device opens a context. torch avoids that only when a guard ends.
  void setDevice(Device device) const override {
    if (resolve(device.index()) != current_device) current_device = use(device.index());
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = resolve(device.index());
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override {
    return stream_of(device.index(), current_streams[resolve(device.index())]);
  }
  Stream getDefaultStream(Device device) const override { return stream_of(device.index(), 0); }
  Stream getNewStream(Device device, int) const override {
    return stream_of(use(device.index()), ++last_stream);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream previous = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const Stream& stream) const override {
    Position end = end_of(stream);
    return queryEvent(&end);
  }
  void synchronizeStream(const Stream& stream) const override {
    call("synchronize_stream", {use(stream.device_index()), stream.id()});
  }
  void synchronizeDevice(DeviceIndex index) const override {
    call("synchronize_device", {use(index)});
  }
  bool isStreamCapturing(const Stream& stream) const override {
    return call("is_capturing", {stream.device_index(), stream.id()});
  }

  void record(void** event, const Stream& stream, DeviceIndex, EventFlag) const override {
    if (!*event) *event = new Position;
    *static_cast<Position*>(*event) = end_of(stream);
  }
  void block(void* event, const Stream& stream) const override {
    if (auto* at = static_cast<Position*>(event)) {
      call("wait_event", {use(stream.device_index()), stream.id(), at->device, at->stream, at->count});
    }
  }
  bool queryEvent(void* event) const override {
    auto* at = static_cast<Position*>(event);
    return !at || call("query", {at->device, at->stream, at->count});
  }
  void synchronizeEvent(void* event) const override {
    if (auto* at = static_cast<Position*>(event)) {
      call("synchronize_event", {at->device, at->stream, at->count});
    }
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Position*>(event);
  }
};

// ---- Device memory

// Bytes of all ones are NaN as floats and -1 as integers, so a read of unwritten memory shows.
void* allocate_poisoned(size_t size) {
  void* address = nullptr;
  TORCH_CHECK(posix_memalign(&address, 512, size) == 0, "out of memory");
  return memset(address, 0xFF, size);
}

// A storage shares its bytes with the kernels that are queued on it.
using Bytes = std::shared_ptr<void>;

struct DeviceMemory final : DeviceAllocator {
  struct Block {
    Bytes bytes;
    int64_t size;
    DeviceIndex device;
  };
  static inline std::atomic<int64_t> allocated[kDevices], peak[kDevices];

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    allocated[block->device] -= block->size;
  }
  DataPtr allocate(size_t size) override {
    DeviceIndex device = size ? use(current_device) : current_device;
    Bytes bytes(size ? allocate_poisoned(size) : nullptr, free);
    peak[device] = std::max(peak[device].load(), allocated[device] += size);
    return {bytes.get(), new Block{bytes, int64_t(size), device}, release, Device(kCUDA, device)};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not simulated"); }
  bool initialized() override { return true; }
  void emptyCache(MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex device) override { peak[device] = allocated[device].load(); }
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = allocated[device];
    stats.allocated_bytes[0].peak = peak[device];
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
} device_memory;

// ---- Pinned memory

std::mutex pinned_mutex;
auto& pinned_ends = *new std::map<const char*, const char*>;  // by start; it outlives all tensors

}  // namespace

extern "C" {

void set_python(decltype(python) function) { python = function; }
void initialize() { at::globalContext().lazyInitDevice(kCUDA); }
int get_device() { return current_device; }
int64_t get_stream(int device) { return current_streams[device]; }
void use_context(int device) { use(device); }
int64_t count_context_uses(int device) { return context_uses[device]; }

bool is_pinned(const char* start, size_t size) {
  std::lock_guard lock(pinned_mutex);
  auto after = pinned_ends.upper_bound(start);
  return after != pinned_ends.begin() && start + size <= std::prev(after)->second;
}

// Fails if some of the range is pinned already.
bool add_pinned(const char* start, size_t size) {
  std::lock_guard lock(pinned_mutex);
  auto after = pinned_ends.lower_bound(start + size);
  if (after != pinned_ends.begin() && start < std::prev(after)->second) return false;
  pinned_ends[start] = start + size;
  return true;
}

bool remove_pinned(const char* start) {
  std::lock_guard lock(pinned_mutex);
  return pinned_ends.erase(start);
}

}  // extern "C"

namespace {

// This serves `pin_memory=True`.
struct PinnedMemory final : Allocator {
  static void release(void* address) {
    remove_pinned(static_cast<char*>(address));
    free(address);
  }
  DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, Device(kCPU)};
    TORCH_CHECK(call("may_pin", {int64_t(size)}), "CUDA error: out of memory");
    // torch borrows the context of any device that has one.
    if (std::ranges::none_of(context_uses, [](auto& uses) { return uses > 0; })) use(current_device);
    void* address = allocate_poisoned(size);
    add_pinned(static_cast<char*>(address), size);
    return {address, address, release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} pinned_memory;

// ---- Generators. As in CUDA, the state is a seed and an offset, and each kernel moves the offset.

struct DeviceGenerator final : GeneratorImpl {
  struct {
    uint64_t seed = default_rng_seed_val, offset = 0;
  } state;

  explicit DeviceGenerator(DeviceIndex index)
      : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state.seed;
  }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    memcpy(&state, bytes.data(), sizeof state);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, kByte);
    memcpy(bytes.data_ptr(), &state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new DeviceGenerator(device_.index());
    copy->state = state;
    return copy;
  }
};

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  bool hasPrimaryContext(DeviceIndex index) const override { return context_uses[index] > 0; }
  bool isPinnedPtr(const void* data) const override {
    return is_pinned(static_cast<const char*>(data), 1);
  }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index);
  }
};

// ---- The operators that allocate or make views. All others are in kernels.py and copies.py.

constexpr DispatchKeySet kOnDevice(DispatchKey::CUDA);

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  initialize();
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_memory, kOnDevice, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype,
                     std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  initialize();
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      sizes, strides, &device_memory, kOnDevice, dtype_or_default(dtype));
}

Tensor& set_storage(Tensor& self, Storage storage, int64_t offset, IntArrayRef sizes,
                    IntArrayRef strides) {
  TORCH_CHECK(storage.device_type() == kCUDA, "The storage must be on the tensor's device");
  TensorImpl* tensor = self.unsafeGetTensorImpl();
  tensor->set_storage_keep_dtype(std::move(storage));
  tensor->set_storage_offset(offset);
  strides.empty() ? tensor->set_sizes_contiguous(sizes) : tensor->set_sizes_and_strides(sizes, strides);
  return self;
}

// Returns a CPU tensor on the same bytes, through which a CPU kernel does the device's work.
Tensor host_view(const Tensor& tensor) {
  auto* block = static_cast<DeviceMemory::Block*>(tensor.storage().data_ptr().get_context());
  auto release = [](void* bytes) { delete static_cast<Bytes*>(bytes); };
  DataPtr data(block->bytes.get(), new Bytes(block->bytes), release, Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), block->size, std::move(data));
  Tensor view = at::detail::make_tensor<TensorImpl>(
      std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(
      tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Driver);
REGISTER_ALLOCATOR(kCUDA, &device_memory)
namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, Hooks)
}

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("host_view(Tensor tensor) -> Tensor", torch::dispatch(DispatchKey::CUDA, host_view));
}
TORCH_LIBRARY_IMPL(simulated_gpu, Conjugate, library) {
  library.impl("host_view", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(simulated_gpu, Negative, library) {
  library.impl("host_view", torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  // These only rearrange a tensor's description, in the same way on every device.
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("view_as_real", at::native::view_as_real);
}
