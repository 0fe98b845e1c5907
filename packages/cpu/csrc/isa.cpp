// Compiled for the baseline processor. The kernel tables are constants, so no code of a wider
// instruction set runs before the checks here have passed.
#include "isa.h"

#include <stdexcept>
#include <string>

#if defined(BITLATHE_X86)
#include <cpuid.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(BITLATHE_ARM) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(BITLATHE_ARM) && defined(_WIN32)
#include <windows.h>
#elif defined(BITLATHE_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace bitlathe::cpu {

extern const Kernels kPortable, kAvx2, kAvxVnni, kAvx512, kNeon;
extern const MatrixUnit kAmx, kI8mm;

namespace {

#if defined(BITLATHE_X86)

struct Leaf {
  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
  unsigned a = 0, b = 0, c = 0, d = 0;
};

bool has(unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; }

// Whether the operating system saves these registers.
bool os_saves(unsigned state) {
  if (!has(Leaf(1, 0).c, bit_OSXSAVE)) return false;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return has(low, state);
}

bool has_avx2() {
  return os_saves(0x06) && has(Leaf(1, 0).c, bit_AVX | bit_FMA | bit_F16C) &&
         has(Leaf(7, 0).b, bit_AVX2);
}

bool has_avxvnni() { return has_avx2() && Leaf(7, 0).a >= 1 && has(Leaf(7, 1).a, bit_AVXVNNI); }

bool has_avx512() {
  return has_avx2() && os_saves(0xe6) && has(Leaf(7, 0).c, bit_AVX512VNNI) &&
         has(Leaf(7, 0).b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

bool has_amx() {
  constexpr unsigned kTiles = 1 << 24, kInt8 = 1 << 25;
  if (!(has_avx512() && has(Leaf(7, 0).d, kTiles | kInt8) && os_saves(0x60000))) return false;
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

#elif defined(BITLATHE_ARM)

bool has_dot_products() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(_WIN32)
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
#elif defined(__APPLE__)
  return true;  // every arm64 Mac
#else
  return false;
#endif
}

bool has_i8mm() {
#if defined(__linux__)
  constexpr unsigned long kI8mmBit = 1 << 13;  // older headers lack HWCAP2_I8MM
  return has_dot_products() && getauxval(AT_HWCAP2) & kI8mmBit;
#elif defined(__APPLE__)
  int has = 0;
  size_t size = sizeof has;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &size, nullptr, 0) == 0 && has;
#else
  return false;
#endif
}

#endif

template <const Kernels& kBase, const MatrixUnit& kUnit>
const Kernels& with_matrix_unit() {
  static Kernels kernels = kBase;
  kernels.matrix_unit = &kUnit;
  return kernels;
}

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const InstructionSet sets[] = {
      {"portable", kPortable, true},
#if defined(BITLATHE_X86)
      {"avx2", kAvx2, has_avx2()},       {"avxvnni", kAvxVnni, has_avxvnni()},
      {"avx512", kAvx512, has_avx512()}, {"amx", with_matrix_unit<kAvx512, kAmx>(), has_amx()},
#elif defined(BITLATHE_ARM)
      {"neon", kNeon, has_dot_products()},
      {"i8mm", with_matrix_unit<kNeon, kI8mm>(), has_i8mm()},
#endif
  };
  return sets;
}

const Kernels& kernels_named(std::string_view name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (set.name == name && set.supported) return set.kernels;
  }
  throw std::invalid_argument("this processor cannot run " + std::string(name) + " kernels");
}

}  // namespace bitlathe::cpu
