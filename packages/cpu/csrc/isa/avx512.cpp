// AVX-512 F, BW, DQ and VL, with VNNI: Cascade Lake, Zen 4 and later.
#include <immintrin.h>

#include "../kernels/table.h"

namespace bitlathe::cpu {
namespace {

struct Avx512 : Vectors<16> {
  static constexpr int kPanels = 4, kRows = 6, kStreamingPanels = 4;
  static constexpr bool kShortSums = false, kSignedCodes = false;

  static Ints broadcast(const void* word) { return Ints{} + load<int32_t>(word); }

  static Ints dot(Ints sums, Words codes, Ints values) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(values)));
  }

  // The forms with a mask, because GCC 12 warns about its own definition of those without.
  static Floats from_float16(Halves halves) {
    return Floats(_mm512_maskz_cvtph_ps(0xffff, __m256i(halves)));
  }

  static Halves to_float16(Floats values) {
    return Halves(_mm512_maskz_cvtps_ph(0xffff, __m512(values), _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

extern constinit const Kernels kAvx512 = kernels_for<Avx512>();

}  // namespace bitlathe::cpu
