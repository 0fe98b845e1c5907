// Arithmetic on vectors that C++'s operators lack: across the lanes, and functions of each.
#pragma once

#include "vectors.h"

namespace bitlathe::cpu {
namespace {

struct Sum {
  template <class T>
  BITLATHE_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <class T>
  BITLATHE_INLINE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

struct Smaller {
  template <class T>
  BITLATHE_INLINE T operator()(T a, T b) const {
    return a < b ? a : b;
  }
};

template <class Vector>
constexpr int kLanesOf = sizeof(Vector) / 4;

template <int Count>
using Indices = std::make_integer_sequence<int, Count>;

// The lanes (First + Stride * i) ^ Flip of a and b, laid end to end.
template <int First, int Stride, int Flip, class Vector, int... I>
BITLATHE_INLINE auto pick(Vector a, Vector b, std::integer_sequence<int, I...>) {
  return __builtin_shufflevector(a, b, ((First + Stride * I) ^ Flip)...);
}

template <class Vector>
BITLATHE_INLINE Vector swap_pairs(Vector v) {
  return pick<0, 1, 1>(v, v, Indices<kLanesOf<Vector>>{});
}

// Combines the halves of a vector until `Lanes` are left.
template <int Lanes, class Vector, class Combine>
BITLATHE_INLINE auto fold(Vector v, Combine combine) {
  constexpr int kHalf = kLanesOf<Vector> / 2;
  if constexpr (kHalf < Lanes) {
    return v;
  } else {
    constexpr Indices<kHalf> half;
    return fold<Lanes>(combine(pick<0, 1, 0>(v, v, half), pick<kHalf, 1, 0>(v, v, half)), combine);
  }
}

template <class Vector, class Combine>
BITLATHE_INLINE auto reduce(Vector v, Combine combine) {
  auto four = fold<4>(v, combine);
  four = combine(four, swap_pairs(four));
  return combine(four, pick<0, 1, 2>(four, four, Indices<4>{}))[0];
}

// Lane i of the result is the sum of all lanes of v[i]. It uses v up.
template <class Vector>
BITLATHE_INLINE Vector lane_sums(Vector* v) {
  constexpr Indices<kLanesOf<Vector>> all;
  BITLATHE_FOR(level, __builtin_ctz(kLanesOf<Vector>)) {
    const int pairs = kLanesOf<Vector> / 2 >> level;
    BITLATHE_FOR(i, pairs) {
      v[i] =
          pick<0, 2, 0>(v[2 * i], v[2 * i + 1], all) + pick<1, 2, 0>(v[2 * i], v[2 * i + 1], all);
    }
  }
  return v[0];
}

// As integers, which compare as the magnitudes do and put infinity and NaN on top.
template <class Isa>
BITLATHE_INLINE typename Isa::Ints magnitude(typename Isa::Floats v) {
  return typename Isa::Ints(v) & 0x7fffffff;
}

// For magnitudes below 2^22: adding 1.5 * 2^23 leaves the nearest integer in the low bits.
template <class Isa>
BITLATHE_INLINE typename Isa::Ints nearest(typename Isa::Floats v) {
  return typename Isa::Ints(v + 0x1.8p23f) - 0x4b400000;
}

// For x up to 88, within 2e-7. Below -64 it is zero, so that no product with it is subnormal.
template <class Isa>
BITLATHE_INLINE typename Isa::Floats exponential(typename Isa::Floats x) {
  using Floats = typename Isa::Floats;
  const auto vanishes = x < -64.0f;
  x = vanishes ? Floats{} : x;
  const auto power = nearest<Isa>(x * 1.44269504f);
  const Floats n = __builtin_convertvector(power, Floats);
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = r * (1.0f / 720) + 1.0f / 120;
  series = (((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r * r + r + 1.0f;
  return vanishes ? Floats{} : series * Floats(typename Isa::Words(power + 127) << 23);
}

// x / (1 + exp(-power))
template <class Isa>
BITLATHE_INLINE typename Isa::Floats times_sigmoid(typename Isa::Floats x,
                                                   typename Isa::Floats power) {
  const auto vanishes = power < -64.0f;
  return vanishes ? x * 0.0f
                  : x / (1.0f + exponential<Isa>(vanishes ? typename Isa::Floats{} : -power));
}

template <class Isa>
BITLATHE_INLINE typename Isa::Floats activate(typename Isa::Floats x, Activation activation) {
  constexpr float kGelu = 1.5957691216f;  // sqrt(8 / pi)
  if (activation == Activation::identity) return x;
  const float cubic = activation == Activation::gelu_tanh ? kGelu * 0.044715f : 0;
  return times_sigmoid<Isa>(activation == Activation::sigmoid ? typename Isa::Floats{} + 1.0f : x,
                            cubic == 0 ? x : x * (kGelu + cubic * x * x));
}

// cap * tanh(x / cap). Near zero a series avoids the cancellation in the quotient.
template <class Isa>
BITLATHE_INLINE typename Isa::Floats capped(typename Isa::Floats x, float cap) {
  using Floats = typename Isa::Floats;
  const Floats size = Floats(magnitude<Isa>(x)) * (1 / cap), square = size * size;
  const Floats series =
      (((square * (62.0f / 2835) - 17.0f / 315) * square + 2.0f / 15) * square - 1.0f / 3) * square;
  const Floats power = exponential<Isa>(-2.0f * size),
               large = (1.0f - power) / (1.0f + power) * cap;
  return size < 0.25f ? x + x * series : x < 0.0f ? -large : large;
}

}  // namespace
}  // namespace bitlathe::cpu
