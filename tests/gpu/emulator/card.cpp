// Makes "cuda" a device in the CPU build of torch. Its memory is the host's, and its kernels are the CPU's.
// The functions in `extern "C"` are called from Python, through ctypes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

using namespace c10;
using at::Tensor;

namespace {

// ---- Pinned memory

// Its blocks, by their first and last addresses. This is never destroyed, since tensors may outlive it.
struct PinnedAllocator : Allocator {
  std::mutex mutex;
  std::map<uintptr_t, uintptr_t> blocks;
  std::atomic<int64_t> bytes{0};

  DataPtr allocate(size_t size) override;
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }

  bool holds(const void* data) {
    std::lock_guard lock(mutex);
    auto after = blocks.upper_bound(uintptr_t(data));
    return after != blocks.begin() && uintptr_t(data) <= std::prev(after)->second;
  }
}& pinned = *new PinnedAllocator;

// CUDA's rounds each block up to a power of two. Here that is only counted.
DataPtr PinnedAllocator::allocate(size_t size) {
  if (!size) return DataPtr(nullptr, kCPU);
  void* data = GetCPUAllocator()->raw_allocate(size);
  std::lock_guard lock(mutex);
  blocks[uintptr_t(data)] = uintptr_t(data) + size - 1;
  bytes += std::bit_ceil(size);
  return DataPtr(data, data, [](void* data) {
    std::lock_guard lock(pinned.mutex);
    auto block = pinned.blocks.extract(uintptr_t(data));
    pinned.bytes -= std::bit_ceil(block.mapped() - block.key() + 1);
    GetCPUAllocator()->raw_deallocate(data);
  }, kCPU);
}

// A copy from or to pinned memory that the host hasn't waited for, and so may not have happened yet.
struct PendingCopy {
  Storage storage;
  const void* start;  // Of the storage, which may be resized meanwhile.
  char* data;
  std::string bytes;
  bool is_to_host;

  PendingCopy(const Tensor& host, bool is_to_host)
      : storage(host.storage()), start(storage.data()), data(static_cast<char*>(host.data_ptr())),
        bytes(data, host.nbytes()), is_to_host(is_to_host) {}

  void swap_bytes() { std::swap_ranges(bytes.begin(), bytes.end(), data); }
};
std::mutex copies_mutex;
auto& pending_copies = *new std::vector<PendingCopy>;

// Those that use `only`, or all. What goes to the host arrives now, and what left it must not have changed.
void finish_copies(const StorageImpl* only = nullptr) {
  std::lock_guard lock(copies_mutex);
  bool is_intact = true;
  std::erase_if(pending_copies, [&](PendingCopy& copy) {
    if (only && copy.storage.unsafeGetStorageImpl() != only) return false;
    if (copy.storage.data() != copy.start) return true;
    if (copy.is_to_host) copy.swap_bytes();
    else is_intact &= !std::memcmp(copy.data, copy.bytes.data(), copy.bytes.size());
    return true;
  });
  TORCH_CHECK(is_intact, "a race: pinned memory was overwritten before the host had waited for its copy to the card");
}

// ---- Devices

int card_count = 0;
thread_local DeviceIndex current_index = 0;  // As in CUDA, a new thread starts on the first card.
int sync_debug_mode = 0;

Device resolved(Device device) {
  DeviceIndex index = device.has_index() ? device.index() : current_index;
  TORCH_CHECK(index < card_count, "CUDA error: invalid device ordinal");
  return Device(kCUDA, index);
}

// The capture of a CUDA graph that is under way. graphs.py records its kernels.
std::atomic<std::thread::id> capturing_thread;
std::atomic<bool> is_capture_global, is_capture_broken;

// What asks how far the card has come breaks a capture: in the global mode, from any thread.
void host_looks() {
  std::thread::id owner = capturing_thread;
  if (owner == std::this_thread::get_id() || (owner != std::thread::id() && is_capture_global)) {
    is_capture_broken = true;
    TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing");
  }
  finish_copies();
}

