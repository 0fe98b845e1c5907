// PTX instructions as the PTX ISA manual defines them, named by their mnemonics. host.py turns each
// asm statement into a call, with the operands in the order of the instruction's own text.
#pragma once

#include <deque>
#include <vector>

#include "dialect.h"

namespace ptx {

// Arithmetic on values in registers has nothing for a sanitizer to find, and is most of the time.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined"), optimize("O2")))

struct Format {
  int mantissa, bias;
};
inline constexpr Format kF16{10, 15}, kBf16{7, 127};

UNCHECKED inline float decode(Format format, unsigned bits) {
  const unsigned sign = (bits & 0x8000) << 16, rest = (bits & 0x7fff) << (23 - format.mantissa);
  if (format.bias == 127) return __builtin_bit_cast(float, sign | rest);
  if ((bits & 0x7c00) == 0x7c00) return __builtin_bit_cast(float, sign | rest | 0x7f800000);
  return __builtin_bit_cast(float, sign | rest) * 0x1p112f;
}

// To nearest, with ties to even.
UNCHECKED inline unsigned encode(Format format, double value) {
  if (value != value) return 0x7fff;
  const auto bits = __builtin_bit_cast(std::uint64_t, value);
  const unsigned sign = bits >> 63 << 15, infinity = (2 * format.bias + 1) << format.mantissa;
  int exponent = static_cast<int>(bits >> 52 & 0x7ff) - 1023;
  if (exponent > format.bias) return sign | infinity;
  if (exponent < 1 - format.bias) exponent = 1 - format.bias;
  const auto scale =
      __builtin_bit_cast(double, std::uint64_t(1023 + format.mantissa - exponent) << 52);
  const double units = __builtin_fabs(value) * scale + 0x1p52 - 0x1p52;
  return sign | (((exponent + format.bias - 1) << format.mantissa) + static_cast<unsigned>(units));
}

UNCHECKED inline unsigned fma_x2(Format f, unsigned a, unsigned b, unsigned c) {
  const double low = double{decode(f, a)} * decode(f, b) + decode(f, c);
  const double high = double{decode(f, a >> 16)} * decode(f, b >> 16) + decode(f, c >> 16);
  return encode(f, high) << 16 | encode(f, low);
}
inline void fma_rn_f16x2(unsigned& d, unsigned a, unsigned b, unsigned c) {
  d = fma_x2(kF16, a, b, c);
}
inline void fma_rn_bf16x2(unsigned& d, unsigned a, unsigned b, unsigned c) {
  d = fma_x2(kBf16, a, b, c);
}

// The first source goes to the upper half.
inline void cvt_rn_f16x2_f32(unsigned& d, float a, float b) {
  d = encode(kF16, a) << 16 | encode(kF16, b);
}
inline void cvt_rn_bf16x2_f32(unsigned& d, float a, float b) {
  d = encode(kBf16, a) << 16 | encode(kBf16, b);
}
inline void cvt_f32_f16(float& d, unsigned short a) { d = decode(kF16, a); }

UNCHECKED inline void lop3_b32(unsigned& d, unsigned a, unsigned b, unsigned c, unsigned table) {
  d = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) d |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
}

// "Matrix Fragments for mma.m16n8k16 with floating point type", where groupID is laneid >> 2 and
// threadID_in_group is laneid % 4. Elements are numbered from the low half of the first register.
//
//   ai   row = groupID if i < 2 or 4 <= i < 6, else groupID + 8
//        col = threadID_in_group * 2 + (i & 1), plus 8 if i >= 4
//   bi   row = threadID_in_group * 2 + (i & 1), plus 8 if i >= 2;  col = groupID
//   ci   row = groupID, plus 8 if i >= 2;  col = threadID_in_group * 2 + (i & 1)
struct Fragments {
  float a[8], b[4];
};

