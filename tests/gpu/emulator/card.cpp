// Makes "cuda" a device in the CPU build of torch. Its memory is the host's, and its kernels are the CPU's.
// The functions in `extern "C"` are called from Python, through ctypes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstring>

using namespace c10;
using at::Tensor;

namespace {

// ---- Devices

int card_count = 0;
thread_local DeviceIndex current_index = 0;  // As in CUDA, a new thread starts on the first card.
int sync_debug_mode = 0;

Device resolved(Device device) {
  DeviceIndex index = device.has_index() ? device.index() : current_index;
  TORCH_CHECK(index < card_count, "CUDA error: invalid device ordinal");
  return Device(kCUDA, index);
}

// The words and the modes are those of torch.cuda.set_sync_debug_mode.
void host_waits() {
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

// Work is done as soon as it is asked for, so there is one stream and every event has happened.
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
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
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

  ~Call() {
    for (auto& generator : generators) generator.get<CardGenerator>()->label(device.value_or(kCUDA));
  }
};

void run_on_host(const OperatorHandle& op, Stack* stack) {
  Call call{op.schema()};
  const auto& arguments = op.schema().arguments();
  size_t first = stack->size() - arguments.size();
  if (call.makes_host_wait(ArrayRef<IValue>(*stack).slice(first))) host_waits();
  for (size_t i = 0; i < arguments.size(); ++i) (*stack)[first + i] = call.to_host((*stack)[first + i], arguments[i]);
  {
    impl::ExcludeDispatchKeyGuard plain(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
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
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  // All host memory counts as pinned. FSDP would otherwise pin a second copy of an offloaded shard, and lose updates.
  bool isPinnedPtr(const void*) const override { return true; }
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
}
int device_count() { return card_count; }
int current_device() { return current_index; }
void set_device(int index) { current_index = index; }
void set_sync_debug_mode(int mode) { sync_debug_mode = mode; }
int get_sync_debug_mode() { return sync_debug_mode; }
int64_t memory_allocated() { return allocated; }
int64_t max_memory_allocated() { return peak; }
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