// The words and the modes are those of torch.cuda.set_sync_debug_mode.
void host_waits() {
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  host_looks();
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

// Kernels run as soon as they are asked for, so there is one stream and every event has happened.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return Device(kCUDA, current_index); }
  void setDevice(Device device) const override { current_index = resolved(device).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = device.index(); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return card_count; }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void synchronizeStream(const Stream&) const override { host_waits(); }
  void synchronizeDevice(const DeviceIndex) const override { host_waits(); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return host_looks(), true; }
  void synchronizeEvent(void*) const override { host_looks(); }
  double elapsedTime(void*, void*, const DeviceIndex) const override { return 1; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

struct CardGenerator : at::CPUGeneratorImpl {
  void label(Device device) { device_ = device; }
};

// ---- Memory

int64_t capacity = 0;
std::atomic<int64_t> allocated{0}, peak{0};

// Counts host memory as the card's for as long as the result lives.
DataPtr claim(const Storage& host, Device device) {
  int64_t size = host.nbytes();
  if (allocated + size > capacity) {
    C10_THROW_ERROR(OutOfMemoryError, str("CUDA out of memory. Tried to allocate ", size, " bytes."));
  }
  peak = std::max<int64_t>(peak, allocated += size);
  return DataPtr(host.mutable_data(), new Storage(host), [](void* context) {
    auto* storage = static_cast<Storage*>(context);
    allocated -= storage->nbytes();
    delete storage;
  }, device);
}

// New memory holds NaN, so that reading it before writing it shows.
void poison(const Storage& host) {
  if (host.nbytes()) std::memset(host.mutable_data(), 0xFF, host.nbytes());
}

struct CardAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    Storage host(Storage::use_byte_size_t(), size, GetCPUAllocator());
    poison(host);
    return claim(host, Device(kCUDA, current_index));
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} allocator;

Storage card_storage(const Storage& host, Device device) {
  return Storage(Storage::use_byte_size_t(), host.nbytes(), claim(host, device), &allocator, true);
}

Tensor shaped_like(const Tensor& model, Storage storage, DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return tensor;
}

// The same memory, as a CPU tensor.
Tensor host_view(const Tensor& tensor) {
  const Storage& card = tensor.storage();
  TORCH_CHECK(card.nbytes() || !tensor.numel(), "CUDA error: an illegal memory access: the storage was freed");
  DataPtr data(card.mutable_data(), new Storage(card), [](void* kept) { delete static_cast<Storage*>(kept); }, kCPU);
  Storage host(Storage::use_byte_size_t(), card.nbytes(), std::move(data), GetCPUAllocator(), true);
  return shaped_like(tensor, std::move(host), DispatchKey::CPU);
}

// ---- Kernels

template <typename Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// One call of an operation: its arguments go to the host, and its results come back.
struct Call {
  const FunctionSchema& schema;
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> views;  // Each tensor on the card, and its host view.
  std::vector<at::Generator> generators;

  bool is(std::initializer_list<const char*> names) const {
    return std::any_of(names.begin(), names.end(), [&](auto name) { return schema.name() == name; });
  }

  void refuse_mixed(Device other) const {
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, ",
                device ? device->str() : "cuda", " and ", other, "! (in ", schema.name(), ")");
  }

  Tensor argument_to_host(const Tensor& tensor, const Argument& argument) {
    bool is_copy = is({"aten::copy_"});
    bool is_index = argument.name() == "indices" && is({"aten::index", "aten::_index_put_impl_"});
    if (is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool)) host_waits();
    if (!tensor.is_cuda()) {
      bool is_number = tensor.dim() == 0 && !(argument.alias_info() && argument.alias_info()->isWrite());
      if (!is_number && !is_copy && !is_index) refuse_mixed(tensor.device());
      return tensor;
    }
    if (device && *device != tensor.device() && !is_copy) refuse_mixed(tensor.device());
    device = tensor.device();
    for (auto& [card, host] : views) {
      if (card.is_same(tensor)) return host;
    }
    return views.emplace_back(tensor, host_view(tensor)).second;
  }

  IValue to_host(const IValue& value, const Argument& argument) {
    if (value.isDevice()) {
      device = resolved(value.toDevice());
      return Device(kCPU);
    }
    if (value.isGenerator()) {
      at::Generator generator = value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      generator.get<CardGenerator>()->label(kCPU);
      generators.push_back(generator);
    }
    return map_tensors(value, [&](const Tensor& tensor) { return argument_to_host(tensor, argument); });
  }

  // The CPU's kernel may have resized an `out` tensor.
  void follow_resizes() {
    for (auto& [card, host] : views) {
      TensorImpl* own = card.unsafeGetTensorImpl();
      if (host.storage().data() != card.storage().data()) {
        own->set_storage_keep_dtype(card_storage(host.storage(), card.device()));
      }
      if (host.sizes() != card.sizes()) own->set_sizes_and_strides(host.sizes(), host.strides());
    }
  }

  Tensor result_to_card(const Tensor& result) const {
    for (auto& [card, host] : views) {
      if (host.is_same(result)) return card;
    }
    if (is({"aten::copy_"})) return result;
    if (is({"aten::empty", "aten::empty_strided"})) poison(result.storage());
    return shaped_like(result, card_storage(result.storage(), *device), DispatchKey::CUDA);
  }

  bool makes_host_wait(ArrayRef<IValue> arguments) const {
    if (is({"aten::copy_"})) {
      const Tensor& target = arguments[0].toTensor();
      return target.numel() && target.is_cuda() != arguments[1].toTensor().is_cuda() && !arguments[2].toBool();
    }
    if (is({"aten::repeat_interleave"})) return arguments[1].isNone();
    return is({"aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select", "aten::bincount",
               "aten::_unique", "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"});
  }

  // The host's side of a copy that doesn't wait. CUDA stages any other host tensor before it returns.
  std::optional<Tensor> pinned_side(ArrayRef<IValue> arguments) const {
    if (!is({"aten::copy_"}) || !arguments[2].toBool()) return {};
    const Tensor& host = arguments[arguments[0].toTensor().is_cuda()].toTensor();
    if (!host.is_cpu() || !host.numel()) return {};
    if (host.is_non_overlapping_and_dense() && pinned.holds(host.storage().data())) return host;
    if (arguments[0].toTensor().is_cpu()) finish_copies();
    return {};
  }

  void refuse_integer_product(ArrayRef<IValue> arguments) const {
    if (!is({"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::addmv", "aten::addmv_", "aten::dot"})) return;
    ScalarType type = arguments[1].toTensor().scalar_type();
    TORCH_CHECK_NOT_IMPLEMENTED(!isIntegralType(type, true), schema.name(), " on CUDA is not implemented for '", type, "'");
  }

  // CUDA divides by a number by multiplying with its reciprocal, which may change the last bit.
  OperatorHandle with_reciprocal(const OperatorHandle& op, IValue* arguments) const {
    if (!is({"aten::div", "aten::div_"}) || schema.overload_name() != "Tensor") return op;
    const Tensor& divisor = arguments[1].toTensor();
    if (arguments[0].toTensor().scalar_type() != kFloat || !divisor.unsafeGetTensorImpl()->is_wrapped_number()) return op;
    arguments[1] = at::native::wrapped_scalar_tensor(1 / divisor.item<float>());
    return Dispatcher::singleton().findSchemaOrThrow(is({"aten::div"}) ? "aten::mul" : "aten::mul_", "Tensor");
  }

  ~Call() {
    for (auto& generator : generators) generator.get<CardGenerator>()->label(device.value_or(kCUDA));
  }
};

