// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "../kernels/table.h"

namespace bitlathe::cpu {
namespace {

struct Avx2 : Vectors<8> {
  static constexpr int kPanels = 1, kRows = 6, kStreamingPanels = 2;
  static constexpr bool kShortSums = true, kSignedCodes = false;

  static Ints broadcast(const void* word) { return Ints(_mm256_set1_ps(load<float>(word))); }

  static Ints dot(Ints sums, Words codes, Ints values) {
    const __m256i products = _mm256_maddubs_epi16(__m256i(codes), __m256i(values));
    return pinned(Ints(_mm256_add_epi16(__m256i(sums), products)));
  }

  static Ints widen(Ints sums) {
    return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
  }

  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static Words shuffle(Words table, Words codes) {
    return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
  }

  static Floats look_up(const float* table, Ints codes) {
    const Floats low = _mm256_permutevar8x32_ps(load<Floats>(table), __m256i(codes));
    const Floats high = _mm256_permutevar8x32_ps(load<Floats>(table + 8), __m256i(codes));
    return codes > 7 ? high : low;
  }

  static Ints from_int8(const std::byte* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
  }

  static Words from_uint16(Halves halves) { return Words(_mm256_cvtepu16_epi32(__m128i(halves))); }

  static Floats from_float16(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

  static Halves to_float16(Floats values) {
    return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace
}  // namespace bitlathe::cpu
