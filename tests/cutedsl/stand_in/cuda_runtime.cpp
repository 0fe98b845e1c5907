// Stands in for the calls of the CUDA runtime that a compiled launcher makes. It has one device,
// and passes cubins and launches on to gpu.py.
#include <cstring>

namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidValue = 1;
constexpr int kMaxSharedBytes = 99 * 1024;

// Both return a cudaError_t. A kernel's handle is that of its library.
int (*load)(void** library, const void* cubin);
int (*launch)(const void* configuration, void* kernel, void** arguments);

int answer(int* result, int value) {
  *result = value;
  return kSuccess;
}

}  // namespace

extern "C" {

void connect_stand_in(decltype(load) on_load, decltype(launch) on_launch) {
  load = on_load;
  launch = on_launch;
}

int _cudaLibraryLoadData(void** library, const void* cubin) { return load(library, cubin); }

int _cudaLibraryGetKernel(void** kernel, void* library, const char* name) {
  *kernel = library;
  return std::strlen(name) ? kSuccess : kInvalidValue;
}

int _cudaLaunchKernelEx(const void* configuration, void* kernel, void** arguments) {
  return launch(configuration, kernel, arguments);
}

int _cudaGetDevice(int* device) { return answer(device, 0); }
int cudaGetDeviceCount(int* count) { return answer(count, 1); }
int cudaLibraryUnload(void*) { return kSuccess; }

// The launcher uses these four only to raise the limit on dynamic shared memory. Ours use none.
int _cudaDeviceGetAttribute(int* value, int, int) { return answer(value, kMaxSharedBytes); }
int _cuKernelGetAttribute(int* value, int, void*, int) { return answer(value, 0); }
int _cudaFuncSetAttribute(void*, int, int) { return kSuccess; }
int _cudaKernelSetAttributeForDevice(void*, int, int, int) { return kSuccess; }

const char* cudaGetErrorName(int) { return "cudaErrorOfTheStandIn"; }
const char* cudaGetErrorString(int) { return "the stand-in refused the call"; }
const char* cuda_dialect_get_error_name(int error) { return cudaGetErrorName(error); }

}  // extern "C"
