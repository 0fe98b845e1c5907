// Multiplies codes by rounded activations, in integers.
#pragma once

#include "outliers.h"
#include "rounding.h"
#include "tile.h"

namespace bitlathe::cpu {
namespace {

// Codes of fewer `StoredBits` stand for the bytes of a table.
template <class Isa, int Bits, int Span, int StoredBits = Bits>
struct Rounded {
  using S = Scheme<Isa, Bits, Span>;
  using RoundedSpan = typename S::RoundedSpan;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;

  static constexpr int kVectors = kTileVectors<Isa>;
  static constexpr int kLoopInputs = Span > kBlockInputs ? Span : kBlockInputs;
  // Very short runs need their 32-bit sums in registers too, which leaves room for fewer rows.
  static constexpr bool kShortRuns = S::kRunSteps <= 2;
  static constexpr int kRows = kShortRuns ? Isa::kRows * 2 / 3 : Isa::kRows;

  // A source of codes and factors for few rows: the packed weight itself.
  struct Packed : TileReader<Isa, StoredBits, S::kCentre> {
    using Reader = TileReader<Isa, StoredBits, S::kCentre>;
    Words table{};

    explicit Packed(const Tile& tile) : Reader(tile) {
      if constexpr (StoredBits < Bits) table = load<Words>(tile.layout->table->bytes);
    }

    template <int Step>
    BITLATHE_INLINE Words codes(int vector) const {
      Words codes = Reader::template codes<Step>(vector);
      if constexpr (StoredBits < Bits) codes = Isa::shuffle(table, codes);
      return codes ^ (S::kFlips ? 0x80808080 : 0);
    }
  };

  // One span of a tile.
  struct Unpacked {
    Words codes[S::kSteps][kVectors];
    Factors<Isa> factors[Isa::kPanels];
  };

  // A source for many rows: what `unpack` wrote.
  struct UnpackedReader {
    const Unpacked* span;

    explicit UnpackedReader(const Tile& tile)
        : span(reinterpret_cast<const Unpacked*>(tile.unpacked)) {}

    template <int Step>
    BITLATHE_INLINE Words codes(int vector) const {
      return span->codes[Step % S::kSteps][vector];
    }
    BITLATHE_INLINE const Factors<Isa>& factors(int panel) const { return span->factors[panel]; }
    BITLATHE_INLINE void pass_codes(int) {}
    BITLATHE_INLINE void pass_factors(int) { ++span; }
  };

  [[gnu::flatten]] static void unpack(const Tile& tile) {
    const Tile local = tile;
    Packed source(local);
    auto* out = reinterpret_cast<Unpacked*>(tile.unpacked);
    for (int64_t done = 0; done < local.inputs;
         done += kLoopInputs, source.pass_codes(kLoopInputs)) {
      unroll<kLoopInputs / Span>([&](auto span) {
        BITLATHE_FOR(v, kVectors) {
          unroll<S::kSteps>([&](auto step) {
            out->codes[step][v] = source.template codes<span * S::kSteps + step>(v);
          });
        }
        BITLATHE_FOR(panel, Isa::kPanels) {
          const Factors<Isa> w = source.factors(panel);
          BITLATHE_FOR(v, kPanelVectors<Isa>) {
            out->factors[panel].scales[v] = w.scales[v];
            out->factors[panel].offsets[v] = w.offsets[v];
          }
        }
        source.pass_factors(Span);
        ++out;
      });
    }
  }

  // Adds one run of steps to the dot products of `Rows` rows.
  template <int SpanStart, int Run, int Rows, class Source>
  BITLATHE_INLINE static void add_run(const Source& source, const RoundedSpan* x,
                                      Ints (*dots)[kVectors]) {
    Ints partial[Rows][kVectors] = {};
    if constexpr (S::kStarts) {
      BITLATHE_FOR(r, Rows) {
        BITLATHE_FOR(v, kVectors) partial[r][v] = Isa::broadcast(&x[r].starts[Run]);
      }
    }
    unroll<S::kRunSteps>([&](auto i) {
      constexpr int kStep = Run * S::kRunSteps + i;
      Words codes[kVectors];
      BITLATHE_FOR(v, kVectors) codes[v] = source.template codes<SpanStart + kStep>(v);
      BITLATHE_FOR(r, Rows) {
        const Ints values = Isa::broadcast(x[r].values + kStep * kStepInputs);
        BITLATHE_FOR(v, kVectors) partial[r][v] = Isa::dot(partial[r][v], codes[v], values);
      }
    });
    BITLATHE_FOR(r, Rows) {
      BITLATHE_FOR(v, kVectors) {
        if constexpr (Isa::kShortSums) {
          const Ints wide = Isa::widen(partial[r][v]);
          dots[r][v] = Run == 0 ? wide : pinned(dots[r][v] + wide);
        } else {
          dots[r][v] = partial[r][v];
        }
      }
    }
  }

