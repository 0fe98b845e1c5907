// Builds every kernel for one instruction set, which is a class derived from Vectors<lanes> with:
//
//   kPanels, kRows   the panels and rows whose sums fit in its registers
//   kStreamingPanels the panels to take at once for a few rows, where memory is the limit
//   kShortSums       whether `dot` keeps two 16-bit sums per lane; if so, `widen` adds the two
//   kSignedCodes     whether `dot` reads codes as signed bytes
//   broadcast(p)     the 4 bytes at p, in the form that `dot` takes as its activations
//   dot(s, c, a)     s plus, in each lane, the products of its 4 codes with the 4 activations
//   shuffle(t, c)    for each byte of c, which is below 16, that byte of t
//   look_up(t, c)    optional: for each lane of c, which is below 16, that float of t
//   from_float16, to_float16, and optionally from_int8
#pragma once

#include "attention.h"
#include "dense.h"
#include "dequantize.h"
#include "exact.h"
#include "outliers.h"
#include "quantize.h"
#include "recurrent.h"
#include "rounded.h"
#include "rowwise.h"

namespace bitlathe::cpu {
namespace {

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
  static constexpr int kBandRows = Isa::kPanels * Isa::kRows >= 4 * kPanels ? 2 : 1;
};

template <class Isa>
constexpr Kernels kernels_for() {
  static_assert(Isa::kPanels <= kMaxPanels && Isa::kStreamingPanels <= kMaxPanels);
  static_assert(Isa::kRows <= kMaxBandRows);
  using Few = Streaming<Isa>;
  Kernels kernels{};
  unroll<8>([&](auto i) {
    constexpr int kBits = i + 1;
    unroll<3>([&](auto j) {
      // 16-bit sums of 8-bit codes need coarser activations, which a span of 64 cannot afford.
      constexpr int kSpan = Isa::kShortSums && kBits == 8 && j == 2 ? 32 : 16 << j;
      kernels.rounded[i][j] = Rounded<Isa, kBits, kSpan>::method();
      kernels.precise[i][j] = Rounded<Few, kBits, kSpan>::template precise_method<Few::kBandRows>();
    });
    kernels.exact[i] = Exact<Isa>::template method<kBits>();
    kernels.dequantize_row[i] = dequantize_row<Isa, kBits>;
    kernels.add_outliers[i] = OutlierColumns<Isa>::template add<kBits>;
  });
  unroll<2>([&](auto i) {
    unroll<3>([&](auto j) {
      constexpr int kBits = i + 3;  // the usual tables of 3 bits come in short groups
      constexpr int kSpan = (Isa::kShortSums || kBits == 3) && j == 2 ? 32 : 16 << j;
      kernels.rounded_table[i][j] = Rounded<Isa, 8, kSpan, kBits>::method();
      kernels.precise_table[i][j] =
          Rounded<Few, 8, kSpan, kBits>::template precise_method<Few::kBandRows>();
    });
  });
  kernels.expand_factors = expand_factors<Isa>;
  kernels.precise_rows = Isa::kShortSums ? 2 : 4;
  kernels.peak = Rowwise<Isa>::peak;
  kernels.add_squares = Rowwise<Isa>::add_squares;
  kernels.gather = Rowwise<Isa>::gather;
  kernels.multiply_dense = multiply_dense<Isa>;
  kernels.finish = Rowwise<Isa>::finish;
  kernels.convert = Rowwise<Isa>::convert;
  kernels.add = Rowwise<Isa>::add;
  kernels.rms_norm = Rowwise<Isa>::rms_norm;
  kernels.gate = Rowwise<Isa>::gate;
  kernels.rotate = Rowwise<Isa>::rotate;
  kernels.scale = Rowwise<Isa>::scale;
  kernels.cap = Rowwise<Isa>::cap;
  kernels.clamped_gate = Rowwise<Isa>::clamped_gate;
  kernels.encode = encode<Isa>;
  kernels.attend = attend<Isa>;
  kernels.merge = merge<Isa>;
  kernels.transpose_taps = Recurrent<Isa>::transpose_taps;
  kernels.convolve = Recurrent<Isa>::convolve;
  kernels.unit_norm = Recurrent<Isa>::unit_norm;
  kernels.delta_rule = Recurrent<Isa>::delta_rule;
  kernels.quantize_groups = quantize_groups<Isa>;
  kernels.spin_dots = spin_dots<Isa>;
  return kernels;
}

}  // namespace
}  // namespace bitlathe::cpu
