// Rounds activations to 8-bit integers, with one scale per span of 16, 32 or 64 inputs.
#pragma once

#include <limits>

#include "lanes.h"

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
  static constexpr int kBits = Bits, kSpan = Span;
  static constexpr int kSteps = Span / kStepInputs;
  static constexpr int kRunSteps = Isa::kShortSums && (512 >> Bits) < kSteps ? 512 >> Bits : kSteps;
  static constexpr int kRuns = kSteps / kRunSteps;
  static constexpr int kRunProducts = 2 * kRunSteps;

  static constexpr bool kStarts = Isa::kShortSums && kRunProducts * 127 * ((1 << Bits) - 1) > 32767;
  static constexpr bool kFlips = Isa::kSignedCodes && Bits == 8;
  static constexpr int kCentre = kStarts || kFlips ? 1 << (Bits - 1) : 0;
  static constexpr bool kCoarsens = kStarts && kRunProducts * 127 * kCentre > 32767;

  // One span of one row.
  struct RoundedSpan {
    int8_t values[Span];
    float scale;
    float sum;  // of the values times the scale, and of the outliers: for the weight's offset
    uint32_t starts[kRuns];
  };
};

// A lane's 16-bit sums take inputs 0 and 1 of each step, and inputs 2 and 3. This adds up a vector
// of steps in that way, to {first, first, second, second}.
template <class Vector>
BITLATHE_INLINE auto pair_sums(Vector steps) {
  const auto step = fold<kStepInputs>(steps, Sum{});
  return step + swap_pairs(step);
}

// The least scale at which no 16-bit sum of the span can end out of range.
template <class Isa, class S>
BITLATHE_INLINE float least_safe_scale(const typename Isa::Floats* x) {
  using Floats = typename Isa::Floats;
  constexpr int kRunVectors = S::kRunSteps * kStepInputs / Isa::kLanes;
  // Rounding can add a half to each of a run's activations.
  constexpr float kRoom = 32767 / S::kCentre - S::kRunProducts / 2;
  Vectors<kStepInputs>::Floats for_runs{};
  Floats for_pairs{};
  for (int run = 0; run < S::kRuns; ++run) {
    Floats total{};
    for (int i = run * kRunVectors; i < (run + 1) * kRunVectors; ++i) {
      total += Floats(magnitude<Isa>(x[i])) * (1 / kRoom);
      if constexpr (S::kBits == 8) {  // vpmaddubsw saturates unless 255 * |a0 + a1| fits
        const Floats share = x[i] * (1.0f / 127);
        for_pairs = Larger{}(for_pairs, Floats(magnitude<Isa>(share + swap_pairs(share))));
      }
    }
    for_runs = Larger{}(for_runs, pair_sums(total));
  }
  return reduce(Larger{}(for_runs, fold<kStepInputs>(for_pairs, Larger{})), Larger{});
}

template <class Isa, int Count>
BITLATHE_INLINE float peak_of(const typename Isa::Floats* x) {
  typename Isa::Ints top{};
  for (int i = 0; i < Count; ++i) top = Larger{}(top, magnitude<Isa>(x[i]));
  return __builtin_bit_cast(float, reduce(top, Larger{}));
}

// Sets what is larger than the limit to zero, and returns the sum of that.
template <class Isa, int Count>
BITLATHE_INLINE float take_outliers(typename Isa::Floats* x, float limit) {
  using Floats = typename Isa::Floats;
  Floats total{};
  for (int i = 0; i < Count; ++i) {
    const auto is_outlier = Floats(magnitude<Isa>(x[i])) > limit;
    total += is_outlier ? x[i] : Floats{};
    x[i] = is_outlier ? Floats{} : x[i];
  }
  return reduce(total, Sum{});
}

template <class Isa, class S>
BITLATHE_INLINE void round_span(typename Isa::Floats* x, float limit,
                                typename S::RoundedSpan& span) {
  using Ints = typename Isa::Ints;
  constexpr int kVectors = S::kSpan / Isa::kLanes, kRunVectors = kVectors / S::kRuns;
  float peak = peak_of<Isa, kVectors>(x), outliers = 0;
  if (peak > limit) {
    outliers = take_outliers<Isa, kVectors>(x, limit);
    peak = peak_of<Isa, kVectors>(x);
  }
  if (!(peak <= kLargest)) [[unlikely]] {
    span = {};
    span.scale = __builtin_nanf("");
    return;
  }

  float scale = peak / 127;
  if constexpr (S::kCoarsens) {
    // A whole number of levels keeps the peak exact.
    const float least = least_safe_scale<Isa, S>(x);
    if (least > scale && least >= kSmallest) scale = peak / static_cast<int>(peak / least);
  }
  span.scale = scale = scale < kSmallest ? kSmallest : scale;

  const float inverse = 1 / scale;
  int32_t values[S::kSpan];
  Vectors<kStepInputs>::Ints sums{};
  for (int run = 0; run < S::kRuns; ++run) {
    Ints total{};
    for (int i = run * kRunVectors; i < (run + 1) * kRunVectors; ++i) {
      const Ints rounded = nearest<Isa>(x[i] * inverse);
      store(values + i * Isa::kLanes, rounded);
      total += rounded;
    }
    const auto pairs = pair_sums(total);
    sums += pairs;
    const auto start = Vectors<kStepInputs>::Words(pairs * -S::kCentre);
    span.starts[run] = (start[0] & 0xffff) | start[2] << 16;
  }
  span.sum = static_cast<float>(sums[0] + sums[2]) * scale + outliers;
  for (int i = 0; i < S::kSpan; ++i) span.values[i] = static_cast<int8_t>(values[i]);
}

template <class Isa, class S>
[[gnu::flatten]] void round_row(const Row& row, std::byte* spans, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) {
    typename Isa::Floats x[S::kSpan / Isa::kLanes];
    read_span<Isa, S::kSpan>(row, i, reinterpret_cast<float*>(x));
    round_span<Isa, S>(x, row.limit,
                       *reinterpret_cast<typename S::RoundedSpan*>(spans + i * stride));
  }
}

}  // namespace
}  // namespace bitlathe::cpu
