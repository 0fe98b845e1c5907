// Runs GPU kernels on the host, with a fiber for each thread. A dialect (CUDA, Metal, Ascend SIMT)
// is a header that spells its built-ins with these functions. program.py builds and drives it.
//
// Blocks run one after another. Within a block, one subgroup runs as far as it can before the next
// starts, and within a subgroup one lane does, so a missing barrier gives wrong numbers in at least
// one of the two orders. Memory is therefore sequentially consistent, and atomics are plain code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

namespace simt {

struct Dim3 {
  unsigned x, y, z;
};

struct Thread {
  Dim3 index, block_index, block_size, grid_size;
  unsigned flat_index;  // within the block, with x fastest
  unsigned lane, subgroup, subgroup_size;
};

// Where a collective is written. A dialect's wrapper takes `Site site = {}` and hands it on.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  const char* file;
  int line;
};

using LaneMask = std::uint64_t;
inline constexpr LaneMask kAllLanes = ~LaneMask{0};
inline constexpr std::size_t kMaxExchangeBytes = 64;

// The thread that is running.
const Thread& self();

// Ends the launch with an error that names the running thread.
[[noreturn]] void fail(const char* message);

// The launch's dynamic shared memory: exactly its size, and all ones (NaN) when a block starts.
// For shared arrays of a fixed size, a function's `static` variable does the job.
void* shared_memory();
std::size_t shared_bytes();

// Waits for the block. It is an error for a thread to exit instead, or to wait at another site.
void barrier(Site site = {});

namespace detail {
const std::byte* exchange(const void* value, std::size_t size, LaneMask mask, Site site);
}

// What each lane gave to an exchange. It is valid until this thread's next collective.
template <class T>
struct Lanes {
  T operator[](unsigned lane) const {
    if (!has(lane)) fail("read from a lane that took no part in the exchange");
    T value;
    std::memcpy(&value, slots + lane * kMaxExchangeBytes, sizeof(T));
    return value;
  }
  bool has(unsigned lane) const { return lane < 64 && (mask >> lane & 1); }

  const std::byte* slots;
  LaneMask mask;
};

// The lanes of this subgroup that exist: the last subgroup of a block may be short.
LaneMask existing_lanes();

// Waits for the lanes in `mask`, which must all come to this site, and shows each one's value.
// Shuffles, votes, reductions and matrix instructions are all built on it.
template <class T>
Lanes<T> exchange(const T& value, LaneMask mask = kAllLanes, Site site = {}) {
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= kMaxExchangeBytes);
  mask &= existing_lanes();
  return {detail::exchange(&value, sizeof(T), mask, site), mask};
}

template <class T>
T shuffle(const T& value, unsigned from_lane, LaneMask mask = kAllLanes, Site site = {}) {
  return exchange(value, mask, site)[from_lane];
}

inline void subgroup_barrier(LaneMask mask = kAllLanes, Site site = {}) {
  exchange(char{}, mask, site);
}

namespace detail {

struct Argument {
  const std::byte* bytes;
  std::size_t size;
};

template <class T>
decltype(auto) read(Argument argument) {
  if constexpr (std::is_reference_v<T>) {
    return *read<std::remove_reference_t<T>*>(argument);
  } else {
    if (argument.size != sizeof(T)) fail("an argument's size is not that of its parameter");
    T value;
    std::memcpy(static_cast<void*>(&value), argument.bytes, sizeof(T));
    return T(value);
  }
}

void add_kernel(const char* name, std::size_t arity, std::function<void(const Argument*)> body);

template <class... Parameters, std::size_t... I>
void call(void (*kernel)(Parameters...), [[maybe_unused]] const Argument* arguments,
          std::index_sequence<I...>) {
  kernel(read<Parameters>(arguments[I])...);
}

}  // namespace detail

// Makes a kernel known by name. A reference parameter takes a tensor, as a pointer does.
template <class... Parameters>
bool add_kernel(const char* name, void (*kernel)(Parameters...)) {
  detail::add_kernel(name, sizeof...(Parameters), [kernel](const detail::Argument* arguments) {
    detail::call(kernel, arguments, std::index_sequence_for<Parameters...>{});
  });
  return true;
}

}  // namespace simt

#define SIMT_JOIN_(a, b) a##b
#define SIMT_JOIN(a, b) SIMT_JOIN_(a, b)
// SIMT_KERNEL("scale", scale<float, 4>); at namespace scope. `+[](float* x) {...}` works too.
#define SIMT_KERNEL(name, ...) \
  static const bool SIMT_JOIN(simt_kernel_, __COUNTER__) = ::simt::add_kernel(name, __VA_ARGS__)
