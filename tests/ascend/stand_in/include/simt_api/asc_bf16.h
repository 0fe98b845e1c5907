#pragma once

#include <cstdint>

struct bfloat16_t {
  uint16_t bits;
};

inline float __bfloat162float(bfloat16_t x) {
  return __builtin_bit_cast(float, static_cast<uint32_t>(x.bits) << 16);
}

inline bfloat16_t __float2bfloat16(float x) {
  if (x != x) return {0x7fff};
  const auto bits = __builtin_bit_cast(uint32_t, x);
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};  // ties to even
}
