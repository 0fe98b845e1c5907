// AVX-512 F, BW, DQ and VL, with VNNI: Cascade Lake, Zen 4 and later.
#pragma once

#include <immintrin.h>

#include "../kernels/vectors.h"

namespace bitlathe::cpu {
namespace {

struct Avx512 : Vectors<16> {
  static constexpr int kPanels = 4, kRows = 6, kStreamingPanels = 4;
  static constexpr bool kShortSums = false, kSignedCodes = false;

  static Ints broadcast(const void* word) { return Ints{} + load<int32_t>(word); }

  static Ints dot(Ints sums, Words codes, Ints values) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(values)));
  }

  static Words shuffle(Words table, Words codes) {
    return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
  }

  static Floats multiply_add(Floats a, Floats b, Floats c) {
    return Floats(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
  }

  // The forms with a mask, because GCC 12 warns about its own definition of those without.
  static Floats look_up(const float* table, Ints codes) {
    return Floats(_mm512_maskz_permutexvar_ps(0xffff, __m512i(codes), load<__m512>(table)));
  }

  static Ints from_int8(const std::byte* from) {
    return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)));
  }

  static Words from_uint16(Halves halves) {
    return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves)));
  }

  static Floats from_float16(Halves halves) {
    return Floats(_mm512_maskz_cvtph_ps(0xffff, __m256i(halves)));
  }

  static Halves to_float16(Floats values) {
    return Halves(_mm512_maskz_cvtps_ph(0xffff, __m512(values), _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace
}  // namespace bitlathe::cpu
