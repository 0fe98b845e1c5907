// AVX2 with the 256-bit vpdpbusd of Alder Lake, Zen 5 and later.
#include "avx2.h"

namespace bitlathe::cpu {
namespace {

struct AvxVnni : Avx2 {
  static constexpr bool kShortSums = false;

  static Ints dot(Ints sums, Words codes, Ints values) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(values)));
  }
};

}  // namespace

extern constinit const Kernels kAvxVnni = kernels_for<AvxVnni>();

}  // namespace bitlathe::cpu
