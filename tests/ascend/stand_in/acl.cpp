// Stands in for CANN's runtime, under the real torch_npu. It is compiled against the ACL headers
// that torch_npu ships. Device memory is host memory.
//
// A stream runs its work only when something waits for it, so work on the wrong stream, or out of
// order, gives wrong numbers. npu.py does the computing: it is asked to plan an operator or kernel
// when that is called, and to run the plan when the stream gets there. Neither happens on the
// thread of torch_npu's task queue, which must never wait for the GIL.
#include <acl/acl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace {

constexpr int kDevices = 2, kVectorCores = 3;

// torch_npu adds this to each allocation. Leaving it out lets the sanitizer see a tensor's end.
constexpr size_t kPadding = 32;

struct Stream {
  int device;
  std::deque<std::function<int()>> work;
  uint64_t started = 0, queued = 0;
};

struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
};

struct Allocation {
  size_t size;
  int device;
};

struct State {
  std::mutex lock;
  std::deque<Stream> streams;
  std::map<uintptr_t, Allocation> memory;
};
State& state = *new State;  // never destroyed: torch_npu calls in while the process exits

thread_local int current_device = -1, last_error = 0;
thread_local std::string last_message;

std::atomic<unsigned> queue_delay;

int64_t (*plan_hook)(const char* name, const uint64_t* arguments);
int (*run_hook)(int64_t plan);

int fail(int code, const char* message) {
  last_message = message;
  return last_error = code;
}

int enqueue(void* handle, std::function<int()> task) {
  const std::lock_guard guard(state.lock);
  Stream& stream = *static_cast<Stream*>(handle);
  stream.work.push_back(std::move(task));
  ++stream.queued;
  return 0;
}

int drain(Stream& stream, uint64_t position = UINT64_MAX) {
  for (;;) {
    std::function<int()> task;
    {
      const std::lock_guard guard(state.lock);
      if (stream.work.empty() || stream.started >= position) return 0;
      task = std::move(stream.work.front());
      stream.work.pop_front();
      ++stream.started;
    }
    if (const int status = task()) return status;
  }
}

int reach(Event event) { return event.stream ? drain(*event.stream, event.position) : 0; }

int drain_all() {
  for (size_t i = 0; i < state.streams.size(); ++i) {
    if (const int status = drain(state.streams[i])) return status;
  }
  return 0;
}

int run_later(int64_t plan, void* stream) {
  return enqueue(stream, [plan] { return run_hook(plan); });
}

}  // namespace

// For npu.py, for the kernel libraries, and for the operators that cann.py generates.
extern "C" {

void stand_in_attach(decltype(plan_hook) plan, decltype(run_hook) run) {
  plan_hook = plan;
  run_hook = run;
}

void stand_in_fail(int code, const char* message) { fail(code, message); }

// The device of the allocation that holds an address, or -1.
int stand_in_find(uintptr_t address, uintptr_t* start, size_t* size) {
  const std::lock_guard guard(state.lock);
  auto found = state.memory.upper_bound(address);
  if (found == state.memory.begin()) return -1;
  --found;
  *start = found->first;
  *size = found->second.size - kPadding;
  return address < *start + *size ? found->second.device : -1;
}

void stand_in_launch(const void* launch, void* stream) {
  if (current_device < 0) {
    fail(ACL_ERROR_RT_CONTEXT_NULL, "this thread has no device");
  } else if (!stream || static_cast<Stream*>(stream)->device != current_device) {
    fail(ACL_ERROR_RT_STREAM_CONTEXT, "the stream is not of this thread's device");
  } else {
    const uint64_t arguments[] = {uint64_t(launch), uint64_t(stream), uint64_t(current_device)};
    if (const int64_t plan = plan_hook("launch", arguments)) run_later(plan, stream);
  }
}

int stand_in_plan(const char* name, const uint64_t* arguments, uint64_t* workspace, int64_t* plan) {
  *workspace = 0;
  *plan = plan_hook(name, arguments);
  return *plan ? 0 : last_error;
}

// torch_npu calls this from its task queue. A delay keeps an operator there for a test to overtake.
int stand_in_execute(int64_t plan, void* stream) {
  if (queue_delay) usleep(queue_delay);
  return run_later(plan, stream);
}

void stand_in_delay_queue(unsigned microseconds) { queue_delay = microseconds; }
}

// Devices

const char* aclrtGetSocName() { return std::getenv("STAND_IN_CHIP"); }
const char* aclGetRecentErrMsg() { return last_message.c_str(); }
aclError aclrtPeekAtLastError(aclrtLastErrLevel) { return last_error; }

aclError aclrtGetLastError(aclrtLastErrLevel level) {
  if (level != ACL_RT_THREAD_LEVEL) return ACL_ERROR_RT_PARAM_INVALID;
  return std::exchange(last_error, 0);
}

aclError aclrtGetDeviceCount(uint32_t* count) {
  *count = *aclrtGetSocName() ? kDevices : 0;
  return 0;
}

aclError aclrtSetDevice(int32_t device) {
  if (device < 0 || device >= kDevices)
    return fail(ACL_ERROR_RT_INVALID_DEVICEID, "no such device");
  current_device = device;
  return 0;
}

aclError aclrtGetDevice(int32_t* device) {
  if (current_device < 0) return fail(ACL_ERROR_RT_CONTEXT_NULL, "this thread has no device");
  *device = current_device;
  return 0;
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  *context = reinterpret_cast<aclrtContext>(intptr_t{current_device + 1});
  return current_device < 0 ? ACL_ERROR_RT_CONTEXT_NULL : 0;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return aclrtSetDevice(reinterpret_cast<intptr_t>(context) - 1);
}

