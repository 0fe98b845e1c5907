// How a weight is held in memory. The layout is the same for every instruction set.
//
// A panel is 16 outputs. A step is 4 consecutive inputs of a panel: unpacked, it is 64 bytes with
// one 32-bit lane per output. One dot-product instruction with a broadcast word of activations then
// feeds every lane, and nothing is ever summed across lanes.
//
// A block is 8 steps, packed into `bits` lines of 64 bytes. Each byte holds as many whole codes as
// fit, from its low end. The spare top bits of all the lines, read in order, hold the other steps.
//
// The buffer has the codes, [panel][block][line][output][4], and then the factors,
// [panel][group][scale, offset][output]. Both are padded with zeros to whole panels and blocks.
//
// In format 2 the offsets may be left out. Two-level scales and offsets are a byte each, and each
// run of groups that shares factors comes after them, [scale, offset][output].
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

// Kernels are marked `flatten`, because one call left in a loop sends its sums through memory, at a
// quarter of the speed. Clang's `flatten` goes one level deep; GCC's stops at an `always_inline`.
#ifdef __clang__
#define BITLATHE_INLINE [[gnu::always_inline, gnu::flatten]] inline
#else
#define BITLATHE_INLINE inline
#endif

namespace bitlathe::cpu {

constexpr int kPanelOutputs = 16;
constexpr int kStepInputs = 4;
constexpr int kBlockSteps = 8;
constexpr int kBlockInputs = kBlockSteps * kStepInputs;
constexpr int kLineBytes = 64;

enum class Dtype { float32, bfloat16, float16 };

// The functions here are static, because they are compiled for several instruction sets. The linker
// could otherwise hand an AVX-512 copy to a processor that has none.

BITLATHE_INLINE static constexpr int size_of(Dtype dtype) {
  return dtype == Dtype::float32 ? 4 : 2;
}

BITLATHE_INLINE static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Body, int... I>
BITLATHE_INLINE static constexpr void call_each(Body body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}

// Inlines body(0) to body(Count - 1), each index a compile-time constant.
template <int Count, class Body>
BITLATHE_INLINE static constexpr void unroll(Body body) {
  call_each(body, std::make_integer_sequence<int, Count>{});
}

// What format 2 adds to a weight. bitlathe_core/format.py describes it.
struct Encoding {
  std::span<const float> table = {};
  int zero = -1;  // negative where offsets are stored
  int64_t block_groups = 0;
};

// Turns what a kernel reads, a code or its entry in a table, into the number that is scaled.
struct Affine {
  float step, base;
};

// The values of a table whose steps are uneven.
struct Table {
  alignas(kLineBytes) uint8_t bytes[kLineBytes];  // 16 entries, repeated to fill any vector
  float floats[256];
  Affine of_bytes;
  bool has_bytes;  // at 3 and 4 bits, if bytes come close enough to the floats
  bool is_narrow;  // at 4 bits, if the bytes are below 32
};

// The sizes of one weight, and the meaning of its codes.
struct Layout {
  // Throws std::invalid_argument. A group length of K or more means one group per row.
  Layout(int64_t n, int64_t k, int bits, int64_t group_length, Dtype factor_dtype,
         const Encoding& encoding = {});

  int64_t n, k;
  int bits;
  Dtype factor_dtype;
  bool is_plain;  // format 1
  bool has_offsets;
  Affine affine;
  const Table* table = nullptr;  // an evenly spaced one needs only `affine`
  int64_t panels;
  int64_t padded_k;
  int64_t group;       // inputs per group: a multiple of 16
  int64_t run_groups;  // that share factors; with one level, all
  int64_t panel_code_bytes;
  int64_t shared_factor_bytes;  // of a run; with one level, none
  int64_t group_factor_bytes;
  int64_t panel_factor_bytes;
  int64_t factors_at;
  int64_t bytes;

 private:
  std::shared_ptr<const Table> owned_table_;
};

// Where a group's factors lie, in bytes from the first of their panel.
struct FactorPlace {
  int64_t shared_at, own_at;
};

BITLATHE_INLINE static FactorPlace place_of(const Layout& layout, int64_t group) {
  const int64_t shared = layout.shared_factor_bytes, own = layout.group_factor_bytes;
  const int64_t run = shared ? group / layout.run_groups : 0;
  return {run * (shared + layout.run_groups * own), (run + 1) * shared + group * own};
}

// Where part of a step's codes lies: `width` bits from bit `shift` of each byte of a line.
struct Piece {
  int line, shift, width;
};

// The piece that starts at bit `bit` of the codes of `step`.
BITLATHE_INLINE static constexpr Piece piece_of(int bits, int step, int bit) {
  const int whole = 8 / bits, spare = 8 % bits;
  if (step < whole * bits) return {step / whole, step % whole * bits, bits};
  const int at = (step - whole * bits) * bits + bit;
  const int left = spare - at % spare;
  return {at / spare, 8 - left, left < bits - bit ? left : bits - bit};
}

// One step of a block, a code to a byte. line(i) gives line i as a 32-bit word or a vector of them.
template <int Bits, int Step, int Bit = 0, class Line>
BITLATHE_INLINE static auto read_step(Line line) {
  constexpr Piece piece = piece_of(Bits, Step, Bit);
  constexpr uint32_t mask = 0x01010101u * (((1u << piece.width) - 1) << Bit);
  const auto part = (line(piece.line) >> (piece.shift - Bit)) & mask;
  if constexpr (Bit + piece.width == Bits) {
    return part;
  } else {
    return part | read_step<Bits, Step, Bit + piece.width>(line);
  }
}

// The inverse of read_step for one output, into lines that start as zero.
template <int Bits, int Step, int Bit = 0>
BITLATHE_INLINE static void write_step(uint32_t codes, uint32_t* lines) {
  constexpr Piece piece = piece_of(Bits, Step, Bit);
  constexpr uint32_t mask = 0x01010101u * (((1u << piece.width) - 1) << Bit);
  lines[piece.line] |= (codes & mask) << (piece.shift - Bit);
  if constexpr (Bit + piece.width < Bits) write_step<Bits, Step, Bit + piece.width>(codes, lines);
}

}  // namespace bitlathe::cpu
