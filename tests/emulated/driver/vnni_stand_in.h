// Stands in for the intrinsics that the AVX-VNNI and AVX-512 kernels use, as Intel's manual defines
// them. All else in those kernels is plain vector arithmetic, which the compiler splits up itself.
#pragma once

#include <immintrin.h>

#define BITLATHE_UNPINNED

namespace stand_in {

// Unsigned bytes of a, signed bytes of b, and no saturation.
template <class Vector>
[[gnu::noinline, gnu::optimize("O2"), gnu::no_sanitize("address", "undefined")]] static Vector
dpbusd(Vector sums, Vector a, Vector b) {
  typedef unsigned Words __attribute__((vector_size(sizeof(Vector))));
  typedef int Ints __attribute__((vector_size(sizeof(Vector))));
  Words result = Words(sums);
  for (int shift = 0; shift < 32; shift += 8) {
    result += (Words(a) >> shift & 0xff) * Words(Ints(Words(b) << (24 - shift)) >> 24);
  }
  return Vector(result);
}

[[maybe_unused, gnu::noinline, gnu::optimize("O2"), gnu::no_sanitize("address", "undefined")]]
static __m512 fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

static inline __m512 cvtph_ps(unsigned mask, __m256i halves) {
  __m512 result;
  for (int i = 0; i < 16; ++i) result[i] = mask >> i & 1 ? _cvtsh_ss(__v16hu(halves)[i]) : 0;
  return result;
}

template <int Rounding>
static __m256i cvtps_ph(unsigned mask, __m512 values) {
  __v16hu result;
  for (int i = 0; i < 16; ++i) result[i] = mask >> i & 1 ? _cvtss_sh(values[i], Rounding) : 0;
  return __m256i(result);
}

// Within each 16 bytes.
[[maybe_unused, gnu::noinline, gnu::optimize("O2")]] static __m512i shuffle_epi8(__m512i a,
                                                                                 __m512i b) {
  __v64qu result;
  for (int i = 0; i < 64; ++i) {
    const int index = __v64qu(b)[i];
    result[i] = index & 0x80 ? 0 : __v64qu(a)[(i & 48) + (index & 15)];
  }
  return __m512i(result);
}

static inline __m512 permutexvar_ps(unsigned mask, __m512i indices, __m512 values) {
  __m512 result;
  for (int i = 0; i < 16; ++i) result[i] = mask >> i & 1 ? values[__v16si(indices)[i] & 15] : 0;
  return result;
}

static inline __m512i cvtepi8_epi32(unsigned mask, __m128i bytes) {
  __v16si result;
  for (int i = 0; i < 16; ++i) result[i] = mask >> i & 1 ? __v16qs(bytes)[i] : 0;
  return __m512i(result);
}

static inline __m512i cvtepu16_epi32(unsigned mask, __m256i halves) {
  __v16si result;
  for (int i = 0; i < 16; ++i) result[i] = mask >> i & 1 ? __v16hu(halves)[i] : 0;
  return __m512i(result);
}

}  // namespace stand_in

#undef _mm512_maskz_cvtps_ph
#define _mm256_dpbusd_avx_epi32 stand_in::dpbusd
#define _mm512_dpbusd_epi32 stand_in::dpbusd
#define _mm512_fmadd_ps stand_in::fmadd_ps
#define _mm512_maskz_cvtph_ps stand_in::cvtph_ps
#define _mm512_maskz_cvtps_ph(mask, values, rounding) stand_in::cvtps_ph<rounding>(mask, values)
#define _mm512_shuffle_epi8 stand_in::shuffle_epi8
#define _mm512_maskz_permutexvar_ps stand_in::permutexvar_ps
#define _mm512_maskz_cvtepi8_epi32 stand_in::cvtepi8_epi32
#define _mm512_maskz_cvtepu16_epi32 stand_in::cvtepu16_epi32
