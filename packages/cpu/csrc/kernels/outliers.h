// Finds the few activations of a row that would coarsen their spans, and multiplies them in
// float32.
#pragma once

#include "lanes.h"
#include "tile.h"

namespace bitlathe::cpu {
namespace {

// Calls body(at, block) for each block of a row, as vectors. The last is padded with zeros.
template <class Isa, class Body>
BITLATHE_INLINE void each_block(Values x, int64_t k, Body body) {
  typename Isa::Floats block[kBlockInputs / Isa::kLanes];
  const auto visit = [&](int64_t at, Dtype dtype, int64_t valid) {
    read_values<Isa, kBlockInputs>(x.data + at * size_of(dtype), dtype, valid,
                                   reinterpret_cast<float*>(block));
    body(at, block);
  };
  int64_t at = 0;
  if (x.dtype == Dtype::float32) {
    for (; at + kBlockInputs <= k; at += kBlockInputs) visit(at, Dtype::float32, kBlockInputs);
  }
  for (; at < k; at += kBlockInputs) visit(at, x.dtype, k - at);
}

// Magnitudes are compared as integers here, which are close to their logarithms.
template <class Isa>
struct Surveyor {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;
  static constexpr int kVectors = kBlockInputs / Isa::kLanes;
  static constexpr int32_t kQuarterOctave = 1 << 21;

  [[gnu::flatten, gnu::noinline]] static int64_t count_above(Values x, int64_t k, int32_t limit) {
    Ints counts{};
    each_block<Isa>(x, k, [&](int64_t, const Floats* block) {
      BITLATHE_FOR(v, kVectors) counts -= magnitude<Isa>(block[v]) > limit;
    });
    return reduce(counts, Sum{});
  }

  // About the least limit between these two that no more than `most` values pass.
  BITLATHE_INLINE static int32_t limit_for(Values x, int64_t k, int64_t most, int32_t low,
                                           int32_t high) {
    if (count_above(x, k, low) <= most) return low;
    while (high - low > kQuarterOctave) {
      const int32_t middle = low + (high - low) / 2;
      (count_above(x, k, middle) <= most ? high : low) = middle;
    }
    return high;
  }

  BITLATHE_INLINE static int64_t collect(Values x, int64_t k, int32_t limit, int64_t most,
                                         Outlier* out) {
    Words bits{};
    BITLATHE_FOR(i, Isa::kLanes) bits[i] = 1u << i;
    int64_t count = 0;
    each_block<Isa>(x, k, [&](int64_t at, const Floats* block) {
      Words lanes{};
      BITLATHE_FOR(v, kVectors) {
        lanes |= Words(magnitude<Isa>(block[v]) > limit) & bits << v * Isa::kLanes;
      }
      // Another thread may have written to x since it was counted.
      for (uint32_t found = reduce(lanes, Sum{}); found && count < most; found &= found - 1) {
        const int i = __builtin_ctz(found);
        out[count++] = {at + i, {}, block[i / Isa::kLanes][i % Isa::kLanes]};
      }
    });
    return count;
  }

  [[gnu::flatten]] static Survey survey(Values x, int64_t k, float size, int64_t most,
                                        Outlier* out) {
    Ints top{};
    Floats total{};
    each_block<Isa>(x, k, [&](int64_t, const Floats* block) {
      Floats sum = Floats(magnitude<Isa>(block[0]));
      BITLATHE_FOR(v, kVectors) {
        top = Larger{}(top, magnitude<Isa>(block[v]));
        if (v) sum += Floats(magnitude<Isa>(block[v]));
      }
      total += sum;
    });
    const int32_t highest = reduce(top, Larger{});
    const float peak = __builtin_bit_cast(float, highest);
    const float least = reduce(total, Sum{}) * (size / static_cast<float>(k));
    if (!(peak > least)) return {peak, __builtin_inff(), 0};
    const int32_t limit = limit_for(x, k, most, __builtin_bit_cast(int32_t, least), highest);
    return {peak, __builtin_bit_cast(float, limit), collect(x, k, limit, most, out)};
  }
};

// Where the code of each input of a block lies. Codes of fewer pieces have empty masks.
template <int Bits>
struct CodePlaces {
  static constexpr int kPieces = 8 % Bits == 0 ? 1 : Bits == 3 ? 2 : Bits == 7 ? 7 : 3;
  struct {
    uint32_t at, shift, mask;
  } of[kBlockInputs][kPieces] = {};

  constexpr CodePlaces() {
    for (int input = 0; input < kBlockInputs; ++input) {
      for (int bit = 0, i = 0; bit < Bits; ++i) {
        const Piece piece = piece_of(Bits, input / kStepInputs, bit);
        of[input][i].at = piece.line * kLineBytes;
        of[input][i].shift = 8 * (input % kStepInputs) + piece.shift - bit;
        of[input][i].mask = ((1u << piece.width) - 1) << bit;
        bit += piece.width;
      }
    }
  }
};

// Adds `scale * (level - Centre) * value` for each outlier. Its span's sum has met the offset.
template <class Isa, int Bits, bool ReadsTable, int Centre>
[[gnu::flatten]] void add_outliers(const Tile& tile, const Outliers& outliers, const Sums& sums) {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr CodePlaces<Bits> kPlaces;
  const Tile local = tile;
  const FactorReader<Isa> reader(*tile.layout, tile.affine);
  Words table{};
  if constexpr (ReadsTable) table = load<Words>(tile.layout->table->bytes);

  const auto levels_at = [&](const std::byte* codes, uint64_t column) {
    const std::byte* block = codes + column / kBlockInputs * Bits * kLineBytes;
    Words levels{};
    BITLATHE_FOR(i, kPlaces.kPieces) {
      const auto& place = kPlaces.of[column % kBlockInputs][i];
      const uint32_t mask = kPlaces.kPieces == 1 ? (1u << Bits) - 1 : place.mask;
      levels |= load<Words>(block + place.at) >> place.shift & mask;
    }
    if constexpr (ReadsTable) levels = Isa::shuffle(table, levels) & 0xff;
    return __builtin_convertvector(typename Isa::Ints(levels) - Centre, Floats);
  };

  for (int64_t row = 0; row < sums.rows; ++row) {
    const Outlier *outlier = outliers.lists + row * outliers.stride,
                  *end = outlier + outliers.counts[row];
    if (outlier == end) continue;
    Floats totals[kTileVectors<Isa>] = {};
    for (; outlier < end; ++outlier) {
      BITLATHE_FOR(panel, Isa::kPanels) {
        Floats scales[kPanelVectors<Isa>];
        reader.read_stored(local.factors[panel], outlier->place, 0, scales);
        BITLATHE_FOR(v, kPanelVectors<Isa>) {
          const Floats levels = levels_at(local.codes[panel] + v * sizeof(Words), outlier->column);
          Floats& total = totals[panel * kPanelVectors<Isa> + v];
          total = Isa::multiply_add(scales[v] * levels, splat<Isa>(outlier->value), total);
        }
      }
    }
    auto* out = reinterpret_cast<Floats*>(sums.values + row * sums.stride);
    BITLATHE_FOR(v, kTileVectors<Isa>) {
      out[v] = Isa::multiply_add(totals[v], splat<Isa>(local.affine.step), out[v]);
    }
  }
}

}  // namespace
}  // namespace bitlathe::cpu
