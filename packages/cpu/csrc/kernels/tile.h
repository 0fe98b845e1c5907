// Reads a tile of a packed weight as vectors.
#pragma once

#include "encoding.h"

namespace bitlathe::cpu {
namespace {

// How many vectors the outputs of a tile fill.
template <class Isa>
constexpr int kTileVectors = Isa::kPanels * kPanelOutputs / Isa::kLanes;

// Does a band's share of fetching the codes that come next. Call `pass` once per pass of the loop.
template <class Isa>
class Prefetcher {
 public:
  Prefetcher(const Tile& tile, const Band& band)
      : tile_(tile), at_(band.prefetch_at), lines_(band.prefetch_lines) {}

  BITLATHE_INLINE void pass() {
    for (int line = 0; line < lines_; ++line, at_ += kLineBytes) {
      for (int panel = 0; panel < Isa::kPanels; ++panel) prefetch(tile_.codes[panel], at_);
    }
  }

 private:
  const Tile& tile_;
  int64_t at_;
  int lines_;
};

// A band's sums, as vectors.
template <class Isa>
BITLATHE_INLINE auto sums_of(const Band& band) {
  return reinterpret_cast<typename Isa::Floats(*)[kTileVectors<Isa>]>(band.sums);
}

template <class Isa, int Bits, int Centre = 0>
class TileReader {
 public:
  explicit TileReader(const Tile& tile)
      : tile_(tile),
        reader_(*tile.layout, tile.affine),
        groups_(*tile.layout, tile.place, tile.run_left, tile.group_left) {}

  // Step counts from the current block, and may run on into the next.
  template <int Step>
  BITLATHE_INLINE typename Isa::Words codes(int vector) const {
    const std::byte* block = tile_.codes[vector / kPanelVectors<Isa>] + codes_at_ +
                             Step / kBlockSteps * Bits * kLineBytes +
                             vector % kPanelVectors<Isa> * sizeof(typename Isa::Words);
    return read_step<Bits, Step % kBlockSteps>(
        [=](int line) { return load<typename Isa::Words>(block + line * kLineBytes); });
  }

  BITLATHE_INLINE Factors<Isa> factors(int panel) const {
    return reader_.read(tile_.factors[panel], groups_.place());
  }

  BITLATHE_INLINE void pass_codes(int inputs) {
    codes_at_ += inputs / kBlockInputs * Bits * kLineBytes;
  }

  BITLATHE_INLINE void pass_factors(int inputs) {
    if (!groups_.pass(inputs)) return;
    for (int panel = 0; panel < Isa::kPanels; ++panel) {
      prefetch(tile_.factors[panel], groups_.place().own_at + 12 * kLineBytes);
    }
  }

 private:
  const Tile& tile_;
  FactorReader<Isa, Centre> reader_;
  GroupWalk groups_;
  int64_t codes_at_ = 0;
};

}  // namespace
}  // namespace bitlathe::cpu
