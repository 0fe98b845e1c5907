// Vectors of 32-bit lanes, and their conversions to and from the dtypes.
//
// The headers of this folder are compiled once per instruction set, each time with a small `Isa`
// class from ../isa/. Their unnamed namespaces keep those copies apart.
#pragma once

#include "../kernels.h"

// A loop that is always unrolled, so that the arrays that it indexes can live in registers. It is
// much cheaper to compile than `unroll`, which is for indices that must be constants.
#define BITLATHE_FOR(index, count) \
  _Pragma("GCC unroll 16") for (int index = 0; index < (count); ++index)

namespace bitlathe::cpu {
namespace {

template <int Lanes>
struct Vectors {
  static constexpr int kLanes = Lanes;
  typedef float Floats __attribute__((vector_size(4 * Lanes)));
  typedef int32_t Ints __attribute__((vector_size(4 * Lanes)));
  typedef uint32_t Words __attribute__((vector_size(4 * Lanes)));
  typedef uint16_t Halves __attribute__((vector_size(2 * Lanes)));

  static Ints from_int8(const std::byte* from) {
    int32_t values[Lanes];
    for (int i = 0; i < Lanes; ++i) values[i] = static_cast<int8_t>(from[i]);
    Ints vector;
    __builtin_memcpy(&vector, values, sizeof values);
    return vector;
  }
};

template <class T>
BITLATHE_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
BITLATHE_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

BITLATHE_INLINE void prefetch(const std::byte* base, int64_t offset) {
  // The address may lie past the buffer, which is harmless to a prefetch but not to a pointer.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// The value in every lane. Adding it to zeros would cost an addition, for the sake of -0.
template <class Isa>
BITLATHE_INLINE typename Isa::Floats splat(float value) {
  return value - typename Isa::Floats{};
}

// Puts a vector in a register and hides its value. Compilers otherwise reorder a chain of integer
// additions into a tree, and spill its leaves.
template <class Vector>
BITLATHE_INLINE Vector pinned(Vector vector) {
#if defined(BITLATHE_UNPINNED)  // for vectors wider than the processor's
#elif defined(__x86_64__)
  asm volatile("" : "+v"(vector));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(vector));
#endif
  return vector;
}

template <class Isa>
BITLATHE_INLINE typename Isa::Floats load_floats(const std::byte* from, Dtype dtype) {
  using Floats = typename Isa::Floats;
  using Halves = typename Isa::Halves;
  if (dtype == Dtype::float16) return Isa::from_float16(load<Halves>(from));
  if (dtype == Dtype::float32) return load<Floats>(from);
  const auto halves = load<Halves>(from);
  if constexpr (requires { Isa::from_uint16(halves); }) {  // GCC would widen it in two halves
    return Floats(Isa::from_uint16(halves) << 16);
  } else {
    return Floats(__builtin_convertvector(halves, typename Isa::Words) << 16);
  }
}

template <class Isa>
BITLATHE_INLINE void store_floats(std::byte* to, Dtype dtype, typename Isa::Floats values) {
  using Words = typename Isa::Words;
  if (dtype == Dtype::float32) return store(to, values);
  if (dtype == Dtype::float16) return store(to, Isa::to_float16(values));
  const Words bits = Words(values);
  const Words nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Words rounded = values == values ? nearest_even : Words{} + 0x7fc0;
  store(to, __builtin_convertvector(rounded, typename Isa::Halves));
}

// Reads Count values, of which only the first `valid` exist. The others become zero.
template <class Isa, int Count>
BITLATHE_INLINE void read_values(const std::byte* from, Dtype dtype, int64_t valid, float* to) {
  std::byte padded[Count * sizeof(float)];
  if (valid < Count) [[unlikely]] {
    __builtin_memset(padded, 0, sizeof padded);
    if (valid > 0) __builtin_memcpy(padded, from, valid * size_of(dtype));
    from = padded;
  }
  for (int i = 0; i < Count; i += Isa::kLanes) {
    store(to + i, load_floats<Isa>(from + i * size_of(dtype), dtype));
  }
}

// Writes the first `valid` of Count values.
template <class Isa, int Count>
BITLATHE_INLINE void write_values(const float* from, int64_t valid, Dtype dtype, std::byte* to) {
  std::byte padded[Count * sizeof(float)];
  std::byte* whole = valid < Count ? padded : to;
  for (int i = 0; i < Count; i += Isa::kLanes) {
    store_floats<Isa>(whole + i * size_of(dtype), dtype, load<typename Isa::Floats>(from + i));
  }
  if (valid < Count) [[unlikely]]
    __builtin_memcpy(to, padded, valid * size_of(dtype));
}

// Reads span `index` of a row, times its gain.
template <class Isa, int Span>
BITLATHE_INLINE void read_span(const Row& row, int64_t index, float* to) {
  const int64_t at = index * Span < row.k ? index * Span : row.k;
  const Dtype dtype = row.values.dtype;
  read_values<Isa, Span>(row.values.data + at * size_of(dtype), dtype, row.k - at, to);
  for (int i = 0; i < Span; i += Isa::kLanes) {
    store(to + i, load<typename Isa::Floats>(to + i) * row.gain);
  }
}

// The part of an array that one vector holds: `count` values from index `at`. Other lanes are zero.
template <class Isa>
struct Stretch {
  using Floats = typename Isa::Floats;
  int64_t at;
  int count;

  BITLATHE_INLINE Floats read(Values from) const {
    const std::byte* first = from.data + at * size_of(from.dtype);
    if (count == Isa::kLanes) return load_floats<Isa>(first, from.dtype);
    float values[Isa::kLanes];
    read_values<Isa, Isa::kLanes>(first, from.dtype, count, values);
    return load<Floats>(values);
  }

  BITLATHE_INLINE Floats read(const float* from) const {
    return read({reinterpret_cast<const std::byte*>(from), Dtype::float32});
  }

  BITLATHE_INLINE void write(std::byte* to, Dtype dtype, Floats values) const {
    write_values<Isa, Isa::kLanes>(reinterpret_cast<const float*>(&values), count, dtype,
                                   to + at * size_of(dtype));
  }

  BITLATHE_INLINE void write(float* to, Floats values) const {
    write(reinterpret_cast<std::byte*>(to), Dtype::float32, values);
  }
};

// Calls body(stretch) over `count` values.
template <class Isa, class Body>
BITLATHE_INLINE void each_stretch(int64_t count, Body body) {
  int64_t at = 0;
  for (; at + Isa::kLanes <= count; at += Isa::kLanes) body(Stretch<Isa>{at, Isa::kLanes});
  if (at < count) body(Stretch<Isa>{at, static_cast<int>(count % Isa::kLanes)});
}

}  // namespace
}  // namespace bitlathe::cpu
