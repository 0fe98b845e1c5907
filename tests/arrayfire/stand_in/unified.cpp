// A stand-in for ArrayFire's unified library, which opens the others by name and forwards each call
// to the one that is active on the calling thread.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>

#pragma GCC visibility push(default)
#include "af_api.h"
#pragma GCC visibility pop

namespace {

struct Backends {
  std::map<int, void*> handles;
  int mask = 0, first = 0;

  Backends() {
    const char* root = std::getenv("AF_PATH");
    const std::string lib = root ? std::string(root) + "/lib" : "lib";
    for (auto [id, name] : {std::pair{1, "cpu"}, {4, "opencl"}, {8, "oneapi"}, {2, "cuda"}}) {
      for (const std::string& folder : {std::string(), std::string("./"), lib + "/", lib + "64/"}) {
        void* handle = dlopen((folder + "libaf" + name + ".so.3").c_str(), RTLD_LAZY);
        int devices = 0;
        if (handle) reinterpret_cast<int (*)(int*)>(dlsym(handle, "af_get_device_count"))(&devices);
        if (!devices) continue;
        handles[id] = handle, mask |= id, first = id;
        break;
      }
    }
  }
};

const Backends& backends() {
  static const auto& all = *new Backends;
  return all;
}

int& active() {
  thread_local int backend = backends().first;
  return backend;
}

thread_local std::string last_error;

af_err fail(af_err code, const char* message) {
  last_error = message;
  return code;
}

template <class Function>
Function* find(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(backends().handles.at(active()), name));
}

bool is_ours(af_array array) {
  int backend = 0;
  af_get_backend_id(&backend, array);
  return !array || backend == active();
}

}  // namespace

#define CALL(name, ...) \
  (active() ? find(name, #name)(__VA_ARGS__) : fail(501, "ArrayFire couldn't locate any backends."))
#define FORWARD(name, parameters, valid, ...)                                         \
  af_err name parameters {                                                            \
    if (!(valid)) return fail(503, "Input array does not belong to current backend"); \
    return CALL(name, __VA_ARGS__);                                                   \
  }
#define FORWARD_BINARY(name)                                                                       \
  FORWARD(name, (af_array * o, af_array a, af_array b, bool f), is_ours(a) && is_ours(b), o, a, b, \
          f)
#define FORWARD_OPENCL(name, parameters, ...) \
  af_err name parameters { return active() == 4 ? CALL(name, __VA_ARGS__) : 301; }

af_err af_set_backend(int backend) {
  if (backend == 0) backend = backends().first;
  if (!backends().handles.count(backend)) return fail(501, "Failed to load dynamic library.");
  active() = backend;
  return 0;
}

af_err af_get_active_backend(int* out) { return *out = active(), 0; }
af_err af_get_available_backends(int* out) { return *out = backends().mask, 0; }
af_err af_get_backend_count(unsigned* out) { return *out = backends().handles.size(), 0; }

void af_get_last_error(char** message, dim_t* length) {
  if (last_error.empty()) return find(af_get_last_error, "af_get_last_error")(message, length);
  *message = strdup(last_error.c_str());
  *length = std::exchange(last_error, "").size();
}

const char* af_err_to_string(af_err code) {
  return active() ? find(af_err_to_string, "af_err_to_string")(code) : "Failed to load library";
}

af_err af_free_host(void* memory) { return std::free(memory), 0; }

// clang-format off
FORWARD(af_get_version, (int* a, int* b, int* c), true, a, b, c)
FORWARD(af_get_backend_id, (int* o, af_array a), true, o, a)
FORWARD(af_get_device_id, (int* o, af_array a), is_ours(a), o, a)
FORWARD(af_get_device_count, (int* o), true, o)
FORWARD(af_get_device, (int* o), true, o)
FORWARD(af_set_device, (int d), true, d)
FORWARD(af_device_info, (char* a, char* b, char* c, char* d), true, a, b, c, d)
FORWARD(af_get_dbl_support, (bool* o, int d), true, o, d)
FORWARD(af_device_mem_info, (size_t* a, size_t* b, size_t* c, size_t* d), true, a, b, c, d)
FORWARD(af_device_gc, (), true)
FORWARD(af_create_array, (af_array* o, const void* p, unsigned n, const dim_t* d, int t), true, o, p, n, d, t)
FORWARD(af_create_handle, (af_array* o, unsigned n, const dim_t* d, int t), true, o, n, d, t)
FORWARD(af_release_array, (af_array a), true, a)  // The real one does not check whose it is either.
FORWARD(af_get_elements, (dim_t* o, af_array a), is_ours(a), o, a)
FORWARD(af_get_type, (int* o, af_array a), is_ours(a), o, a)
FORWARD(af_get_data_ptr, (void* o, af_array a), is_ours(a), o, a)
FORWARD(af_get_device_ptr, (void** o, af_array a), is_ours(a), o, a)
FORWARD(af_unlock_array, (af_array a), is_ours(a), a)
FORWARD(af_eval, (af_array a), is_ours(a), a)
FORWARD(af_index, (af_array* o, af_array a, unsigned n, const af_seq* s), is_ours(a), o, a, n, s)
FORWARD(af_lookup, (af_array* o, af_array a, af_array i, unsigned d), is_ours(a) && is_ours(i), o, a, i, d)
FORWARD(af_moddims, (af_array* o, af_array a, unsigned n, const dim_t* d), is_ours(a), o, a, n, d)
FORWARD(af_cast, (af_array* o, af_array a, int t), is_ours(a), o, a, t)
FORWARD(af_matmul, (af_array* o, af_array a, af_array b, int s, int t), is_ours(a) && is_ours(b), o, a, b, s, t)
FORWARD_BINARY(af_add)
FORWARD_BINARY(af_mul)
FORWARD_BINARY(af_bitand)
FORWARD_BINARY(af_bitshiftl)
FORWARD_BINARY(af_bitshiftr)
FORWARD_OPENCL(afcl_get_context, (_cl_context** o, bool r), o, r)
FORWARD_OPENCL(afcl_get_queue, (_cl_command_queue** o, bool r), o, r)
FORWARD_OPENCL(afcl_get_device_id, (_cl_device_id** o), o)
FORWARD_OPENCL(afcl_get_device_type, (int* o), o)
// clang-format on
