// Dequantizes one row of a weight.
#pragma once

#include "vectors.h"

namespace bitlathe::cpu {
namespace {

template <class Isa, int Bits>
[[gnu::flatten]] void dequantize_row(const Layout& layout, const std::byte* weight, int64_t row,
                                     Dtype dtype, std::byte* out) {
  constexpr int kSpan = 16;  // never more than a group
  const int64_t panel = row / kPanelOutputs, output = row % kPanelOutputs;
  const std::byte* lane = weight + panel * layout.panel_code_bytes + output * kStepInputs;
  const std::byte* factors = weight + layout.factors_at + panel * layout.panel_factor_bytes;
  float scale = 0, offset = 0;
  int64_t group_left = 0;

  for (int64_t at = 0; at < layout.k; at += kBlockInputs, lane += Bits * kLineBytes) {
    uint8_t codes[kBlockInputs];
    unroll<kBlockSteps>([&](auto step) {
      store(codes + step * kStepInputs, read_step<Bits, step>([=](int line) {
              return load<uint32_t>(lane + line * kLineBytes);
            }));
    });
    float values[kBlockInputs];
    for (int first = 0; first < kBlockInputs; first += kSpan, group_left -= kSpan) {
      if (group_left == 0) {
        float group[2][kPanelOutputs];
        read_values<Isa, 2 * kPanelOutputs>(factors, layout.factor_dtype, 2 * kPanelOutputs,
                                            reinterpret_cast<float*>(group));
        scale = group[0][output];
        offset = group[1][output];
        factors += layout.group_factor_bytes;
        group_left = layout.group;
      }
      for (int i = first; i < first + kSpan; ++i) values[i] = scale * codes[i] + offset;
    }
    write_values<Isa, kBlockInputs>(values, layout.k - at, dtype, out + at * size_of(dtype));
  }
}

}  // namespace
}  // namespace bitlathe::cpu
