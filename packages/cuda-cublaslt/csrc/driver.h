// Devices, modules, launches and graphs, through the driver's API.
//
// Contexts and modules are never released: a captured graph may use them for as long as the process
// lives, and at exit the driver may be gone before we are.
#pragma once

#include <bitlathe/function_table.h>

#include <cstring>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>

#include "abi.h"

namespace bitlathe::cuda {

using Address = std::uintptr_t;

struct Driver : FunctionTable {
  BITLATHE_FUNCTION(cuInit);
  BITLATHE_FUNCTION(cuGetErrorName);
  BITLATHE_FUNCTION(cuDeviceGet);
  BITLATHE_FUNCTION(cuDeviceGetName);
  BITLATHE_FUNCTION(cuDeviceGetAttribute);
  BITLATHE_FUNCTION(cuDevicePrimaryCtxRetain);
  BITLATHE_FUNCTION(cuCtxGetCurrent);
  BITLATHE_FUNCTION(cuCtxPushCurrent_v2);
  BITLATHE_FUNCTION(cuCtxPopCurrent_v2);
  BITLATHE_FUNCTION(cuThreadExchangeStreamCaptureMode);
  BITLATHE_FUNCTION(cuModuleLoadData);
  BITLATHE_FUNCTION(cuModuleGetFunction);
  BITLATHE_FUNCTION(cuFuncSetAttribute);
  BITLATHE_FUNCTION(cuLaunchKernel);
  BITLATHE_FUNCTION(cuGraphCreate);
  BITLATHE_FUNCTION(cuGraphAddKernelNode_v2);
  BITLATHE_FUNCTION(cuGraphInstantiateWithFlags);
  BITLATHE_FUNCTION(cuGraphLaunch);
  BITLATHE_FUNCTION(cuGraphExecDestroy);
  BITLATHE_FUNCTION(cuGraphDestroy);

  void check(CUresult result, const char* action) const {
    if (result == CUDA_SUCCESS) return;
    const char* name = nullptr;
    cuGetErrorName(result, &name);
    throw std::runtime_error(std::string("the CUDA driver could not ") + action + ": " +
                             (name ? name : "error " + std::to_string(result)));
  }
};

class Device {
 public:
  Device(const Driver& driver, int ordinal) : driver(driver) {
    driver.check(driver.cuInit(0), "start");
    driver.check(driver.cuDeviceGet(&device_, ordinal), "find the device");
  }

  std::string name() const {
    char name[256] = {};
    driver.check(driver.cuDeviceGetName(name, sizeof name - 1, device_), "name the device");
    return name;
  }

  int attribute(CUdevice_attribute which) const {
    int value = 0;
    driver.check(driver.cuDeviceGetAttribute(&value, which, device_), "describe the device");
    return value;
  }

  // The one that torch uses. It takes memory on the device, so it waits until there is work.
  CUcontext context() {
    const std::lock_guard lock(mutex_);
    if (!context_) {
      driver.check(driver.cuDevicePrimaryCtxRetain(&context_, device_), "open the device");
    }
    return context_;
  }

  const Driver& driver;

 private:
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  std::mutex mutex_;
};

// Makes a device current for a scope. The thread may have another one, or none yet.
class OnDevice {
 public:
  explicit OnDevice(Device& device) : driver_(device.driver) {
    CUcontext current = nullptr, wanted = device.context();
    driver_.check(driver_.cuCtxGetCurrent(&current), "give the current context");
    pushed_ = current != wanted;
    if (pushed_) driver_.check(driver_.cuCtxPushCurrent_v2(wanted), "switch devices");
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    CUcontext popped;
    if (pushed_) driver_.cuCtxPopCurrent_v2(&popped);
  }

