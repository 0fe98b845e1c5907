// AMX, for many rows: Sapphire Rapids and later. The other kernels are those of AVX-512.
//
// Both sides are rounded to bfloat16. A band is 32 rows and a tile two panels.
#include "amx.h"

#include "../kernels/tile.h"

namespace bitlathe::cpu {
namespace {

struct Amx : TileUnit {
  static constexpr int kPanels = 2, kAbreast = 16;

  [[gnu::flatten]] static void prepare(const Row& row, std::byte* spans, int64_t count,
                                       int64_t stride) {
    for (int64_t i = 0; i < count; ++i) {
      float values[kBlockInputs];
      read_span<Amx, kBlockInputs>(row, i, values);
      write_values<Amx, kBlockInputs>(values, kBlockInputs, Dtype::bfloat16, spans + i * stride);
    }
  }

  // The levels of one of a step's inputs. Up to 4 bits, `levels` has them all.
  template <int Bits>
  BITLATHE_INLINE static Floats level_of(Words codes, int input, const float* levels,
                                         const Table* table) {
    if constexpr (Bits <= 4) return look_up(levels, Ints(codes >> 8 * input));
    const Words lanes{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12};
    const auto bytes = __m512i(lanes + (0x80808000 + input));
    return levels_of<Amx, Bits>(table, Ints(_mm512_shuffle_epi8(__m512i(codes), bytes)));
  }

  // To [block][panel][pair of inputs][output][2].
  template <int Bits>
  [[gnu::flatten]] static void unpack(const Tile& tile) {
    constexpr int kGroupSteps = 16 / kStepInputs;  // the shortest group's
    const Tile local = tile;
    float levels[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    if (local.table) __builtin_memcpy(levels, local.table->floats, sizeof levels);
    TileReader<Amx, Bits> reader(local);
    auto* out = reinterpret_cast<Words(*)[kLines]>(tile.unpacked);
    for (int64_t done = 0; done < local.inputs; done += kBlockInputs, out += kPanels) {
      unroll<kBlockSteps / kGroupSteps>([&](auto half) {
        BITLATHE_FOR(panel, kPanels) {
          const Factors<Amx> factors = reader.factors(panel);
          unroll<kGroupSteps>([&](auto i) {
            constexpr int kStep = half * kGroupSteps + i;
            const Words codes = reader.template codes<kStep>(panel);
            const auto value = [&](int input) {  // rounded, in the upper half of each lane
              const Floats level = level_of<Bits>(codes, input, levels, local.table);
              return Words(factors.scale * level + factors.offset) + 0x8000;
            };
            out[panel][2 * kStep] = pair(value(0), value(1));
            out[panel][2 * kStep + 1] = pair(value(2), value(3));
          });
        }
        reader.pass_factors(kGroupSteps * kStepInputs);
      });
      reader.pass_codes(kBlockInputs);
    }
  }

  // Past the band's last row it multiplies whatever follows, into sums that nothing reads.
  [[gnu::flatten]] static void multiply(const Tile& tile, const Band& band) {
    const std::byte *x = band.spans, *next_x = band.next_spans, *weights = tile.unpacked;
    const int rows = band.rows;
    Prefetcher<Amx> prefetcher(tile, band);
    band.is_first ? zero_sums() : load_sums(band.sums, band.sums_stride);
    for (int64_t left = tile.inputs; left > 0; left -= kBlockInputs) {
      _tile_stream_loadd(4, x, kLineBytes);
      _tile_loadd(6, weights, kLineBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, weights + kRegisterBytes, kLineBytes);
      _tile_dpbf16ps(1, 4, 7);
      if (rows > kLines) {
        _tile_stream_loadd(5, x + kRegisterBytes, kLineBytes);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      prefetcher.pass();
      for (int i = 0; i < kSide / kAbreast; ++i, next_x += kLineBytes)
        _mm_prefetch(next_x, _MM_HINT_T1);
      x += rows * kLineBytes;
      weights += kPanels * kRegisterBytes;
    }
    store_sums(band.sums, band.sums_stride);
  }

  // The sizes are the fastest of those tried on Emerald Rapids.
  static constexpr MatrixUnit unit() {
    MatrixUnit unit{.least_rows = 64, .takes_tables = true, .methods = {}};
    unroll<8>([&](auto i) {
      Method method{.precision = Method::kTwoBytes,
                    .span = kBlockInputs,
                    .span_bytes = kLineBytes,
                    .loop_inputs = kBlockInputs,
                    .panels = kPanels,
                    .band_rows = kSide,
                    .tile_inputs = kMaxTileBytes / (kPanels * kRegisterBytes) * kBlockInputs,
                    .tiles_abreast = kAbreast,
                    .prepare = prepare,
                    .unpack = unpack<i + 1>,
                    .enter = enter,
                    .leave = leave};
      for (auto& kernel : method.from_unpacked) kernel = multiply;
      for (Method& for_span : unit.methods[i]) for_span = method;
    });
    return unit;
  }
};

}  // namespace

extern constinit const MatrixUnit kAmx = Amx::unit();

}  // namespace bitlathe::cpu
