// Multiplies by a weight that is not quantized, such as a router's or a LoRA adapter's.
#pragma once

#include "lanes.h"
#include "tile.h"

namespace bitlathe::cpu {
namespace {

// Each lane of a product is summed in the order of the inputs, however many rows are taken at once.
template <class Isa, Dtype kDtype>
struct Dense {
  using Floats = typename Isa::Floats;
  static constexpr int kOutputs = 4, kRows = Isa::kRows * kTileVectors<Isa> / kOutputs;

  template <int Rows>
  BITLATHE_INLINE static void multiply_rows(const DensePanel& panel, const Sums& sums,
                                            int64_t row) {
    const float* x = panel.x + row * panel.x_stride;
    for (int first = 0; first < panel.outputs; first += kOutputs) {
      const std::byte* weights[kOutputs];
      BITLATHE_FOR(i, kOutputs) {  // past the end, another output stands in
        const int output = first + i < panel.outputs ? first + i : first;
        weights[i] = panel.weight.data + output * panel.k * size_of(kDtype);
      }
      Floats dots[Rows][kOutputs] = {};
      each_stretch<Isa>(panel.k, [&](Stretch<Isa> part) {
        Floats values[Rows];
        BITLATHE_FOR(r, Rows) values[r] = part.read(x + r * panel.x_stride);
        BITLATHE_FOR(i, kOutputs) {
          const Floats weight = pinned(part.read({weights[i], kDtype}));
          BITLATHE_FOR(r, Rows) dots[r][i] = Isa::multiply_add(values[r], weight, dots[r][i]);
        }
      });
      BITLATHE_FOR(r, Rows) {
        Vectors<kOutputs>::Floats folded[kOutputs];
        BITLATHE_FOR(i, kOutputs) folded[i] = fold<kOutputs>(dots[r][i], Sum{});
        store(sums.values + (row + r) * sums.stride + first, lane_sums(folded));
      }
    }
  }

  [[gnu::flatten]] static void multiply(const DensePanel& panel, const Sums& sums) {
    int64_t row = 0;
    for (; row + kRows <= sums.rows; row += kRows) multiply_rows<kRows>(panel, sums, row);
    for (; row + 2 <= sums.rows; row += 2) multiply_rows<2>(panel, sums, row);
    if (row < sums.rows) multiply_rows<1>(panel, sums, row);
  }
};

template <class Isa>
void multiply_dense(const DensePanel& panel, const Sums& sums) {
  switch (panel.weight.dtype) {
    case Dtype::float32:
      return Dense<Isa, Dtype::float32>::multiply(panel, sums);
    case Dtype::bfloat16:
      return Dense<Isa, Dtype::bfloat16>::multiply(panel, sums);
    case Dtype::float16:
      return Dense<Isa, Dtype::float16>::multiply(panel, sums);
  }
}

}  // namespace
}  // namespace bitlathe::cpu
