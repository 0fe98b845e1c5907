// Compiled for each library, with BACKEND, DEVICES and MINOR_VERSION defined.
#include "identity.h"

const Identity kIdentity{BACKEND, DEVICES, MINOR_VERSION};

#if BACKEND != 4
void* device_memory::lend(void* bytes, size_t) { return bytes; }
void device_memory::read(void*, void*, size_t) {}
void device_memory::release(void*) {}
#else
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <cstdio>
#include <cstdlib>

#include "cl_api.h"  // Ours: this compiles only if it agrees with Khronos's.

static_assert(kClProgramBuildLog == CL_PROGRAM_BUILD_LOG);
static_assert(kClKernelWorkGroupSize == CL_KERNEL_WORK_GROUP_SIZE);

namespace {

void check(cl_int status) {
  if (status == CL_SUCCESS) return;
  std::fprintf(stderr, "stand-in: OpenCL error %d; is pocl-opencl-icd installed?\n", status);
  std::abort();
}

struct Context {
  cl_device_id device;
  cl_context context;
  cl_command_queue queue;

  Context() {
    cl_platform_id platform;
    cl_int status;
    check(clGetPlatformIDs(1, &platform, nullptr));
    check(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, nullptr));
    context = clCreateContext(nullptr, 1, &device, nullptr, nullptr, &status);
    check(status);
    queue = clCreateCommandQueue(context, device, 0, &status);
    check(status);
  }
};

const Context& cl() {
  static const Context context;
  return context;
}

}  // namespace

void* device_memory::lend(void* bytes, size_t size) {
  cl_int status;
  cl_mem buffer = clCreateBuffer(cl().context, CL_MEM_COPY_HOST_PTR, size, bytes, &status);
  check(status);
  return buffer;
}

void device_memory::read(void* buffer, void* bytes, size_t size) {
  check(clEnqueueReadBuffer(cl().queue, cl_mem(buffer), CL_TRUE, 0, size, bytes, 0, 0, 0));
}

void device_memory::release(void* buffer) { check(clReleaseMemObject(cl_mem(buffer))); }

#pragma GCC visibility push(default)
extern "C" {
int afcl_get_context(cl_context* out, bool retain) {
  *out = cl().context;
  return retain ? clRetainContext(*out) : 0;
}
int afcl_get_queue(cl_command_queue* out, bool retain) {
  *out = cl().queue;
  return retain ? clRetainCommandQueue(*out) : 0;
}
int afcl_get_device_id(cl_device_id* out) {
  *out = cl().device;
  return 0;
}
int afcl_get_device_type(int* out) {
  *out = std::getenv("STAND_IN_GPU") ? CL_DEVICE_TYPE_GPU : CL_DEVICE_TYPE_CPU;
  return 0;
}
}
#pragma GCC visibility pop
#endif
