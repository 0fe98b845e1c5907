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

}  // namespace stand_in

#undef _mm512_maskz_cvtps_ph
#define _mm256_dpbusd_avx_epi32 stand_in::dpbusd
#define _mm512_dpbusd_epi32 stand_in::dpbusd
#define _mm512_maskz_cvtph_ps stand_in::cvtph_ps
#define _mm512_maskz_cvtps_ph(mask, values, rounding) stand_in::cvtps_ph<rounding>(mask, values)
