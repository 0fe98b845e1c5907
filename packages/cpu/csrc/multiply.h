// Multiplies activations by weights, several at a time, on a team of threads.
#pragma once

#include <span>

#include "arena.h"
#include "kernels.h"
#include "threads.h"

namespace bitlathe::cpu {

// What the leader of a team computes with.
struct Context {
  const Kernels& kernels;
  Team& team;
  Arena& arena;
  bool exact;

  // Calls body(i) for each of `count` items, which are passes over `values` values each.
  template <class Body>
  void each(int64_t count, int64_t values, Body body) const {
    team.share(count, ceil_div(kThreadValues, values), [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) body(i);
    });
  }
};

// Rows of floats.
struct Matrix {
  std::byte* data;
  int64_t stride;  // in bytes
  Dtype dtype;

  std::byte* row(int64_t i) const { return data + i * stride; }
  float* floats(int64_t i) const { return reinterpret_cast<float*>(row(i)); }
  Values values(int64_t i) const { return {row(i), dtype}; }
  Matrix from_row(int64_t i) const { return {row(i), stride, dtype}; }
  bool operator==(const Matrix&) const = default;
};

// An [n, k] weight: in the panels of `layout`, or else as contiguous floats of `dtype`.
struct Weight {
  const std::byte* data;
  const Layout* layout;
  int64_t n, k;
  Dtype dtype = Dtype::float32;
};

// `x @ weight.T + bias`, which is written to `out`, or added to it `factor` times.
// A weight that is not quantized needs x in float32.
struct Product {
  Weight weight;
  Matrix x;
  int64_t rows;
  Values bias;  // whose data may be null
  Matrix out;
  bool adds = false;
  float factor = 1;
};

// A row's result is the same bits whatever other rows and products there are, on any team.
// Neighbours with the same x round it once, if their kernels agree. No two may share an output.
void multiply(const Context& context, std::span<const Product> products);

}  // namespace bitlathe::cpu
