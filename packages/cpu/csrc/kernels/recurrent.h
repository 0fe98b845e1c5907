// The convolution and the gated delta rule. kernels.h says what each computes.
#pragma once

#include "lanes.h"

namespace bitlathe::cpu {
namespace {

template <class Isa>
struct Recurrent {
  using Floats = typename Isa::Floats;
  using Part = Stretch<Isa>;

  static constexpr int kVectors = kStrip / Isa::kLanes;

  [[gnu::flatten]] static void transpose_taps(Values weight, int64_t channels, int64_t taps,
                                              float* out, int64_t stride) {
    constexpr Indices<Isa::kLanes> all;
    for (int64_t first = 0; first < channels; first += Isa::kLanes) {
      const int64_t count = Smaller{}(channels - first, int64_t{Isa::kLanes});
      Floats read[16];
      const Values from{weight.data + first * taps * size_of(weight.dtype), weight.dtype};
      each_stretch<Isa>(count * taps,
                        [&](Part part) { read[part.at / Isa::kLanes] = part.read(from); });
      if (taps == 4 && count == Isa::kLanes) {  // the usual size
        const Floats even[] = {pick<0, 2, 0>(read[0], read[1], all),
                               pick<0, 2, 0>(read[2], read[3], all)};
        const Floats odd[] = {pick<1, 2, 0>(read[0], read[1], all),
                              pick<1, 2, 0>(read[2], read[3], all)};
        store(out + first, pick<0, 2, 0>(even[0], even[1], all));
        store(out + stride + first, pick<0, 2, 0>(odd[0], odd[1], all));
        store(out + 2 * stride + first, pick<1, 2, 0>(even[0], even[1], all));
        store(out + 3 * stride + first, pick<1, 2, 0>(odd[0], odd[1], all));
        continue;
      }
      const auto* values = reinterpret_cast<const std::byte*>(read);
      for (int64_t tap = 0; tap < taps; ++tap) {
        for (int64_t i = 0; i < count; ++i) {
          out[tap * stride + first + i] = load<float>(values + (i * taps + tap) * sizeof(float));
        }
      }
    }
  }

  [[gnu::flatten]] static void convolve(const Taps& taps, int64_t count, Activation activation,
                                        float* out) {
    each_stretch<Isa>(count, [&](Part part) {
      Floats sum = taps.bias.data ? part.read(taps.bias) : Floats{};
      for (int64_t tap = 0; tap < taps.count; ++tap) {
        sum =
            pinned(sum) + part.read(taps.inputs[tap]) * part.read(taps.weights + tap * taps.stride);
      }
      part.write(out, activate<Isa>(sum, activation));
    });
  }

  [[gnu::flatten]] static void unit_norm(const float* x, int64_t count, float factor, float* out) {
    Floats squares{};
    each_stretch<Isa>(count, [&](Part part) { squares += part.read(x) * part.read(x); });
    factor /= __builtin_sqrtf(reduce(squares, Sum{}) + 1e-6f);
    each_stretch<Isa>(count, [&](Part part) { part.write(out, part.read(x) * factor); });
  }

  // One pass over the strip updates it for a token, and multiplies it by that token's query and by
  // the next one's key. The strip stays in L1, so a prompt costs four operations a value and token.
  [[gnu::flatten]] static void delta_rule(const DeltaStrip& strip, const DeltaToken* tokens,
                                          int64_t count) {
    const int64_t key_dim = strip.key_dim;
    float* const to = strip.after;
    const float* from = strip.before ? strip.before : to;
    if (!strip.before) __builtin_memset(to, 0, key_dim * kStrip * sizeof(float));

    Floats recalled[kVectors] = {};
    for (int64_t i = 0; i < key_dim; ++i) {
      BITLATHE_FOR(v, kVectors) {
        recalled[v] += load<Floats>(from + i * kStrip + v * Isa::kLanes) * tokens->key[i];
      }
    }
    for (const DeltaToken* token = tokens; token < tokens + count; ++token, from = to) {
      const float *key = token->key, *query = token->query;
      const float* next_key = token[token + 1 < tokens + count].key;
      const float decay = token->decay;
      alignas(kLineBytes) float values[kStrip];
      read_values<Isa, kStrip>(reinterpret_cast<const std::byte*>(token->value + strip.column),
                               Dtype::float32, strip.columns, values);
      Floats change[kVectors], out[kVectors] = {};
      BITLATHE_FOR(v, kVectors) {
        const Floats expected = pinned(recalled[v] * decay);
        change[v] = (load<Floats>(values + v * Isa::kLanes) - expected) * token->strength;
        recalled[v] = Floats{};
      }
      for (int64_t i = 0; i < key_dim; ++i) {
        const float k = key[i], q = query[i], next = next_key[i];
        for (int at = 0; token == tokens && at < kStrip * 4; at += kLineBytes) {  // the next strip
          prefetch(reinterpret_cast<const std::byte*>(from), (key_dim + i) * kStrip * 4 + at);
        }
        BITLATHE_FOR(v, kVectors) {
          const int64_t at = i * kStrip + v * Isa::kLanes;
          const Floats state = pinned(load<Floats>(from + at) * decay) + change[v] * k;
          store(to + at, state);
          out[v] += state * q;
          recalled[v] += state * next;
        }
      }
      if (!token->out) continue;
      BITLATHE_FOR(v, kVectors) store(values + v * Isa::kLanes, out[v]);
      write_values<Isa, kStrip>(values, strip.columns, Dtype::float32,
                                reinterpret_cast<std::byte*>(token->out + strip.column));
    }
  }
};

}  // namespace
}  // namespace bitlathe::cpu
