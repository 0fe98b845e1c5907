// Builds every kernel for one instruction set, which is a class derived from Vectors<lanes> with:
//
//   kPanels, kRows   the panels and rows whose sums fit in its registers
//   kStreamingPanels the panels to take at once for a few rows, where memory is the limit
//   kShortSums       whether `dot` keeps two 16-bit sums per lane; if so, `widen` adds the two
//   kSignedCodes     whether `dot` reads codes as signed bytes
//   broadcast(p)     the 4 bytes at p, in the form that `dot` takes as its activations
//   dot(s, c, a)     s plus, in each lane, the products of its 4 codes with the 4 activations
//   multiply_add     a * b + c, rounded the same way wherever it is inlined
//   shuffle(t, c)    for each byte of c, which is below 16, that byte of t
//   look_up(t, c)    optional: for each lane of c, which is below 16, that float of t
//   from_float16, to_float16, and optionally from_int8 and from_uint16
#pragma once

#include "attention.h"
#include "dense.h"
#include "dequantize.h"
#include "exact.h"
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
};

template <class Isa, int Bits, int Span, int StoredBits = Bits>
constexpr void set_methods(Kernels& kernels, int codes, int longest) {
  using Few = std::conditional_t<Isa::kStreamingPanels == Isa::kPanels, Isa, Streaming<Isa>>;
  Method method = kernels.rounded[codes][longest] = Rounded<Isa, Bits, Span, StoredBits>::method();
  method.unpack = nullptr;
  kernels.streaming[codes][longest] =
      Rounded<Few, Bits, Span, StoredBits>::template reading_codes<kStreamingRows>(method);
}

template <class Isa>
constexpr Kernels kernels_for() {
  static_assert(Isa::kPanels <= kMaxPanels && Isa::kStreamingPanels <= kMaxPanels);
  static_assert(Isa::kRows <= kMaxBandRows);
  Kernels kernels{};
  unroll<3>([&](auto j) {
    constexpr int kSpan = 16 << j, kShortSpan = j == 2 ? 32 : kSpan;
    // 16-bit sums of 8-bit codes need coarser activations, which a span of 64 cannot afford.
    constexpr int kByteSpan = Isa::kShortSums ? kShortSpan : kSpan;
    unroll<7>([&](auto i) { set_methods<Isa, i + 1, kSpan>(kernels, i, j); });
    set_methods<Isa, 8, kByteSpan>(kernels, 7, j);
    // The usual tables of 3 bits come in short groups.
    set_methods<Isa, 8, kShortSpan, 3>(kernels, kTableOf3Bits, j);
    set_methods<Isa, 8, kByteSpan, 4>(kernels, kTableOf4Bits, j);
    set_methods<Isa, Isa::kShortSums ? 5 : 8, kByteSpan, 4>(kernels, kNarrowTable, j);
  });
  unroll<8>([&](auto i) {
    kernels.exact[i] = Exact<Isa>::template method<i + 1>();
    kernels.dequantize_row[i] = dequantize_row<Isa, i + 1>;
  });
  kernels.survey = Surveyor<Isa>::survey;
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
