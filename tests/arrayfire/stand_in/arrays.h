// The stand-in's arrays. As in ArrayFire, a slice is a view, arithmetic is lazy, and only evaluated
// arrays take memory, from a pool that keeps what is released.
#pragma once

#include <algorithm>
#include <array>
#include <complex>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "identity.h"

using Dims = std::array<long long, 4>;
using Bytes = std::vector<char>;

struct Failure {
  int code;
  const char* message;
};

inline void require(bool condition, int code, const char* message) {
  if (!condition) throw Failure{code, message};
}

enum Type { f32, c32, f64, c64, b8, s32, u32, u8, s64, u64, s16, u16 };

template <class Function>
auto with_type(int type, Function function) {
  switch (type) {
    case f32:
      return function(float{});
    case c32:
      return function(std::complex<float>{});
    case f64:
      return function(double{});
    case c64:
      return function(std::complex<double>{});
    case s32:
      return function(int32_t{});
    case u32:
      return function(uint32_t{});
    case u8:
      return function(uint8_t{});
    case s64:
      return function(int64_t{});
    case u64:
      return function(uint64_t{});
    case s16:
      return function(int16_t{});
    case u16:
      return function(uint16_t{});
    default:
      throw Failure{204, "Invalid type for argument"};
  }
}

inline size_t item_size(int type) {
  return with_type(type, [](auto value) { return sizeof value; });
}
inline long long count(const Dims& d) { return d[0] * d[1] * d[2] * d[3]; }
inline Dims dense(const Dims& d) { return {1, d[0], d[0] * d[1], d[0] * d[1] * d[2]}; }

struct Pool {
  size_t used = 0, buffers = 0, peak = 0;
  std::multimap<size_t, bool> idle;
};
inline auto& pools = *new std::map<int, Pool>;  // By device. It outlives every array.
inline thread_local int active_device = 0;

struct Buffer {
  Bytes bytes;
  int device = active_device;
  void* lent = nullptr;          // Once there is an OpenCL buffer, that holds the values.
  std::shared_ptr<Buffer> lock;  // Itself, so that an array that is never unlocked leaks.

  explicit Buffer(Bytes values) : bytes(std::move(values)) {
    Pool& pool = pools[device];
    if (auto it = pool.idle.find(charge()); it != pool.idle.end()) pool.idle.erase(it);
    pool.peak = std::max(pool.peak, pool.used += charge());
    ++pool.buffers;
  }
  ~Buffer() {
    Pool& pool = pools[device];
    pool.used -= charge();
    --pool.buffers;
    pool.idle.emplace(charge(), true);
    if (lent) device_memory::release(lent);
  }
  size_t charge() const { return (bytes.size() + 1023) / 1024 * 1024; }
};

// Copies items at any strides into a dense array.
inline Bytes gather(const char* source, size_t size, const Dims& dims, const Dims& strides) {
  Bytes out(count(dims) * size);
  char* to = out.data();
  for (long long l = 0; l < dims[3]; ++l) {
    for (long long k = 0; k < dims[2]; ++k) {
      for (long long j = 0; j < dims[1]; ++j, to += dims[0] * size) {
        const char* from = source + (j * strides[1] + k * strides[2] + l * strides[3]) * size;
        if (strides[0] == 1) {
          std::memcpy(to, from, dims[0] * size);
          continue;
        }
        for (long long i = 0; i < dims[0]; ++i) {
          std::copy_n(from + i * strides[0] * size, size, to + i * size);
        }
      }
    }
  }
  return out;
}

struct Array {
  int backend = kIdentity.backend;  // First, so that any library can read another's.
  int device = active_device;
  int type;
  Dims dims, strides;
  long long offset = 0;
  std::shared_ptr<Buffer> buffer;
  std::function<Bytes()> expression;  // In place of a buffer, until it is evaluated.

  Array(int type, const Dims& dims, std::function<Bytes()> expression)
      : type(type), dims(dims), strides(dense(dims)), expression(std::move(expression)) {}
  Array(int type, const Dims& dims, Bytes values) : Array(type, dims, std::function<Bytes()>()) {
    buffer = std::make_shared<Buffer>(std::move(values));
  }

  bool is_dense() const { return strides == dense(dims); }

  Bytes values() const {
    if (!buffer) return expression();
    if (buffer->lent) device_memory::read(buffer->lent, buffer->bytes.data(), buffer->bytes.size());
    return gather(buffer->bytes.data() + offset * item_size(type), item_size(type), dims, strides);
  }

  Bytes broadcast(const Dims& to) const {
    if (to == dims) return values();
    Dims steps = dense(dims);
    for (int d = 0; d < 4; ++d) steps[d] *= dims[d] > 1;
    return gather(values().data(), item_size(type), to, steps);
  }

  Array copy() const { return Array(type, dims, values()); }

  Array& evaluate() {
    if (!buffer) *this = copy();
    return *this;
  }
};