aclError aclrtGetDeviceInfo(uint32_t device, aclrtDevAttr attribute, int64_t* value) {
  if (device >= kDevices) return fail(ACL_ERROR_RT_INVALID_DEVICEID, "no such device");
  if (attribute != ACL_DEV_ATTR_VECTOR_CORE_NUM) return fail(ACL_ERROR_RT_PARAM_INVALID, "unknown");
  *value = kVectorCores;
  return 0;
}

aclError aclGetDeviceCapability(uint32_t, aclDeviceInfo kind, int64_t* value) {
  *value = kind == ACL_DEVICE_INFO_L2_SIZE ? 1 << 16 : kVectorCores;
  return 0;
}

aclError aclrtGetSysParamOpt(aclSysParamOpt, int64_t* value) { return *value = 0; }

// Memory

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* free, size_t* total) {
  *free = *total = size_t{64} << 30;
  return 0;
}

aclError aclrtMalloc(void** address, size_t size, aclrtMemMallocPolicy) {
  if (posix_memalign(address, 512, size)) return ACL_ERROR_RT_MEMORY_ALLOCATION;
  if (size < 1 << 30) std::memset(*address, 0xff, size);  // NaN shows what was never written
  const std::lock_guard guard(state.lock);
  state.memory[reinterpret_cast<uintptr_t>(*address)] = {size, current_device};
  return 0;
}

aclError aclrtMallocAlign32(void** address, size_t size, aclrtMemMallocPolicy policy) {
  return aclrtMalloc(address, size, policy);
}

aclError aclrtFree(void* address) {
  drain_all();
  const std::lock_guard guard(state.lock);
  state.memory.erase(reinterpret_cast<uintptr_t>(address));
  std::free(address);
  return 0;
}

aclError aclrtMallocHost(void** address, size_t size) { return posix_memalign(address, 64, size); }

aclError aclrtFreeHost(void* address) {
  std::free(address);
  return 0;
}

aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t size, aclrtMemcpyKind) {
  if (size > room) return ACL_ERROR_INVALID_PARAM;
  std::memmove(to, from, size);
  return 0;
}

aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size,
                          aclrtMemcpyKind kind, aclrtStream stream) {
  return enqueue(stream, [=] { return aclrtMemcpy(to, room, from, size, kind); });
}

// Streams and events

aclError aclrtCreateStream(aclrtStream* stream) {
  const std::lock_guard guard(state.lock);
  *stream = &state.streams.emplace_back(Stream{current_device, {}});
  return 0;
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) {
  return aclrtCreateStream(stream);
}

aclError aclrtSynchronizeStream(aclrtStream stream) { return drain(*static_cast<Stream*>(stream)); }
aclError aclrtSynchronizeDevice() { return drain_all(); }
aclError aclrtSynchronizeDeviceWithTimeout(int32_t) { return drain_all(); }

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) {
  return aclrtSynchronizeStream(stream);
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t) {
  *event = new Event;
  return 0;
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t flags) {
  return aclrtCreateEventExWithFlag(event, flags);
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream handle) {
  const std::lock_guard guard(state.lock);
  auto* stream = static_cast<Stream*>(handle);
  *static_cast<Event*>(event) = {stream, stream->queued};
  return 0;
}

aclError aclrtSynchronizeEvent(aclrtEvent event) { return reach(*static_cast<Event*>(event)); }

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  *status = ACL_EVENT_RECORDED_STATUS_COMPLETE;
  return aclrtSynchronizeEvent(event);
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  return enqueue(stream, [target = *static_cast<Event*>(event)] { return reach(target); });
}

// The arguments of aclnn operators. operators.py reads these structs.
extern "C" {

struct Tensor {
  void* storage;
  int64_t dtype, offset, dims, sizes[16], strides[16];
};

struct Scalar {
  int64_t dtype;
  char value[16];
};

struct List {
  uint64_t size, items[64];
};

Tensor* aclCreateTensor(const int64_t* sizes, uint64_t dims, aclDataType dtype,
                        const int64_t* strides, int64_t offset, aclFormat, const int64_t*, uint64_t,
                        void* storage) {
  auto* tensor = new Tensor{storage, dtype, offset, int64_t(dims), {}, {}};
  std::copy_n(sizes, dims, tensor->sizes);
  std::copy_n(strides, dims, tensor->strides);
  return tensor;
}

Scalar* aclCreateScalar(const char* value, aclDataType dtype) {
  auto* scalar = new Scalar{dtype, {}};
  std::copy_n(value, dtype == ACL_BOOL ? 1 : dtype == ACL_COMPLEX128 ? 16 : 8, scalar->value);
  return scalar;
}

List* aclCreateIntArray(const uint64_t* items, uint64_t size) {
  auto* list = new List{size, {}};
  std::copy_n(items, size, list->items);
  return list;
}

List* aclCreateTensorList(const uint64_t* items, uint64_t size) {
  return aclCreateIntArray(items, size);
}

int aclDestroyTensor(Tensor* tensor) { return delete tensor, 0; }
int aclDestroyScalar(Scalar* scalar) { return delete scalar, 0; }
int aclDestroyIntArray(List* list) { return delete list, 0; }
int aclDestroyTensorList(List* list) { return delete list, 0; }
}