 private:
  const Driver& driver_;
  bool pushed_;
};

// Lets this thread allocate and load while a graph is being captured, which would otherwise end the
// capture with an error. It is for set-up, which is no part of the graph.
class SettingUp {
 public:
  explicit SettingUp(const Driver& driver) : driver_(driver) {
    driver.check(driver.cuThreadExchangeStreamCaptureMode(&mode_), "relax graph capture");
  }
  SettingUp(const SettingUp&) = delete;
  ~SettingUp() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// The driver copies as many bytes as the kernel takes, whatever was given.
struct Parameter {
  explicit Parameter(std::string_view arguments) {
    if (arguments.size() > sizeof bytes) throw std::length_error("too many kernel arguments");
    std::memcpy(bytes, arguments.data(), arguments.size());
  }
  Parameter(const Parameter&) = delete;

  alignas(16) char bytes[4096] = {};  // the most that every driver takes
  void* list[1] = {bytes};
};

// A kernel whose one parameter is a struct.
class Function {
 public:
  // `image` is a cubin or PTX.
  Function(Device& device, const std::string& image, const std::string& name) : device_(device) {
    const Driver& driver = device.driver;
    const OnDevice on_device(device);
    const SettingUp setting_up(driver);
    CUmodule module = nullptr;
    driver.check(driver.cuModuleLoadData(&module, image.c_str()), "load a kernel");
    driver.check(driver.cuModuleGetFunction(&function_, module, name.c_str()), "find a kernel");
    const int most = device.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    driver.check(
        driver.cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most),
        "give a kernel its shared memory");
  }

  void launch(Address stream, unsigned blocks, unsigned threads, unsigned shared_bytes,
              std::string_view arguments) const {
    Parameter parameter(arguments);
    const Driver& driver = device_.driver;
    const OnDevice on_device(device_);
    driver.check(driver.cuLaunchKernel(function_, blocks, 1, 1, threads, 1, 1, shared_bytes,
                                       reinterpret_cast<CUstream>(stream), parameter.list, nullptr),
                 "launch a kernel");
  }

  CUfunction handle() const { return function_; }

 private:
  Device& device_;
  CUfunction function_ = nullptr;
};

// Launches that run one after another. It is built node by node: a capture could be broken off by
// whatever another thread does meanwhile.
class Graph {
 public:
  explicit Graph(Device& device) : device_(device), driver_(device.driver) {
    const OnDevice on_device(device);
    driver_.check(driver_.cuGraphCreate(&graph_, 0), "make a graph");
  }
  Graph(const Graph&) = delete;
  ~Graph() {  // the driver lets a launch that is under way finish
    if (executable_) driver_.cuGraphExecDestroy(executable_);
    driver_.cuGraphDestroy(graph_);
  }

  void add(const Function& function, unsigned blocks, unsigned threads, unsigned shared_bytes,
           std::string_view arguments) {
    if (executable_) throw std::logic_error("the graph has already run");
    Parameter parameter(arguments);
    const CUDA_KERNEL_NODE_PARAMS_v2 launch{function.handle(), blocks,  1,       1,
                                            threads,           1,       1,       shared_bytes,
                                            parameter.list,    nullptr, nullptr, nullptr};
    const CUgraphNode before = last_;
    const OnDevice on_device(device_);
    driver_.check(driver_.cuGraphAddKernelNode_v2(&last_, graph_, before ? &before : nullptr,
                                                  before ? 1 : 0, &launch),
                  "add a kernel to a graph");
  }

  void launch(Address stream) {
    if (!last_) return;
    const OnDevice on_device(device_);
    if (!executable_) {
      const SettingUp setting_up(driver_);
      driver_.check(driver_.cuGraphInstantiateWithFlags(&executable_, graph_, 0), "build a graph");
    }
    driver_.check(driver_.cuGraphLaunch(executable_, reinterpret_cast<CUstream>(stream)),
                  "launch a graph");
  }

 private:
  Device& device_;
  const Driver& driver_;
  CUgraph graph_ = nullptr;
  CUgraphNode last_ = nullptr;
  CUgraphExec executable_ = nullptr;
};

}  // namespace bitlathe::cuda
