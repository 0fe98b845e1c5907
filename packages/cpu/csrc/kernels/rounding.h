// Rounds activations to 8-bit integers, with one scale per span of 16, 32 or 64 inputs.
#pragma once

#include <limits>

#include "vectors.h"

namespace bitlathe::cpu {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kSmallest = std::numeric_limits<float>::min();  // that is not subnormal

// How an instruction set sums one span at one width.
//
// Without a 32-bit dot product (Isa::kShortSums), each lane has two 16-bit sums, each of two inputs
// per step. Widening them after every step would halve the speed, so they go on for a run of steps.
// They wrap freely on the way, and must only end in range. Two things see to that: a sum starts at
// -centre * (its activations), which makes it a sum over `code - centre`, and a span whose
// activations are too many and too large is given a coarser scale, at most by a factor of two.
template <class Isa, int Bits, int Span>
struct Scheme {
  static constexpr int kSteps = Span / kStepInputs;
  static constexpr int kRunSteps = Isa::kShortSums && (512 >> Bits) < kSteps ? 512 >> Bits : kSteps;
  static constexpr int kRuns = kSteps / kRunSteps;
  static constexpr int kRunProducts = 2 * kRunSteps;

  static constexpr bool kStarts = Isa::kShortSums && kRunProducts * 127 * ((1 << Bits) - 1) > 32767;
  static constexpr bool kFlips = Isa::kSignedCodes && Bits == 8;
  static constexpr int kCentre = kStarts || kFlips ? 1 << (Bits - 1) : 0;
  static constexpr bool kCoarsens = kStarts && kRunProducts * 127 * kCentre > 32767;

  // One span of one row.
  struct Record {
    int8_t values[Span];
    float scale;
    float sum;  // of the values, for the weight's offset
    uint32_t starts[kRuns];
  };
};

// One step of activations. A lane's 16-bit sums take inputs 0 and 1, and inputs 2 and 3.
using Quad = Vectors<kStepInputs>;

template <class V>
BITLATHE_INLINE V swap_pairs(V v) {
  return __builtin_shufflevector(v, v, 1, 0, 3, 2);
}

template <class V>
BITLATHE_INLINE V swap_halves(V v) {
  return __builtin_shufflevector(v, v, 2, 3, 0, 1);
}

// Magnitudes are compared as integers, which puts infinity and NaN on top.
BITLATHE_INLINE Quad::Ints magnitude(Quad::Floats v) { return Quad::Ints(v) & 0x7fffffff; }

BITLATHE_INLINE Quad::Ints larger(Quad::Ints a, Quad::Ints b) { return a > b ? a : b; }

BITLATHE_INLINE float largest(Quad::Ints magnitudes) {
  magnitudes = larger(magnitudes, swap_pairs(magnitudes));
  return Quad::Floats(larger(magnitudes, swap_halves(magnitudes)))[0];
}

// The least scale at which no 16-bit sum of the span can end out of range.
template <class S, int Bits>
BITLATHE_INLINE float least_safe_scale(const Quad::Floats* steps) {
  // Rounding can add a half to each of a run's activations.
  constexpr float kRoom = 32767 / S::kCentre - S::kRunProducts / 2;
  Quad::Ints least{};
  for (int run = 0; run < S::kRuns; ++run) {
    Quad::Floats total{};
    for (int i = 0; i < S::kRunSteps; ++i) {
      const Quad::Floats step = steps[run * S::kRunSteps + i];
      total += Quad::Floats(magnitude(step)) * (1 / kRoom);
      if constexpr (Bits == 8) {  // vpmaddubsw saturates unless 255 * |a0 + a1| fits
        const Quad::Floats share = step * (1.0f / 127);
        least = larger(least, magnitude(share + swap_pairs(share)));
      }
    }
    least = larger(least, Quad::Ints(total + swap_pairs(total)));
  }
  return largest(least);
}

template <class S, int Bits>
BITLATHE_INLINE void round_span(const Quad::Floats* steps, typename S::Record& record) {
  Quad::Ints top{};
  for (int i = 0; i < S::kSteps; ++i) top = larger(top, magnitude(steps[i]));
  const float peak = largest(top);
  if (!(peak <= kLargest)) [[unlikely]] {
    record = {};
    record.scale = __builtin_nanf("");
    return;
  }

  float scale = peak / 127;
  if constexpr (S::kCoarsens) {
    // A whole number of levels keeps the peak exact.
    const float least = least_safe_scale<S, Bits>(steps);
    if (least > scale && least >= kSmallest) scale = peak / static_cast<int>(peak / least);
  }
  record.scale = scale = scale < kSmallest ? kSmallest : scale;

  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  const float inverse = 1 / scale;
  int32_t values[S::kSteps * kStepInputs];
  Quad::Ints sum{};
  for (int run = 0; run < S::kRuns; ++run) {
    Quad::Ints total{};
    for (int i = run * S::kRunSteps; i < (run + 1) * S::kRunSteps; ++i) {
      const auto step = Quad::Ints(steps[i] * inverse + kRounder) - load<int32_t>(&kRounder);
      store(values + i * kStepInputs, step);
      total += step;
    }
    sum += total;
    const auto start = Quad::Words((total + swap_pairs(total)) * -S::kCentre);
    record.starts[run] = (start[0] & 0xffff) | start[2] << 16;
  }
  sum += swap_pairs(sum);
  record.sum = static_cast<float>(sum[0] + sum[2]);
  for (int i = 0; i < S::kSteps * kStepInputs; ++i) {
    record.values[i] = static_cast<int8_t>(values[i]);
  }
}

template <class Isa, int Bits, int Span>
[[gnu::flatten]] void round_row(const std::byte* row, Dtype dtype, int64_t k, std::byte* records,
                                int64_t count, int64_t stride) {
  using S = Scheme<Isa, Bits, Span>;
  for (int64_t i = 0; i < count; ++i) {
    Quad::Floats steps[S::kSteps];
    const int64_t at = i * Span < k ? i * Span : k;
    read_values<Isa, Span>(row + at * size_of(dtype), dtype, k - at,
                           reinterpret_cast<float*>(steps));
    round_span<S, Bits>(steps, *reinterpret_cast<typename S::Record*>(records + i * stride));
  }
}

}  // namespace
}  // namespace bitlathe::cpu
