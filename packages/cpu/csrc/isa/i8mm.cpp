// Arm's i8mm, for many rows: Graviton 3, Apple M2 and later. The other kernels are NEON's.
//
// smmla multiplies 2 rows by 2 outputs over 8 inputs. Zipping two steps of the common layout gives
// those operands, and is done once for each tile.
#include "neon.h"

namespace bitlathe::cpu {
namespace {

template <int Span>
struct I8mm : Rounded<Neon, 1, Span> {  // unpacked, all widths are alike
  using Base = Rounded<Neon, 1, Span>;
  using Base::kVectors;
  using typename Base::Ints;
  using typename Base::RoundedSpan;
  using typename Base::Unpacked;

  static constexpr int kRows = 4, kSteps = Span / kStepInputs;

  // Of each vector's two steps, the first then has its outputs 0 and 1, and the second 2 and 3.
  [[gnu::flatten]] static void arrange(const Tile& tile) {
    auto* span = reinterpret_cast<Unpacked*>(tile.unpacked);
    for (int64_t done = 0; done < tile.inputs; done += Span, ++span) {
      for (int step = 0; step < kSteps; step += 2) {
        BITLATHE_FOR(v, kVectors) {
          const auto a = span->codes[step][v], b = span->codes[step + 1][v];
          span->codes[step][v] = __builtin_shufflevector(a, b, 0, 4, 1, 5);
          span->codes[step + 1][v] = __builtin_shufflevector(a, b, 2, 6, 3, 7);
        }
      }
    }
  }

  [[gnu::flatten]] static void multiply(const Tile& tile, const Band& band) {
    Prefetcher<Neon> prefetcher(tile, band);
    const auto* span = reinterpret_cast<const Unpacked*>(tile.unpacked);
    const auto sums = sums_of<Neon>(band);
    const auto* spans = reinterpret_cast<const RoundedSpan*>(band.spans);
    for (int64_t done = 0; done < tile.inputs; done += Span, ++span, spans += band.rows) {
      if (done % Base::kLoopInputs == 0) prefetcher.pass();
      const RoundedSpan* x[kRows];  // past the band's end, its first row stands in
      BITLATHE_FOR(r, kRows) x[r] = spans + (r < band.rows ? r : 0);

      int32x4_t dots[kRows / 2][kVectors][2] = {};
      BITLATHE_FOR(pair, kSteps / 2) {
        BITLATHE_FOR(r, kRows / 2) {
          const int8x16_t rows = vcombine_s8(vld1_s8(x[2 * r]->values + 8 * pair),
                                             vld1_s8(x[2 * r + 1]->values + 8 * pair));
          BITLATHE_FOR(v, kVectors) {
            BITLATHE_FOR(half, 2) {
              const auto codes = int8x16_t(span->codes[2 * pair + half][v]);
              dots[r][v][half] = vmmlaq_s32(dots[r][v][half], rows, codes);
            }
          }
        }
      }
      BITLATHE_FOR(r, kRows) {
        BITLATHE_FOR(v, kVectors) {
          const auto low = int64x2_t(dots[r / 2][v][0]), high = int64x2_t(dots[r / 2][v][1]);
          const auto dot = int32x4_t(r % 2 ? vzip2q_s64(low, high) : vzip1q_s64(low, high));
          sums[r][v] = Base::add_span(sums[r][v], Ints(dot), *x[r], span->factors[0], v);
        }
      }
    }
  }
};

constexpr MatrixUnit unit() {
  // From 15 rows on, NEON's kernels unpack too.
  MatrixUnit unit{.least_rows = 15, .band_rows = I8mm<16>::kRows, .by_span = {}};
  unroll<3>([&](auto j) {
    unit.by_span[j] = {.multiply = I8mm<16 << j>::multiply, .arrange = I8mm<16 << j>::arrange};
  });
  return unit;
}

}  // namespace

extern constinit const MatrixUnit kI8mm = unit();

}  // namespace bitlathe::cpu
