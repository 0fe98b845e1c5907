// Multiplies in float32, by a weight that is dequantized one tile at a time.
#pragma once

#include "chunk.h"

namespace bitlathe::cpu {
namespace {

template <class Isa>
struct Exact {
  using Floats = typename Isa::Floats;
  using Input = Floats[kColumns<Isa>];  // a tile has one of these per input

  static constexpr int kCols = kColumns<Isa>;
  static constexpr int kSpan = 16;  // never more than a group

  struct Record {
    float values[kSpan];
  };

  [[gnu::flatten]] static void prepare(const std::byte* row, Dtype dtype, int64_t k,
                                       std::byte* records, int64_t count, int64_t stride) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t at = i * kSpan < k ? i * kSpan : k;
      read_values<Isa, kSpan>(row + at * size_of(dtype), dtype, k - at,
                              reinterpret_cast<float*>(records + i * stride));
    }
  }

  template <int Bits>
  [[gnu::flatten]] static void expand(const Chunk& chunk) {
    constexpr int kSteps = kSpan / kStepInputs;
    const Chunk local = chunk;
    ChunkReader<Isa, Bits> reader(local);
    auto* out = reinterpret_cast<Input*>(chunk.tile);
    for (int64_t done = 0; done < local.inputs; done += kBlockInputs) {
      unroll<kBlockInputs / kSpan>([&](auto span) {
        BITLATHE_FOR(c, kCols) {
          const Factors<Isa> factors = reader.factors(c);
          unroll<kSteps>([&](auto step) {
            const auto codes = reader.template codes<span * kSteps + step>(c);
            for (int i = 0; i < kStepInputs; ++i) {
              const auto code = typename Isa::Ints(codes >> 8 * i & 0xff);
              out[step * kStepInputs + i][c] =
                  factors.scale * __builtin_convertvector(code, Floats) + factors.offset;
            }
          });
        }
        reader.pass_factors(kSpan);
        out += kSpan;
      });
      reader.pass_codes(kBlockInputs);
    }
  }

  template <int Rows>
  [[gnu::flatten]] static void multiply(const Chunk& chunk, const Band& band) {
    // Few rows take turns among several sums, so that no addition waits for the last.
    constexpr int kWays = Rows * kCols <= 2 ? 4 : Rows * kCols <= 6 ? 2 : 1;
    Prefetcher<Isa> prefetcher(chunk, band);
    const auto* x = reinterpret_cast<const Record*>(band.records);
    const auto* weights = reinterpret_cast<const Input*>(chunk.tile);
    Floats partial[kWays][Rows][kCols] = {};

    for (int64_t done = 0; done < chunk.inputs; done += kBlockInputs) {
      prefetcher.turn();
      for (int span = 0; span < kBlockInputs / kSpan; ++span, x += Rows, weights += kSpan) {
        BITLATHE_FOR(i, kSpan) {
          BITLATHE_FOR(r, Rows) {
            BITLATHE_FOR(c, kCols) partial[i % kWays][r][c] += weights[i][c] * x[r].values[i];
          }
        }
      }
    }
    BITLATHE_FOR(way, kWays) add_to_band<Isa, Rows>(band, partial[way]);
  }

  template <int Bits>
  static constexpr Method method() {
    Method method{.span = kSpan,
                  .turn = kBlockInputs,
                  .record_bytes = sizeof(Record),
                  .panels = Isa::kPanels,
                  .band_rows = Isa::kRows,
                  .tile_inputs = kTileBytes / sizeof(Input) / kBlockInputs * kBlockInputs,
                  .prepare = prepare,
                  .expand = expand<Bits>,
                  .from_codes = {},
                  .from_tile = {}};
    unroll<Isa::kRows>([&](auto i) { method.from_tile[i] = multiply<i + 1>; });
    return method;
  }
};

}  // namespace
}  // namespace bitlathe::cpu
