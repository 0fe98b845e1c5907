// The part of OpenCL 1.2 that we call, so that building needs no SDK. 64-bit systems only.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

struct _cl_command_queue;
struct _cl_context;
struct _cl_device_id;
struct _cl_event;
struct _cl_kernel;
struct _cl_program;

_cl_program* clCreateProgramWithSource(_cl_context* context, uint32_t count, const char** sources,
                                       const size_t* lengths, int32_t* status);
int32_t clBuildProgram(_cl_program* program, uint32_t count, _cl_device_id* const* devices,
                       const char* options, void (*notify)(_cl_program*, void*), void* argument);
int32_t clGetProgramBuildInfo(_cl_program* program, _cl_device_id* device, uint32_t query,
                              size_t capacity, void* value, size_t* size);
int32_t clReleaseProgram(_cl_program* program);
_cl_kernel* clCreateKernel(_cl_program* program, const char* name, int32_t* status);
int32_t clGetKernelWorkGroupInfo(_cl_kernel* kernel, _cl_device_id* device, uint32_t query,
                                 size_t capacity, void* value, size_t* size);
int32_t clSetKernelArg(_cl_kernel* kernel, uint32_t index, size_t size, const void* value);
int32_t clEnqueueNDRangeKernel(_cl_command_queue* queue, _cl_kernel* kernel, uint32_t ndims,
                               const size_t* offset, const size_t* global, const size_t* local,
                               uint32_t wait_count, _cl_event* const* waits, _cl_event** event);
int32_t clReleaseKernel(_cl_kernel* kernel);
}

constexpr uint32_t kClProgramBuildLog = 0x1183;
constexpr uint32_t kClKernelWorkGroupSize = 0x11B0;
