#include "pack.h"

#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace bitlathe::cpu {
namespace {

// One output's share of a block, as the stored format's bit stream. It has room to spare, so that
// every step can be reached with one 64-bit access.
template <int Bits>
struct Stream {
  static constexpr int kBytes = kBlockInputs * Bits / 8;
  static constexpr uint32_t kMask = (1u << Bits) - 1;
  std::byte bytes[kBytes + 8] = {};

  uint32_t get(int step) const {
    const int at = step * kStepInputs * Bits;
    uint64_t window;
    std::memcpy(&window, bytes + at / 8, 8);
    uint32_t codes = 0;
    for (int i = 0; i < kStepInputs; ++i) codes |= (window >> (at % 8 + i * Bits) & kMask) << 8 * i;
    return codes;
  }

  void put(int step, uint32_t codes) {
    const int at = step * kStepInputs * Bits;
    uint64_t window = static_cast<uint64_t>(bytes[at / 8]);
    for (int i = 0; i < kStepInputs; ++i) {
      window |= uint64_t{codes >> 8 * i & kMask} << (at % 8 + i * Bits);
    }
    std::memcpy(bytes + at / 8, &window, 8);
  }
};

// A copy whose length is nearly always `Usual`, which compiles to a few moves.
template <int Usual>
void copy(std::byte* to, const std::byte* from, int64_t bytes) {
  bytes >= Usual ? std::memcpy(to, from, Usual) : std::memcpy(to, from, bytes);
}

template <int Bits>
[[gnu::flatten]] void pack_row(const std::byte* row, int64_t row_bytes, std::byte* lane) {
  for (int64_t at = 0; at < row_bytes; at += Stream<Bits>::kBytes, lane += Bits * kLineBytes) {
    Stream<Bits> stream;
    copy<Stream<Bits>::kBytes>(stream.bytes, row + at, row_bytes - at);
    uint32_t lines[Bits] = {};
    unroll<kBlockSteps>([&](auto step) { write_step<Bits, step>(stream.get(step), lines); });
    for (int i = 0; i < Bits; ++i) std::memcpy(lane + i * kLineBytes, &lines[i], 4);
  }
}

template <int Bits>
[[gnu::flatten]] void unpack_row(const std::byte* lane, std::byte* row, int64_t row_bytes) {
  for (int64_t at = 0; at < row_bytes; at += Stream<Bits>::kBytes, lane += Bits * kLineBytes) {
    uint32_t lines[Bits];
    for (int i = 0; i < Bits; ++i) std::memcpy(&lines[i], lane + i * kLineBytes, 4);
    Stream<Bits> stream;
    unroll<kBlockSteps>([&](auto step) {
      stream.put(step, read_step<Bits, step>([&](int i) { return lines[i]; }));
    });
    copy<Stream<Bits>::kBytes>(row + at, stream.bytes, row_bytes - at);
  }
}

// Calls codes(bits, in buffer, in stored codes, length) for each output of a panel, and
// factor(in buffer, stored factor, length) for each of its scales and offsets.
template <class Codes, class Factor>
void visit_panel(const Layout& layout, int64_t panel, const Stored& stored, Codes codes,
                 Factor factor) {
  const int64_t row_bytes = ceil_div(layout.k * layout.bits, 8);
  const int64_t groups = ceil_div(layout.k, layout.group);
  const int size = size_of(layout.factor_dtype);
  const int64_t first = panel * kPanelOutputs;
  for (int64_t row = first; row < std::min(layout.n, first + kPanelOutputs); ++row) {
    unroll<8>([&](auto i) {
      if (layout.bits != i + 1) return;
      codes(std::integral_constant<int, i + 1>{},
            panel * layout.panel_code_bytes + (row - first) * kStepInputs,
            stored.codes + row * row_bytes, row_bytes);
    });
    int64_t at = layout.factors_at + panel * layout.panel_factor_bytes + (row - first) * size;
    for (int64_t i = row * groups; i < (row + 1) * groups; ++i, at += layout.group_factor_bytes) {
      factor(at, stored.scales + i * size, size);
      factor(at + kPanelOutputs * size, stored.offsets + i * size, size);
    }
  }
}

// A call streams through the whole weight, so small pages would cost it a TLB miss every 4 KiB.
void prefer_huge_pages([[maybe_unused]] std::byte* buffer, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(buffer);
  const uintptr_t begin = (address + kHuge - 1) & -kHuge, end = (address + bytes) & -kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

void pack(const Layout& layout, const Stored& from, std::byte* weight, const Threads& threads) {
  prefer_huge_pages(weight, layout.bytes);
  threads.share(layout.panels, threads.worth(layout.n * layout.k), [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      std::memset(weight + panel * layout.panel_code_bytes, 0, layout.panel_code_bytes);
      std::memset(weight + layout.factors_at + panel * layout.panel_factor_bytes, 0,
                  layout.panel_factor_bytes);
      visit_panel(
          layout, panel, from,
          [&](auto bits, int64_t at, std::byte* row, int64_t bytes) {
            pack_row<bits>(row, bytes, weight + at);
          },
          [&](int64_t at, std::byte* factor, int size) { copy<4>(weight + at, factor, size); });
    }
  });
}

void unpack(const Layout& layout, const std::byte* weight, const Stored& to,
            const Threads& threads) {
  threads.share(layout.panels, threads.worth(layout.n * layout.k), [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      visit_panel(
          layout, panel, to,
          [&](auto bits, int64_t at, std::byte* row, int64_t bytes) {
            unpack_row<bits>(weight + at, row, bytes);
          },
          [&](int64_t at, std::byte* factor, int size) { copy<4>(factor, weight + at, size); });
    }
  });
}

}  // namespace bitlathe::cpu
