// One loaded ArrayFire library, and an array that owns its handle.
#pragma once

#include <bitlathe/function_table.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "af_api.h"

namespace bitlathe::arrayfire {

struct Error : std::runtime_error {
  Error(const std::string& message, int code) : std::runtime_error(message), code(code) {}
  int code;
};

struct Api : FunctionTable {
  BITLATHE_FUNCTION(af_get_version);
  BITLATHE_FUNCTION(af_get_last_error);
  BITLATHE_FUNCTION(af_err_to_string);
  BITLATHE_FUNCTION(af_free_host);
  BITLATHE_FUNCTION(af_set_backend);
  BITLATHE_FUNCTION(af_get_active_backend);
  BITLATHE_FUNCTION(af_get_available_backends);
  BITLATHE_FUNCTION(af_get_backend_count);
  BITLATHE_FUNCTION(af_get_backend_id);
  BITLATHE_FUNCTION(af_get_device_id);
  BITLATHE_FUNCTION(af_get_device_count);
  BITLATHE_FUNCTION(af_get_device);
  BITLATHE_FUNCTION(af_set_device);
  BITLATHE_FUNCTION(af_device_info);
  BITLATHE_FUNCTION(af_get_dbl_support);
  BITLATHE_FUNCTION(af_device_mem_info);
  BITLATHE_FUNCTION(af_device_gc);
  BITLATHE_FUNCTION(af_create_array);
  BITLATHE_FUNCTION(af_create_handle);
  BITLATHE_FUNCTION(af_release_array);
  BITLATHE_FUNCTION(af_get_elements);
  BITLATHE_FUNCTION(af_get_type);
  BITLATHE_FUNCTION(af_get_data_ptr);
  BITLATHE_FUNCTION(af_get_device_ptr);
  BITLATHE_FUNCTION(af_unlock_array);
  BITLATHE_FUNCTION(af_eval);
  BITLATHE_FUNCTION(af_index);
  BITLATHE_FUNCTION(af_lookup);
  BITLATHE_FUNCTION(af_moddims);
  BITLATHE_FUNCTION(af_cast);
  BITLATHE_FUNCTION(af_add);
  BITLATHE_FUNCTION(af_mul);
  BITLATHE_FUNCTION(af_bitand);
  BITLATHE_FUNCTION(af_bitshiftl);
  BITLATHE_FUNCTION(af_bitshiftr);
  BITLATHE_FUNCTION(af_matmul);
  BITLATHE_OPTIONAL_FUNCTION(afcl_get_context);
  BITLATHE_OPTIONAL_FUNCTION(afcl_get_queue);
  BITLATHE_OPTIONAL_FUNCTION(afcl_get_device_id);
  BITLATHE_OPTIONAL_FUNCTION(afcl_get_device_type);

  void check(const char* function, af_err code) const {
    if (code == 0) return;
    std::string message = std::string(function) + " failed with ArrayFire error " +
                          std::to_string(code) + ", " + af_err_to_string(code);
    char* text = nullptr;
    dim_t length = 0;
    af_get_last_error(&text, &length);
    const std::unique_ptr<char, decltype(af_free_host)> owner(text, af_free_host);
    if (text) message.append(": ").append(text, static_cast<size_t>(length));
    throw Error(message, code);
  }
};

// AF_CALL(api, af_name, arguments...) throws Error on failure.
#define AF_CALL(api, function, ...) (api).check(#function, (api).function(__VA_ARGS__))

using SharedApi = std::shared_ptr<const Api>;

// Makes a backend this thread's for a while. The unified library would hand an array to whichever
// backend is active, even to release it.
class BackendScope {
 public:
  BackendScope(const Api& api, int backend) : api_(api), outer_(backend), inner_(backend) {
    api_.af_get_active_backend(&outer_);
    if (outer_ != inner_) api_.af_set_backend(inner_);
  }
  BackendScope(const BackendScope&) = delete;
  ~BackendScope() {
    if (outer_ != inner_) api_.af_set_backend(outer_);
  }

 private:
  const Api& api_;
  int outer_, inner_;
};

class Array {
 public:
  // An array without a handle yet, on this thread's backend.
  explicit Array(SharedApi api) : api_(std::move(api)) {
    AF_CALL(*api_, af_get_active_backend, &backend_);
  }
  Array(Array&& other) noexcept
      : api_(other.api_),
        backend_(other.backend_),
        handle_(std::exchange(other.handle_, nullptr)) {}
  ~Array() {
    if (!handle_) return;
    const BackendScope scope(*api_, backend_);
    api_->af_release_array(handle_);
  }

  const Api& api() const { return *api_; }
  af_array handle() const { return handle_; }
  af_array* destination() { return &handle_; }
  Array sibling() const { return Array(api_); }

 private:
  SharedApi api_;
  int backend_ = 0;
  af_array handle_ = nullptr;
};

}  // namespace bitlathe::arrayfire
