// NEON with dot products: Apple silicon, Graviton 2 and later.
#pragma once

#include <arm_neon.h>

#include "../kernels/table.h"

namespace bitlathe::cpu {
namespace {

struct Neon : Vectors<4> {
  static constexpr int kPanels = 1, kRows = 5, kStreamingPanels = 2;
  static constexpr bool kShortSums = false, kSignedCodes = true;

  // sdot can take its activations from one lane, so a plain load does.
  static Ints broadcast(const void* word) { return Ints{load<int32_t>(word)}; }

  static Ints dot(Ints sums, Words codes, Ints values) {
    return Ints(vdotq_laneq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(values), 0));
  }

  static Floats multiply_add(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
  }

  static Words shuffle(Words table, Words codes) {
    return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
  }

  static Floats from_float16(Halves halves) { return Floats(vcvt_f32_f16(float16x4_t(halves))); }

  static Halves to_float16(Floats values) { return Halves(vcvt_f16_f32(float32x4_t(values))); }
};

}  // namespace
}  // namespace bitlathe::cpu
