// AMX, for many rows: Sapphire Rapids and later. The other kernels are those of AVX-512.
//
// The tile unit finds a span's integer dot products, for 16 rows and four panels. Vectors scale and
// add them, as they do their own, so the results are AVX-512's to the bit.
#include "../kernels/rounded.h"
#include "avx512.h"

namespace bitlathe::cpu {
namespace {

constexpr int kLines = 16;  // of a tile register

// GCC 12's intrinsics do not declare the memory that they read and write.
BITLATHE_INLINE void fence(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

// Registers 0 to 3 hold dot products, 4 a span of each row, and 5 and 6 a panel's codes in turn.
template <int Span>
struct Amx {
  using Base = Rounded<Avx512, 1, Span>;  // unpacked, all widths are alike
  using RoundedSpan = typename Base::RoundedSpan;
  using Unpacked = typename Base::Unpacked;
  static constexpr int kPanels = 4;
  static_assert(Avx512::kPanels == kPanels);
  using Dots = Avx512::Ints[kLines][kPanels];

  // Every call configures the registers, since torch sets them up in other ways.
  static void enter() {
    struct alignas(kLineBytes) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t line_bytes[16] = {};
      uint8_t lines[16] = {};
    } config;
    for (int i = 0; i < 7; ++i) {
      config.line_bytes[i] = i == 4 ? Span : kLineBytes;
      config.lines[i] = i <= 4 ? kLines : Span / kStepInputs;
    }
    fence(&config);
    _tile_loadconfig(&config);
  }

  static void leave() { _tile_release(); }

  // Past the band's last row it multiplies whatever follows, into dots that nothing reads.
  BITLATHE_INLINE static void find_dots(const RoundedSpan* x, const Unpacked& span, Dots& dots) {
    fence(dots);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    _tile_loadd(4, x->values, sizeof *x);
    _tile_loadd(5, &span.codes[0][0], sizeof span.codes[0]);
    _tile_dpbsud(0, 4, 5);
    _tile_loadd(6, &span.codes[0][1], sizeof span.codes[0]);
    _tile_dpbsud(1, 4, 6);
    _tile_loadd(5, &span.codes[0][2], sizeof span.codes[0]);
    _tile_dpbsud(2, 4, 5);
    _tile_loadd(6, &span.codes[0][3], sizeof span.codes[0]);
    _tile_dpbsud(3, 4, 6);
    _tile_stored(0, &dots[0][0], sizeof dots[0]);
    _tile_stored(1, &dots[0][1], sizeof dots[0]);
    _tile_stored(2, &dots[0][2], sizeof dots[0]);
    _tile_stored(3, &dots[0][3], sizeof dots[0]);
    fence(dots);
  }

  // The tile unit works one span ahead of the vectors.
  [[gnu::flatten]] static void multiply(const Tile& tile, const Band& band) {
    Prefetcher<Avx512> prefetcher(tile, band);
    const auto* x = reinterpret_cast<const RoundedSpan*>(band.spans);
    const auto* span = reinterpret_cast<const Unpacked*>(tile.unpacked);
    const auto sums = sums_of<Avx512>(band);
    const int64_t rows = band.rows, count = tile.inputs / Span;
    Dots dots[2];
    find_dots(x, *span, dots[0]);
    for (int64_t i = 0; i < count; ++i, ++span, x += rows) {
      if (i + 1 < count) find_dots(x + rows, span[1], dots[(i + 1) % 2]);
      prefetcher.pass();
      Factors<Avx512> w[kPanels];
      BITLATHE_FOR(p, kPanels) w[p] = span->factors[p];
      for (int r = 0; r < rows; ++r) {
        BITLATHE_FOR(p, kPanels) {
          sums[r][p] = Base::add_span(sums[r][p], dots[i % 2][r][p], x[r], w[p], 0);
        }
      }
    }
  }

  static constexpr UnitKernels kKernels{.multiply = multiply, .enter = enter, .leave = leave};
};

}  // namespace

// With spans of 16, scaling is half of the work, and AVX-512 keeps all of it.
extern constinit const MatrixUnit kAmx{
    .least_rows = 64, .band_rows = kLines, .by_span = {{}, Amx<32>::kKernels, Amx<64>::kKernels}};

}  // namespace bitlathe::cpu
