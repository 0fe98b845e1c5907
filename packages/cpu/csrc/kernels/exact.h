// Multiplies in float32, by a weight that is dequantized one tile at a time.
#pragma once

#include "tile.h"

namespace bitlathe::cpu {
namespace {

template <class Isa>
struct Exact {
  using Floats = typename Isa::Floats;
  using Input = Floats[kTileVectors<Isa>];  // a tile has one of these per input

  static constexpr int kVectors = kTileVectors<Isa>;
  static constexpr int kSpan = 16;  // never more than a group

  struct Span {
    float values[kSpan];
  };

  [[gnu::flatten]] static void prepare(const Row& row, std::byte* spans, int64_t count,
                                       int64_t stride) {
    for (int64_t i = 0; i < count; ++i) {
      read_span<Isa, kSpan>(row, i, reinterpret_cast<float*>(spans + i * stride));
    }
  }

  template <int Bits>
  [[gnu::flatten]] static void unpack(const Tile& tile) {
    constexpr int kSteps = kSpan / kStepInputs;
    const Tile local = tile;
    const Table* table = tile.layout->table;
    TileReader<Isa, Bits> reader(local);
    auto* out = reinterpret_cast<Input*>(tile.unpacked);
    for (int64_t done = 0; done < local.inputs; done += kBlockInputs) {
      unroll<kBlockInputs / kSpan>([&](auto span) {
        for (int panel = 0; panel < Isa::kPanels; ++panel) {
          const Factors<Isa> w = reader.factors(panel);
          BITLATHE_FOR(part, kPanelVectors<Isa>) {
            const int v = panel * kPanelVectors<Isa> + part;
            unroll<kSteps>([&](auto step) {
              const auto codes = reader.template codes<span * kSteps + step>(v);
              for (int i = 0; i < kStepInputs; ++i) {
                const auto code = typename Isa::Ints(codes >> 8 * i & 0xff);
                out[step * kStepInputs + i][v] = Isa::multiply_add(
                    w.scales[part], levels_of<Isa, Bits>(table, code), w.offsets[part]);
              }
            });
          }
        }
        reader.pass_factors(kSpan);
        out += kSpan;
      });
      reader.pass_codes(kBlockInputs);
    }
  }

  // Each half of a tile is summed by itself and then added to the total, so the tiles of this
  // method must not depend on the rows.
  template <int Rows>
  [[gnu::flatten]] static void multiply(const Tile& tile, const Band& band) {
    // Few rows take turns between the halves, so that no addition waits for the last.
    constexpr int kWays = Rows * kVectors <= 6 ? 2 : 1;
    Prefetcher<Isa> prefetcher(tile, band);
    const auto* x = reinterpret_cast<const Span*>(band.spans);
    const auto* weights = reinterpret_cast<const Input*>(tile.unpacked);
    const int64_t half = tile.inputs / kSpan / 2;  // in spans

    for (int64_t first = 0; first < 2 * half; first += kWays * half) {
      Floats sums[kWays][Rows][kVectors] = {};
      for (int64_t span = first; span < first + half; ++span, x += Rows, weights += kSpan) {
        if (kWays == 2 || span % 2 == 0) prefetcher.pass();
        BITLATHE_FOR(i, kSpan) {
          BITLATHE_FOR(way, kWays) {
            BITLATHE_FOR(r, Rows) {
              const Floats value = splat<Isa>(x[way * half * Rows + r].values[i]);
              BITLATHE_FOR(v, kVectors) {
                Floats& sum = sums[way][r][v];
                sum = Isa::multiply_add(weights[way * half * kSpan + i][v], value, sum);
              }
            }
          }
        }
      }
      const auto totals = sums_of<Isa>(band);
      BITLATHE_FOR(way, kWays) {
        BITLATHE_FOR(r, Rows) {
          BITLATHE_FOR(v, kVectors) totals[r][v] += sums[way][r][v];
        }
      }
    }
  }

  template <int Bits>
  static constexpr Method method() {
    Method method{.rounds = false,
                  .span = kSpan,
                  .span_bytes = sizeof(Span),
                  .loop_inputs = kBlockInputs,
                  .panels = Isa::kPanels,
                  .band_rows = Isa::kRows,
                  .tile_inputs = kTileBytes / sizeof(Input) / kBlockInputs * kBlockInputs,
                  .prepare = prepare,
                  .unpack = unpack<Bits>};
    unroll<Isa::kRows>([&](auto i) { method.from_unpacked[i] = multiply<i + 1>; });
    return method;
  }
};

}  // namespace
}  // namespace bitlathe::cpu
