// Builds every kernel for one instruction set, which is a class derived from Vectors<lanes> with:
//
//   kPanels, kRows   the panels and rows whose sums fit in its registers
//   kStreamingPanels the panels to take at once for one or two rows
//   kShortSums       whether `dot` keeps two 16-bit sums per lane; if so, `widen` adds the two
//   kSignedCodes     whether `dot` reads codes as signed bytes
//   broadcast(p)     the 4 bytes at p, in the form that `dot` takes as its activations
//   dot(s, c, a)     s plus, in each lane, the products of its 4 codes with the 4 activations
//   from_float16, to_float16
#pragma once

#include "dequantize.h"
#include "exact.h"
#include "quantize.h"
#include "rounded.h"

namespace bitlathe::cpu {
namespace {

template <class Isa>
[[gnu::flatten]] void finish(const Output& output) {
  float bias[kPanelOutputs] = {};
  if (output.bias) read_values<Isa, kPanelOutputs>(output.bias, output.dtype, output.outputs, bias);
  for (int64_t row = 0; row < output.rows; ++row) {
    const float* sums = output.sums + row * output.sums_stride;
    float values[kPanelOutputs];
    for (int i = 0; i < kPanelOutputs; i += Isa::kLanes) {
      store(values + i,
            load<typename Isa::Floats>(sums + i) + load<typename Isa::Floats>(bias + i));
    }
    write_values<Isa, kPanelOutputs>(values, output.outputs, output.dtype,
                                     output.out + row * output.out_stride);
  }
}

template <class Isa>
[[gnu::flatten]] int64_t spin_dots(int64_t turns) {
  constexpr int kSums = 12;
  typename Isa::Ints sums[kSums] = {};
  typename Isa::Words codes{};
  typename Isa::Ints values{};
  for (int64_t turn = 0; turn < turns; ++turn) {
    BITLATHE_FOR(i, kSums) {
      codes = pinned(codes);
      sums[i] = Isa::dot(sums[i], codes, values + 1);
    }
  }
  BITLATHE_FOR(i, kSums) pinned(sums[i]);
  return turns * kSums * Isa::kLanes * kStepInputs;
}

// Few rows leave registers for more panels, and memory delivers two streams faster than one.
template <class Isa>
struct Streaming : Isa {
  static constexpr int kPanels = Isa::kStreamingPanels;
};

template <class Isa, int Bits, int Span>
constexpr Method streaming_method() {
  Method method = Rounded<Isa, Bits, Span>::method();
  if constexpr (Isa::kStreamingPanels != Isa::kPanels) {
    using Wide = Rounded<Streaming<Isa>, Bits, Span>;
    method.panels = Isa::kStreamingPanels;
    method.band_rows = kStreamingRows;
    unroll<kStreamingRows>([&](auto i) {
      method.from_codes[i] = Wide::template multiply<i + 1, typename Wide::Packed>;
    });
  }
  return method;
}

template <class Isa>
constexpr Kernels kernels_for() {
  static_assert(Isa::kPanels <= kMaxPanels && Isa::kStreamingPanels <= kMaxPanels);
  static_assert(Isa::kRows <= kMaxBandRows);
  Kernels kernels{};
  unroll<8>([&](auto i) {
    constexpr int kBits = i + 1;
    unroll<3>([&](auto j) {
      // 16-bit sums of 8-bit codes need coarser activations, which a span of 64 cannot afford.
      constexpr int kSpan = Isa::kShortSums && kBits == 8 && j == 2 ? 32 : 16 << j;
      kernels.rounded[i][j] = Rounded<Isa, kBits, kSpan>::method();
      kernels.streaming[i][j] = streaming_method<Isa, kBits, kSpan>();
    });
    kernels.exact[i] = Exact<Isa>::template method<kBits>();
    kernels.dequantize_row[i] = dequantize_row<Isa, kBits>;
  });
  kernels.finish = finish<Isa>;
  kernels.quantize_groups = quantize_groups<Isa>;
  kernels.spin_dots = spin_dots<Isa>;
  return kernels;
}

}  // namespace
}  // namespace bitlathe::cpu
