// An OpenCL kernel of ours that runs on ArrayFire's context and queue, and reads its arrays.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "array.h"
#include "cl_api.h"

namespace bitlathe::arrayfire {

struct OpenCl : FunctionTable {
  BITLATHE_FUNCTION(clCreateProgramWithSource);
  BITLATHE_FUNCTION(clBuildProgram);
  BITLATHE_FUNCTION(clGetProgramBuildInfo);
  BITLATHE_FUNCTION(clReleaseProgram);
  BITLATHE_FUNCTION(clCreateKernel);
  BITLATHE_FUNCTION(clGetKernelWorkGroupInfo);
  BITLATHE_FUNCTION(clSetKernelArg);
  BITLATHE_FUNCTION(clEnqueueNDRangeKernel);
  BITLATHE_FUNCTION(clReleaseKernel);
};

class Kernel {
 public:
  using Range = std::array<size_t, 3>;

  // Compiles for this thread's device.
  Kernel(SharedApi api, const OpenCl& cl, const char* source, const char* name, const char* options)
      : api_(std::move(api)), cl_(cl), kernel_(nullptr, cl.clReleaseKernel) {
    _cl_context* context = nullptr;
    AF_CALL(*api_, afcl_get_context, &context, false);
    AF_CALL(*api_, afcl_get_device_id, &device_);

    int32_t status = 0;
    const std::unique_ptr<_cl_program, decltype(cl.clReleaseProgram)> program(
        cl_.clCreateProgramWithSource(context, 1, &source, nullptr, &status), cl_.clReleaseProgram);
    check("clCreateProgramWithSource", status);
    status = cl_.clBuildProgram(program.get(), 1, &device_, options, nullptr, nullptr);
    if (status != 0) check("clBuildProgram", status, ":\n" + build_log(program.get()));
    kernel_.reset(cl_.clCreateKernel(program.get(), name, &status));
    check("clCreateKernel", status);
  }

  size_t largest_group() const {
    size_t size = 0;
    check("clGetKernelWorkGroupInfo",
          cl_.clGetKernelWorkGroupInfo(kernel_.get(), device_, kClKernelWorkGroupSize, sizeof size,
                                       &size, nullptr));
    return size;
  }

  // The kernel's parameters are the arrays, then the numbers. It is for one thread at a time.
  void launch(const std::vector<const Array*>& arrays, const std::vector<uint32_t>& numbers,
              const Range& global, const Range& local) {
    // The queue is in order, so memory may go back to ArrayFire as soon as the kernel is queued.
    std::vector<std::unique_ptr<void, decltype(api_->af_unlock_array)>> locks;
    locks.reserve(arrays.size());
    uint32_t index = 0;
    for (const Array* array : arrays) {
      void* memory = nullptr;
      AF_CALL(*api_, af_get_device_ptr, &memory, array->handle());
      locks.emplace_back(array->handle(), api_->af_unlock_array);
      set(index++, memory);
    }
    for (uint32_t number : numbers) set(index++, number);

    _cl_command_queue* queue = nullptr;
    AF_CALL(*api_, afcl_get_queue, &queue, false);
    check("clEnqueueNDRangeKernel",
          cl_.clEnqueueNDRangeKernel(queue, kernel_.get(), 3, nullptr, global.data(), local.data(),
                                     0, nullptr, nullptr));
  }

 private:
  static void check(const std::string& function, int32_t status, const std::string& more = "") {
    if (status == 0) return;
    throw Error(function + " failed with OpenCL error " + std::to_string(status) + more, status);
  }

  template <class T>
  void set(uint32_t index, const T& value) {
    check("clSetKernelArg", cl_.clSetKernelArg(kernel_.get(), index, sizeof value, &value));
  }

  std::string build_log(_cl_program* program) const {
    size_t size = 0;
    cl_.clGetProgramBuildInfo(program, device_, kClProgramBuildLog, 0, nullptr, &size);
    std::string log(size, '\0');
    cl_.clGetProgramBuildInfo(program, device_, kClProgramBuildLog, size, log.data(), nullptr);
    return log.c_str();
  }

  SharedApi api_;
  OpenCl cl_;
  _cl_device_id* device_ = nullptr;
  std::unique_ptr<_cl_kernel, decltype(cl_.clReleaseKernel)> kernel_;
};

}  // namespace bitlathe::arrayfire
