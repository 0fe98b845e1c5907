#include "pack.h"

#include <bit>
#include <cstring>

namespace bitlathe::cpu {
namespace {

// One output's share of a block in the stored format is `Bits` words. In them, a step's codes lie
// side by side from this bit on; in a panel, each has a byte.
template <int Bits, int Step>
struct StoredStep {
  static constexpr int kWord = Step * kStepInputs * Bits / 32;
  static constexpr int kShift = Step * kStepInputs * Bits % 32;
  static constexpr bool kStraddles = kShift + kStepInputs * Bits > 32;
  static constexpr uint32_t kPair = (1u << 2 * Bits) - 1, kCodes = ((1u << Bits) - 1) * 0x10001;

  static uint32_t get(const uint32_t* words) {
    uint32_t codes = words[kWord] >> kShift;
    if constexpr (kStraddles) codes |= words[kWord + 1] << (32 - kShift);
    const uint32_t pairs = (codes & kPair) | (codes >> 2 * Bits & kPair) << 16;
    return (pairs & kCodes) | (pairs >> Bits & kCodes) << 8;
  }

  static void put(uint32_t bytes, uint32_t* words) {
    const uint32_t pairs = (bytes & kCodes) | (bytes >> 8 & kCodes) << Bits;
    const uint32_t codes = (pairs & kPair) | pairs >> 16 << 2 * Bits;
    words[kWord] |= codes << kShift;
    if constexpr (kStraddles) words[kWord + 1] |= codes >> (32 - kShift);
  }
};

// A copy whose length is nearly always `Usual`, which compiles to a few moves.
template <int Usual>
void copy(void* to, const void* from, int64_t bytes) {
  bytes >= Usual ? std::memcpy(to, from, Usual) : std::memcpy(to, from, bytes);
}

// A panel's rows in the stored format.
struct Rows {
  std::byte* first;
  int64_t count, bytes;
};

// Swaps the bits of `mask` with those that lie `shift` above them.
uint32_t swap_bits(uint32_t word, uint32_t mask, int shift) {
  const uint32_t changed = (word ^ word >> shift) & mask;
  return word ^ changed ^ changed << shift;
}

// One output's share of a block, from stored words to lines that start as zero. At 4 and 8 bits a
// line has the same codes as a word, which saves most of the work of loading a usual model.
template <int Bits>
void to_lines(const uint32_t* words, uint32_t* lines) {
  if constexpr (Bits == 8) {
    unroll<Bits>([&](auto i) { lines[i] = words[i]; });
  } else if constexpr (Bits == 4) {
    unroll<Bits>(
        [&](auto i) { lines[i] = swap_bits(swap_bits(words[i], 0xff00, 8), 0xf000f0, 4); });
  } else {
    unroll<kBlockSteps>(
        [&](auto step) { write_step<Bits, step>(StoredStep<Bits, step>::get(words), lines); });
  }
}

// The loops over a block's outputs are there for the compiler to vectorize.
template <int Bits>
[[gnu::flatten]] void pack_codes(Rows rows, std::byte* panel) {
  for (int64_t at = 0; at < rows.bytes; at += 4 * Bits, panel += Bits * kLineBytes) {
    constexpr int kWords = std::bit_ceil(unsigned{Bits});  // a stride that shuffles can gather
    uint32_t words[kPanelOutputs][kWords], block[Bits][kPanelOutputs];
    if (rows.count == kPanelOutputs && at + 4 * kWords <= rows.bytes) {
      unroll<kPanelOutputs>([&](auto row) {
        std::memcpy(words[row], rows.first + row * rows.bytes + at, 4 * kWords);
      });
    } else {
      std::memset(words, 0, sizeof words);
      for (int row = 0; row < rows.count; ++row) {
        copy<4 * Bits>(words[row], rows.first + row * rows.bytes + at, rows.bytes - at);
      }
    }
#pragma GCC unroll 1
    for (int row = 0; row < kPanelOutputs; ++row) {
      uint32_t lines[Bits] = {};
      to_lines<Bits>(words[row], lines);
      unroll<Bits>([&](auto i) { block[i][row] = lines[i]; });
    }
    std::memcpy(panel, block, sizeof block);
  }
}

template <int Bits>
[[gnu::flatten]] void unpack_codes(const std::byte* panel, Rows rows) {
  for (int64_t at = 0; at < rows.bytes; at += 4 * Bits, panel += Bits * kLineBytes) {
    uint32_t block[Bits][kPanelOutputs];
    std::memcpy(block, panel, sizeof block);
#pragma GCC unroll 1
    for (int row = 0; row < kPanelOutputs; ++row) {
      uint32_t words[Bits] = {};
      unroll<kBlockSteps>([&](auto step) {
        const uint32_t bytes = read_step<Bits, step>([&](int i) { return block[i][row]; });
        StoredStep<Bits, step>::put(bytes, words);
      });
      unroll<Bits>([&](auto i) { block[i][row] = words[i]; });
    }
    for (int row = 0; row < rows.count; ++row) {
      uint32_t words[Bits];
      unroll<Bits>([&](auto i) { words[i] = block[i][row]; });
      copy<4 * Bits>(rows.first + row * rows.bytes + at, words, rows.bytes - at);
    }
  }
}

// Calls factor(in buffer, stored, length) for each of a row's scales, or each of its offsets.
// `lane` counts the outputs of a panel's scales, and then those of its offsets.
template <class Factor>
void visit_factors(const Layout& layout, int64_t panel, int64_t lane, std::byte* all, int64_t row,
                   Factor factor) {
  const int64_t groups = ceil_div(layout.k, layout.group);
  const int64_t runs = ceil_div(groups, layout.run_groups);
  const int shared = layout.shared_factor_bytes ? size_of(layout.factor_dtype) : 0;
  const int own = shared ? 1 : size_of(layout.factor_dtype);
  std::byte* stored = all + row * (groups * own + runs * shared);
  int64_t at = layout.factors_at + panel * layout.panel_factor_bytes;
  for (int64_t run = 0, group = 0; run < runs; ++run) {
    if (shared) factor(at + lane * shared, stored + groups + run * shared, shared);
    at += layout.shared_factor_bytes;
    for (const int64_t end = std::min(groups, group + layout.run_groups); group < end; ++group) {
      factor(at + lane * own, stored + group * own, own);
      at += layout.group_factor_bytes;
    }
  }
}

// Calls codes(bits, in buffer, rows) for a panel, and visits its scales and offsets.
template <class Codes, class Factor>
void visit_panel(const Layout& layout, int64_t panel, const Stored& stored, Codes codes,
                 Factor factor) {
  const int64_t row_bytes = ceil_div(layout.k * layout.bits, 8), first = panel * kPanelOutputs;
  const Rows rows{stored.codes + first * row_bytes,
                  std::min<int64_t>(kPanelOutputs, layout.n - first), row_bytes};
  unroll<8>([&](auto i) {
    constexpr std::integral_constant<int, i + 1> kBits;
    if (layout.bits == kBits) codes(kBits, panel * layout.panel_code_bytes, rows);
  });
  for (int64_t lane = 0; lane < rows.count; ++lane) {
    const int64_t row = first + lane;
    visit_factors(layout, panel, lane, stored.scales, row, factor);
    if (layout.has_offsets) {
      visit_factors(layout, panel, kPanelOutputs + lane, stored.offsets, row, factor);
    }
  }
}

void copy_factor(std::byte* to, const std::byte* from, int size) {
  if (size == 1) {
    *to = *from;
  } else {
    size == 2 ? std::memcpy(to, from, 2) : std::memcpy(to, from, 4);
  }
}

}  // namespace

void pack(const Layout& layout, const Stored& from, std::byte* weight, const Threads& threads) {
  threads.share(layout.panels, threads.worth(layout.n * layout.k), [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      std::memset(weight + layout.factors_at + panel * layout.panel_factor_bytes, 0,
                  layout.panel_factor_bytes);
      visit_panel(
          layout, panel, from,
          [&](auto bits, int64_t at, Rows rows) { pack_codes<bits>(rows, weight + at); },
          [&](int64_t at, std::byte* factor, int size) { copy_factor(weight + at, factor, size); });
    }
  });
}

void unpack(const Layout& layout, const std::byte* weight, const Stored& to,
            const Threads& threads) {
  threads.share(layout.panels, threads.worth(layout.n * layout.k), [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      visit_panel(
          layout, panel, to,
          [&](auto bits, int64_t at, Rows rows) { unpack_codes<bits>(weight + at, rows); },
          [&](int64_t at, std::byte* factor, int size) { copy_factor(factor, weight + at, size); });
    }
  });
}

}  // namespace bitlathe::cpu
