// Multiplies codes by rounded activations, in integers.
#pragma once

#include "chunk.h"
#include "rounding.h"

namespace bitlathe::cpu {
namespace {

template <class Isa, int Bits, int Span>
struct Rounded {
  using S = Scheme<Isa, Bits, Span>;
  using Record = typename S::Record;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;

  static constexpr int kCols = kColumns<Isa>;
  static constexpr int kTurn = Span > kBlockInputs ? Span : kBlockInputs;
  // Very short runs need their 32-bit sums in registers too, which leaves room for fewer rows.
  static constexpr bool kShortRuns = S::kRunSteps <= 2;
  static constexpr int kRows = kShortRuns ? Isa::kRows * 2 / 3 : Isa::kRows;

  // A source of codes and factors for few rows: the packed weight itself.
  struct Packed : ChunkReader<Isa, Bits> {
    using Reader = ChunkReader<Isa, Bits>;
    using Reader::Reader;

    template <int Step>
    BITLATHE_INLINE Words codes(int column) const {
      return Reader::template codes<Step>(column) ^ (S::kFlips ? 0x80808080 : 0);
    }

    BITLATHE_INLINE Factors<Isa> factors(int column) const {
      Factors<Isa> factors = Reader::factors(column);
      if constexpr (S::kCentre != 0) factors.offset += factors.scale * float{S::kCentre};
      return factors;
    }
  };

  // One span of a tile.
  struct Unpacked {
    Words codes[S::kSteps][kCols];
    Floats scales[kCols], offsets[kCols];
  };

  // A source for many rows: the tile that `expand` wrote.
  struct Tile {
    const Unpacked* span;

    explicit Tile(const Chunk& chunk) : span(reinterpret_cast<const Unpacked*>(chunk.tile)) {}

    template <int Step>
    BITLATHE_INLINE Words codes(int column) const {
      return span->codes[Step % S::kSteps][column];
    }
    BITLATHE_INLINE Factors<Isa> factors(int column) const {
      return {span->scales[column], span->offsets[column]};
    }
    BITLATHE_INLINE void pass_codes(int) {}
    BITLATHE_INLINE void pass_factors(int) { ++span; }
  };

  [[gnu::flatten]] static void expand(const Chunk& chunk) {
    const Chunk local = chunk;
    Packed source(local);
    auto* out = reinterpret_cast<Unpacked*>(chunk.tile);
    for (int64_t done = 0; done < local.inputs; done += kTurn, source.pass_codes(kTurn)) {
      unroll<kTurn / Span>([&](auto span) {
        BITLATHE_FOR(c, kCols) {
          unroll<S::kSteps>([&](auto step) {
            out->codes[step][c] = source.template codes<span * S::kSteps + step>(c);
          });
          const auto [scale, offset] = source.factors(c);
          out->scales[c] = scale;
          out->offsets[c] = offset;
        }
        source.pass_factors(Span);
        ++out;
      });
    }
  }

  // Adds one run of steps to the dot products of `Rows` rows.
  template <int SpanStart, int Run, int Rows, class Source>
  BITLATHE_INLINE static void add_run(const Source& source, const Record* x, Ints (*dots)[kCols]) {
    Ints partial[Rows][kCols] = {};
    if constexpr (S::kStarts) {
      BITLATHE_FOR(r, Rows) {
        BITLATHE_FOR(c, kCols) partial[r][c] = Isa::broadcast(&x[r].starts[Run]);
      }
    }
    unroll<S::kRunSteps>([&](auto i) {
      constexpr int kStep = Run * S::kRunSteps + i;
      Words codes[kCols];
      BITLATHE_FOR(c, kCols) codes[c] = source.template codes<SpanStart + kStep>(c);
      BITLATHE_FOR(r, Rows) {
        const Ints values = Isa::broadcast(x[r].values + kStep * kStepInputs);
        BITLATHE_FOR(c, kCols) partial[r][c] = Isa::dot(partial[r][c], codes[c], values);
      }
    });
    BITLATHE_FOR(r, Rows) {
      BITLATHE_FOR(c, kCols) {
        if constexpr (Isa::kShortSums) {
          const Ints wide = Isa::widen(partial[r][c]);
          dots[r][c] = Run == 0 ? wide : pinned(dots[r][c] + wide);
        } else {
          dots[r][c] = partial[r][c];
        }
      }
    }
  }

  template <int Rows, class Source>
  [[gnu::flatten]] static void multiply(const Chunk& chunk, const Band& band) {
    const Chunk local = chunk;  // no store can alias a copy, so it stays in registers
    Source source(local);
    Prefetcher<Isa> prefetcher(local, band);
    const auto* x = reinterpret_cast<const Record*>(band.records);
    Floats sums[Rows][kCols] = {};

    for (int64_t done = 0; done < local.inputs; done += kTurn, source.pass_codes(kTurn)) {
      prefetcher.turn();
      unroll<kTurn / Span>([&](auto span) {
        Ints dots[Rows][kCols];
        unroll<S::kRuns>([&](auto run) {
          if constexpr (kShortRuns) {
            BITLATHE_FOR(r, Rows) add_run<span * S::kSteps, run, 1>(source, x + r, dots + r);
          } else {
            add_run<span * S::kSteps, run, Rows>(source, x, dots);
          }
        });
        BITLATHE_FOR(c, kCols) {
          const Factors<Isa> w = source.factors(c);
          BITLATHE_FOR(r, Rows) {
            const Floats dot = __builtin_convertvector(dots[r][c], Floats);
            sums[r][c] += (w.scale * dot + w.offset * x[r].sum) * x[r].scale;
          }
        }
        source.pass_factors(Span);
        x += Rows;
      });
    }
    add_to_band<Isa, Rows>(band, sums);
  }

  static constexpr Method method() {
    Method method{.span = Span,
                  .turn = kTurn,
                  .record_bytes = sizeof(Record),
                  .panels = Isa::kPanels,
                  .band_rows = kRows,
                  .tile_inputs = kTileBytes / sizeof(Unpacked) * Span / kTurn * kTurn,
                  .prepare = round_row<Isa, Bits, Span>,
                  .expand = expand,
                  .from_codes = {},
                  .from_tile = {}};
    unroll<kRows>([&](auto i) { method.from_codes[i] = multiply<i + 1, Packed>; });
    method.from_tile[kRows - 1] = multiply<kRows, Tile>;
    return method;
  }
};

}  // namespace
}  // namespace bitlathe::cpu
