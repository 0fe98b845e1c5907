// Simple passes over a row of values. kernels.h says what each computes.
#pragma once

#include "lanes.h"

namespace bitlathe::cpu {
namespace {

template <class Isa>
struct Rowwise {
  using Floats = typename Isa::Floats;
  using Part = Stretch<Isa>;

  [[gnu::flatten]] static void convert(Values x, int64_t count, std::byte* out, Dtype dtype) {
    each_stretch<Isa>(count, [&](Part part) { part.write(out, dtype, part.read(x)); });
  }

  [[gnu::flatten]] static void add(const float* x, float factor, int64_t count, float* out) {
    each_stretch<Isa>(count,
                      [&](Part part) { part.write(out, part.read(out) + part.read(x) * factor); });
  }

  [[gnu::flatten]] static void rms_norm(const float* x, int64_t count, Values weight, float offset,
                                        float epsilon, float* out) {
    Floats squares{};
    each_stretch<Isa>(count, [&](Part part) { squares += part.read(x) * part.read(x); });
    const float factor = 1 / __builtin_sqrtf(reduce(squares, Sum{}) / count + epsilon);
    each_stretch<Isa>(count, [&](Part part) {
      part.write(out, part.read(x) * factor * (part.read(weight) + offset));
    });
  }

  [[gnu::flatten]] static void scale(const float* x, int64_t count, float factor, Values weight,
                                     float* out) {
    each_stretch<Isa>(count, [&](Part part) {
      part.write(out, (weight.data ? part.read(x) * part.read(weight) : part.read(x)) * factor);
    });
  }

  [[gnu::flatten]] static void cap(float* x, int64_t count, float cap) {
    each_stretch<Isa>(count, [&](Part part) { part.write(x, capped<Isa>(part.read(x), cap)); });
  }

  [[gnu::flatten]] static void gate(const float* x, const float* up, int64_t count,
                                    Activation activation, float* out) {
    each_stretch<Isa>(count, [&](Part part) {
      part.write(out, activate<Isa>(part.read(x), activation) * part.read(up));
    });
  }

  [[gnu::flatten]] static void clamped_gate(float* x, int64_t count, float alpha, float limit) {
    constexpr Indices<Isa::kLanes> all;
    const Floats most = Floats{} + limit;
    each_stretch<Isa>(count, [&](Part part) {
      Floats pairs[2];
      read_values<Isa, 2 * Isa::kLanes>(reinterpret_cast<const std::byte*>(x + 2 * part.at),
                                        Dtype::float32, 2 * part.count,
                                        reinterpret_cast<float*>(pairs));
      const Floats gate = Smaller{}(most, pick<0, 2, 0>(pairs[0], pairs[1], all));
      const Floats up = Larger{}(-most, Smaller{}(most, pick<1, 2, 0>(pairs[0], pairs[1], all)));
      part.write(x, times_sigmoid<Isa>(gate, gate * alpha) * (up + 1.0f));
    });
  }

  [[gnu::flatten]] static void rotate(float* x, int64_t count, const float* cosines,
                                      const float* sines) {
    each_stretch<Isa>(count, [&](Part part) {
      const Floats a = part.read(x), b = part.read(x + count);
      const Floats cosine = part.read(cosines), sine = part.read(sines);
      part.write(x, a * cosine - b * sine);
      part.write(x + count, b * cosine + a * sine);
    });
  }

  [[gnu::flatten]] static void finish(const Sums& sums, const Output& output) {
    const Output local = output;  // which no store can change
    for (int64_t row = 0; row < sums.rows; ++row) {
      const float* from = sums.values + row * sums.stride;
      const float gain = local.gains ? local.gains[row] : 1;
      std::byte* out = local.out + row * local.stride;
      each_stretch<Isa>(local.outputs, [&](Part part) {
        Floats values = load<Floats>(from + part.at);
        if (gain != 1) [[unlikely]]
          values /= gain;
        if (local.bias.data) values += part.read(local.bias);
        if (local.adds) values = part.read({out, local.dtype}) + values * local.factor;
        part.write(out, local.dtype, values);
      });
    }
  }
};

}  // namespace
}  // namespace bitlathe::cpu