  // Carries a sum on by one span. Every kernel does it with this, a matrix unit's too.
  BITLATHE_INLINE static Floats add_span(Floats sum, Ints dots, const RoundedSpan& x,
                                         const Factors<Isa>& w, int vector) {
    const Floats dot = __builtin_convertvector(dots, Floats) * x.scale;
    sum = Isa::multiply_add(w.scales[vector], dot, sum);
    return Isa::multiply_add(w.offsets[vector], splat<Isa>(x.sum), sum);
  }

  template <int Rows, class Source>
  [[gnu::flatten]] static void multiply(const Tile& tile, const Band& band) {
    const Tile local = tile;  // no store can alias a copy, so it stays in registers
    Source source(local);
    Prefetcher<Isa> prefetcher(local, band);
    const auto* x = reinterpret_cast<const RoundedSpan*>(band.spans);
    const auto totals = sums_of<Isa>(band);
    Floats sums[Rows][kVectors];
    BITLATHE_FOR(r, Rows) {
      BITLATHE_FOR(v, kVectors) sums[r][v] = totals[r][v];
    }

    for (int64_t done = 0; done < local.inputs;
         done += kLoopInputs, source.pass_codes(kLoopInputs)) {
      prefetcher.pass();
      unroll<kLoopInputs / Span>([&](auto span) {
        Ints dots[Rows][kVectors];
        unroll<S::kRuns>([&](auto run) {
          if constexpr (kShortRuns) {
            BITLATHE_FOR(r, Rows) add_run<span * S::kSteps, run, 1>(source, x + r, dots + r);
          } else {
            add_run<span * S::kSteps, run, Rows>(source, x, dots);
          }
        });
        BITLATHE_FOR(panel, Isa::kPanels) {
          const Factors<Isa>& w = source.factors(panel);
          BITLATHE_FOR(part, kPanelVectors<Isa>) {
            const int v = panel * kPanelVectors<Isa> + part;
            BITLATHE_FOR(r, Rows) sums[r][v] = add_span(sums[r][v], dots[r][v], x[r], w, part);
          }
        }
        source.pass_factors(Span);
        x += Rows;
      });
    }
    BITLATHE_FOR(r, Rows) {
      BITLATHE_FOR(v, kVectors) totals[r][v] = sums[r][v];
    }
  }

  // Widths without a centre round and sum alike, so they share what never sees packed codes.
  using Alike = Rounded<Isa, S::kCentre ? Bits : 1, Span>;

  static constexpr Method method() {
    Method method{.rounds = true,
                  .span = Span,
                  .span_bytes = sizeof(RoundedSpan),
                  .loop_inputs = kLoopInputs,
                  .panels = Isa::kPanels,
                  .band_rows = kRows,
                  .tile_inputs = kTileBytes / sizeof(Unpacked) * Span / kLoopInputs * kLoopInputs,
                  .prepare = round_row<Isa, typename Alike::S>,
                  .unpack = unpack};
    method.from_unpacked[kRows - 1] =
        Alike::template multiply<kRows, typename Alike::UnpackedReader>;
    return reading_codes<kRows>(method);
  }

  // That method, with this class's kernels for up to `Rows` rows.
  template <int Rows>
  static constexpr Method reading_codes(Method method) {
    method.panels = Isa::kPanels;
    method.band_rows = Rows;
    unroll<Rows>([&](auto i) { method.from_codes[i] = multiply<i + 1, Packed>; });
    method.add_outliers = add_outliers<Isa, StoredBits, (StoredBits < Bits), S::kCentre>;
    return method;
  }
};

}  // namespace
}  // namespace bitlathe::cpu
