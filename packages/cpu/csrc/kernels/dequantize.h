// Dequantizes one row of a weight.
#pragma once

#include "encoding.h"

namespace bitlathe::cpu {
namespace {

template <class Isa, int Bits>
[[gnu::flatten]] void dequantize_row(const Layout& layout, const std::byte* weight, int64_t row,
                                     Dtype dtype, std::byte* out) {
  constexpr int kSpan = 16;  // never more than a group
  const int64_t panel = row / kPanelOutputs, output = row % kPanelOutputs;
  const std::byte* lane = weight + panel * layout.panel_code_bytes + output * kStepInputs;
  const std::byte* factors = weight + layout.factors_at + panel * layout.panel_factor_bytes;
  const FactorReader<Isa> reader(layout, layout.affine);
  GroupWalk groups(layout, place_of(layout, 0), layout.run_groups, layout.group);
  float scale = 0, offset = 0;
  bool starts_group = true;

  for (int64_t at = 0; at < layout.k; at += kBlockInputs, lane += Bits * kLineBytes) {
    uint8_t codes[kBlockInputs];
    unroll<kBlockSteps>([&](auto step) {
      store(codes + step * kStepInputs, read_step<Bits, step>([=](int line) {
              return load<uint32_t>(lane + line * kLineBytes);
            }));
    });
    float values[kBlockInputs];
    for (int first = 0; first < kBlockInputs; first += kSpan, starts_group = groups.pass(kSpan)) {
      if (starts_group) {
        const Factors<Isa> all = reader.read(factors, groups.place());
        scale = all.scales[output / Isa::kLanes][output % Isa::kLanes];
        offset = all.offsets[output / Isa::kLanes][output % Isa::kLanes];
      }
      if (const Table* table = layout.table) {
        for (int i = first; i < first + kSpan; ++i) {
          values[i] = scale * table->floats[codes[i]] + offset;
        }
      } else {
        for (int i = first; i < first + kSpan; ++i) values[i] = scale * codes[i] + offset;
      }
    }
    write_values<Isa, kBlockInputs>(values, layout.k - at, dtype, out + at * size_of(dtype));
  }
}

}  // namespace
}  // namespace bitlathe::cpu
