// No intrinsics: the compiler maps these 128-bit vectors to whatever the baseline processor has.
#include "../kernels/table.h"

namespace bitlathe::cpu {
namespace {

struct Portable : Vectors<4> {
  static constexpr int kPanels = 1, kRows = 2, kStreamingPanels = 1;
  static constexpr bool kShortSums = true, kSignedCodes = false;

  typedef uint16_t Shorts __attribute__((vector_size(16)));
  typedef int16_t SignedShorts __attribute__((vector_size(16)));

  static Ints broadcast(const void* word) { return Ints{} + load<int32_t>(word); }

  static Ints dot(Ints sums, Words codes, Ints values) {
    const auto even = Shorts(SignedShorts(Shorts(values) << 8) >> 8);
    const auto odd = Shorts(SignedShorts(values) >> 8);
    return pinned(Ints(Shorts(sums) + (Shorts(codes) & 0xff) * even + (Shorts(codes) >> 8) * odd));
  }

  static Ints widen(Ints sums) { return (Ints(Words(sums) << 16) >> 16) + (sums >> 16); }

  // Never fused: this file is compiled with -ffp-contract=off.
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

  [[gnu::noinline]] static Words shuffle(Words table, Words codes) {
    typedef uint8_t Bytes __attribute__((vector_size(16)));
    Bytes entries{};
    for (int i = 0; i < 16; ++i) entries[i] = Bytes(table)[Bytes(codes)[i]];
    return Words(entries);
  }

  // The exponent's bias is 15 in float16 and 127 in float32. Neither conversion computes with a
  // subnormal float32, which torch.set_flush_denormal would turn to zero.
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static Floats from_float16(Halves halves) {
    const Words half = __builtin_convertvector(halves, Words), size = half & 0x7fff;
    const auto subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
    const Words normal = (size << 13) + kRebias;
    const Words bits = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kRebias;
    return Floats(bits | (half & 0x8000) << 16);
  }

  static Halves to_float16(Floats values) {
    const Words size = Words(values) & 0x7fffffff;
    const Words subnormal = Words(Floats(size) + 0.5f) - 0x3f000000;  // 0.5 has an ulp of 2^-24
    const Words normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    const Words too_large = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    const Words half = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : too_large;
    return __builtin_convertvector(half | (Words(values) >> 16 & 0x8000), Halves);
  }
};

}  // namespace

extern constinit const Kernels kPortable = kernels_for<Portable>();

}  // namespace bitlathe::cpu