UNCHECKED inline void mma_m16n8k16(Format format, float* const (&d)[4], const unsigned (&a)[4],
                                   const unsigned (&b)[2], const float (&c)[4]) {
  Fragments mine;
  for (int i = 0; i < 8; ++i) mine.a[i] = decode(format, a[i / 2] >> i % 2 * 16);
  for (int i = 0; i < 4; ++i) mine.b[i] = decode(format, b[i / 2] >> i % 2 * 16);
  const auto lanes = simt::exchange(mine, 0xffffffff);
  if (lanes.mask != 0xffffffff) simt::fail("mma needs a whole warp");

  // Lane 4 * groupID + t has four of the 16 terms: of two rows of a, and of one column of b.
  const unsigned lane = simt::self().lane;
  double sums[4] = {c[0], c[1], c[2], c[3]};
  for (unsigned t = 0; t < 4; ++t) {
    const std::byte* slots = lanes.slots + t * simt::kMaxExchangeBytes;
    constexpr std::size_t kGroupBytes = 4 * simt::kMaxExchangeBytes;
    const float* rows = reinterpret_cast<const Fragments*>(slots + (lane >> 2) * kGroupBytes)->a;
#pragma GCC unroll 4
    for (unsigned i = 0; i < 4; ++i) {
      const unsigned col = lane % 4 * 2 + (i & 1);
      const float* row = rows + (i >= 2 ? 2 : 0);
      const float* column = reinterpret_cast<const Fragments*>(slots + col * kGroupBytes)->b;
      sums[i] += double{row[0]} * column[0] + double{row[1]} * column[1] +
                 double{row[4]} * column[2] + double{row[5]} * column[3];
    }
  }
  for (int i = 0; i < 4; ++i) {
    const double sum = sums[i];
    // The manual leaves the rounding open. Towards zero is the worse case.
    const float nearest = static_cast<float>(sum);
    *d[i] = __builtin_fabs(nearest) > __builtin_fabs(sum) ? std::nextafter(nearest, 0.f) : nearest;
  }
}

#define PTX_MMA(name, format)                                                                 \
  inline void name(float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1,      \
                   unsigned a2, unsigned a3, unsigned b0, unsigned b1, float c0, float c1,    \
                   float c2, float c3) {                                                      \
    mma_m16n8k16(format, {&d0, &d1, &d2, &d3}, {a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}); \
  }
PTX_MMA(mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32, kF16)
PTX_MMA(mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32, kBf16)

// An asynchronous copy spoils its destination as early as it may, and lands as late as it may.
struct Copy {
  uint4* to;
  uint4 data;
};
struct Copies {
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> groups;
};

inline Copies& copies() {
  static std::vector<Copies> of_thread(1024);
  return of_thread[simt::self().flat_index];
}

inline void cp_async_cg_shared_global(unsigned to, const char* from, unsigned size,
                                      unsigned from_size) {
  if (size != 16 || from_size > size) simt::fail("cp.async.cg copies 16 bytes");
  if (to % 16 || reinterpret_cast<std::uintptr_t>(from) % 16) simt::fail("cp.async is misaligned");
  if (to + size_t{16} > simt::shared_bytes()) simt::fail("cp.async goes beyond shared memory");
  Copy copy{static_cast<uint4*>(simt::shared_memory()) + to / 16, {}};
  std::memcpy(&copy.data, from, from_size);
  *copy.to = {~0u, ~0u, ~0u, ~0u};
  copies().open.push_back(copy);
}

inline void cp_async_commit_group() { copies().groups.push_back(std::exchange(copies().open, {})); }

inline void cp_async_wait_group(unsigned pending) {
  for (auto& groups = copies().groups; groups.size() > pending; groups.pop_front()) {
    for (const Copy& copy : groups.front()) *copy.to = copy.data;
  }
}

// Called as each thread ends.
inline void check_copies_landed() {
  cp_async_commit_group();
  for (auto& groups = copies().groups; !groups.empty(); groups.pop_front()) {
    if (!groups.front().empty()) simt::fail("a thread ended with a copy under way");
  }
}

}  // namespace ptx