void run_on_host(const OperatorHandle& op, Stack* stack) {
  Call call{op.schema()};
  const auto& arguments = op.schema().arguments();
  size_t first = stack->size() - arguments.size();
  auto given = ArrayRef<IValue>(*stack).slice(first);
  if (call.makes_host_wait(given)) host_waits();
  call.refuse_integer_product(given);
  std::optional<PendingCopy> pending;
  if (auto host = call.pinned_side(given)) {
    // Copies run in their order, so this one sees what an earlier one brought.
    finish_copies(host->storage().unsafeGetStorageImpl());
    pending.emplace(*host, given[0].toTensor().is_cpu());
  }
  for (size_t i = 0; i < arguments.size(); ++i) (*stack)[first + i] = call.to_host((*stack)[first + i], arguments[i]);
  {
    impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    call.with_reciprocal(op, stack->data() + first).redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  if (pending) {
    if (pending->is_to_host) pending->swap_bytes();
    std::lock_guard lock(copies_mutex);
    pending_copies.push_back(std::move(*pending));
  }
  call.follow_resizes();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) { return call.result_to_card(result); });
  }
}

// Views and resizes compute nothing, so the CPU's code serves the card's tensors as they are.
void run_as_it_is(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

void give_host_view(const OperatorHandle&, Stack* stack) { stack->back() = host_view(stack->back().toTensor()); }

}  // namespace

namespace at {
struct CardHooks : CUDAHooksInterface {
  CardHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return card_count > 0; }
  bool hasCUDA() const override { return card_count > 0; }
  bool hasPrimaryContext(DeviceIndex index) const override { return index == current_index; }
  DeviceIndex deviceCount() const override { return card_count; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* data) const override { return pinned.holds(data); }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex index) const override {
    Generator generator = make_generator<CardGenerator>();
    generator.get<CardGenerator>()->label(Device(kCUDA, index));
    return generator;
  }
};
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, CardHooks)
}  // namespace at

extern "C" {
void set_cards(int count, int64_t bytes_each) {
  card_count = count;
  capacity = bytes_each;
  SetAllocator(kCUDA, &allocator);
  // scaled_dot_product_attention asks this which kernel to take. dense_attention.py answers.
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&at::_fused_sdp_choice);
}
int device_count() { return card_count; }
int current_device() { return current_index; }
void set_device(int index) { current_index = index; }
void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }
int get_sync_debug_mode() { return sync_debug_mode; }
void begin_capture(int is_global) {
  is_capture_global = is_global;
  is_capture_broken = false;
  capturing_thread = std::this_thread::get_id();
}
int end_capture() { return capturing_thread = std::thread::id(), is_capture_broken; }
int64_t memory_allocated() { return allocated; }
int64_t max_memory_allocated() { return peak; }
int64_t pinned_bytes() { return pinned.bytes; }
void reset_peak_memory() { peak = allocated.load(); }

void swap_memory(StorageImpl* one, StorageImpl* other) {
  size_t size = one->nbytes();
  one->set_nbytes(other->nbytes());
  other->set_nbytes(size);
  std::swap(one->mutable_data_ptr(), other->mutable_data_ptr());
}

// `way` is a `Way` of kernels.py.
void add_kernel(const char* name, const char* overload, int way) {
  static auto* kept = new std::vector<RegistrationHandleRAII>;
  KernelFunction kernels[] = {KernelFunction::makeFromBoxedFunction<&run_on_host>(),
                              KernelFunction::makeFromBoxedFunction<&run_as_it_is>(),
                              KernelFunction::makeFromBoxedFunction<&give_host_view>()};
  kept->push_back(Dispatcher::singleton().registerImpl(
      {name, overload}, DispatchKey::CUDA, kernels[way], std::nullopt, nullptr, "the emulated card"));
}
}
