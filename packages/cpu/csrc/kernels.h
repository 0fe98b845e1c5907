// What each instruction set provides. A kernel computes one piece, and never allocates or threads.
#pragma once

#include "layout.h"

namespace bitlathe::cpu {

// plan.h draws the tiles, bands and spans.
constexpr int kMaxPanels = 4;  // of a tile
constexpr int kMaxBandRows = 16;
constexpr int kTileBytes = 24 << 10;  // unpacked: it fits in L1, beside the activations

// The part of a weight that a kernel multiplies in one call.
struct Tile {
  const std::byte* codes[kMaxPanels];    // from the first input on
  const std::byte* factors[kMaxPanels];  // of the whole panel
  const Layout* layout;
  Affine affine;
  FactorPlace place;   // of the first input's group
  int64_t run_left;    // groups until the next run
  int64_t group_left;  // inputs until the next group
  int64_t inputs;
  std::byte* unpacked;  // kTileBytes
};

// The rows that a kernel multiplies in one call.
struct Band {
  const std::byte* spans;  // prepared activations, [span][row]
  int rows;
  float* sums;  // [row][panel][output], which the kernel carries on, with room for a whole band
  // While it computes, a kernel prefetches the codes that come next: from `prefetch_at` bytes past
  // each of Tile::codes, `prefetch_lines` for each pass of its loop.
  int64_t prefetch_at;
  int prefetch_lines;
};

// Floats of any dtype.
struct Values {
  const std::byte* data;
  Dtype dtype;
};

// One row of activations.
struct Row {
  Values values;
  int64_t k;
  float gain;   // a power of two to multiply them by
  float limit;  // after the gain: what is larger is an outlier
};

// An activation that is too large to be rounded with its neighbours.
struct Outlier {
  int64_t column;
  FactorPlace place;  // of that column's group
  float value;
};

// What one look at a row finds.
struct Survey {
  float peak;     // the largest magnitude, which is not finite if any value is not
  float limit;    // on the magnitudes that are rounded
  int64_t count;  // of the outliers, which are those above the limit
};

// The outliers of some rows.
struct Outliers {
  const Outlier* lists;  // [row][stride]
  const int64_t* counts;
  int64_t stride;
};

// The sums of neighbouring outputs, for some rows.
struct Sums {
  float* values;
  int64_t stride;  // in floats
  int64_t rows;
};

// One way to multiply, for one width.
//
// A row's result must be the same bits from every kernel that may take it. So each of them carries
// on one sum for each output, span after span, and spells out every fused multiply-add.
struct Method {
  using Multiply = void (*)(const Tile&, const Band&);

  bool rounds;  // the activations, to integers
  int span;
  int span_bytes;   // prepared, for one row
  int loop_inputs;  // that one pass of a kernel's loop takes
  int panels;
  int band_rows;
  int tile_inputs;  // that fit, unpacked
  // Turns a row into `count` spans, `stride` bytes apart, padding it with zeros.
  void (*prepare)(const Row&, std::byte* spans, int64_t count, int64_t stride);
  // Fills Tile::unpacked, so that many bands share that work. Null if no kernel reads it.
  void (*unpack)(const Tile&) = nullptr;
  // By rows - 1. At least one of the two is set for each count up to band_rows.
  Multiply from_codes[kMaxBandRows] = {};
  Multiply from_unpacked[kMaxBandRows] = {};
  // If it rounds: adds what the spans left out. The tile starts at the first input.
  void (*add_outliers)(const Tile&, const Outliers&, const Sums&) = nullptr;
};

// Where finished sums go: `sums / gain + bias` is written, or is added `factor` times.
struct Output {
  const float* gains;  // of each row, or null
  Values bias;         // whose data may be null
  std::byte* out;
  int64_t stride;  // in bytes
  Dtype dtype;
  int outputs;
  bool adds;
  float factor;
};

// Up to a panel of a weight that is not quantized, and the float32 rows that it multiplies.
struct DensePanel {
  Values weight;  // [outputs][k]
  int outputs;
  int64_t k;
  const float* x;
  int64_t x_stride;  // in floats
};

enum class Activation { silu, gelu_tanh, sigmoid, identity };

enum class CacheType { float32, float16, int8 };

BITLATHE_INLINE static constexpr int size_of(CacheType type) {
  return type == CacheType::float32 ? 4 : type == CacheType::float16 ? 2 : 1;
}

// For each layer and head, a page has the keys of its positions as [width][position], their values
// as [position][width], and a float32 scale for each key and value. The width is a head's, padded.
constexpr int kPagePositions = 64;
constexpr int kWidthMultiple = 16;

// Attention's result for one query and some pages, followed by `width` sums of weighted values.
struct alignas(kLineBytes) Partial {
  float peak;   // the highest score
  float total;  // of the weights, exp(score - peak)
};

// Queries that share a head of keys and values, and the pages that they look at.
struct Queries {
  const float* values;  // [count][dim], already scaled
  int64_t count;
  int64_t dim, width;
  int64_t first, heads;  // query i has the position `(first + i) / heads`
  int64_t window;        // how many positions a query sees, its own among them
  float cap;             // of the scores, or zero
  const uint8_t* mask;   // or null: zero for each position that no query sees
  std::byte* const* pages;
  int64_t first_page, end_page;
  int64_t last_page;  // that is worth prefetching
  int64_t head_at;    // in bytes, within a page
  CacheType type;
  std::byte* partials;  // [count]
};

// What a convolution multiplies for one token, for some channels.
struct Taps {
  const float* const* inputs;  // [count]
  const float* weights;        // [count][stride]
  int64_t stride, count;
  Values bias;  // whose data may be null
};

// The columns of a delta rule's matrix are independent, and lie in strips of [key_dim][kStrip].
constexpr int kStrip = 32;

struct DeltaStrip {
  const float* before;  // or null for zeros
  float* after;         // which may be `before`
  int64_t key_dim;
  int64_t column, columns;  // of a token's value and output
};

// One token, for one head.
struct DeltaToken {
  const float *query, *key, *value;
  float* out;  // or null
  float decay, strength;
};

// A trial of the search trims the bottom and the top of a group's range by so many steps.
struct Trim {
  float below, above;
};
constexpr int kTrials = 3;

// The same group of each row of a panel, and where it lies in the stored format.
struct Groups {
  const float* values;
  const float* importance;  // of each column
  std::byte *codes, *scales, *offsets;
  int64_t values_stride;                 // in floats
  int64_t codes_stride, factors_stride;  // in bytes
  int64_t length;
  int rows, bits;
  Dtype factor_dtype;
  Trim trims[kTrials];
};

// How a matrix unit multiplies the tiles that a rounded method has unpacked.
struct UnitKernels {
  Method::Multiply multiply = nullptr;  // for any band
  // If set: rearranges an unpacked tile in place.
  void (*arrange)(const Tile&) = nullptr;
  // If set, a thread calls these before and after it uses the kernels.
  void (*enter)() = nullptr;
  void (*leave)() = nullptr;
};

// A matrix unit takes over from some number of rows on.
struct MatrixUnit {
  int64_t least_rows;
  int band_rows;
  UnitKernels by_span[3];  // 16, 32, 64
};

// The kinds of code that are multiplied in integers: the widths, by bits - 1, and then these.
enum Codes { kTableOf3Bits = 8, kTableOf4Bits, kNarrowTable, kKindsOfCodes };

// Up to this many rows, memory is the limit.
constexpr int kStreamingRows = 2;

struct Kernels {
  Method rounded[kKindsOfCodes][3];    // by the longest span allowed: 16, 32, 64
  Method streaming[kKindsOfCodes][3];  // the same for up to kStreamingRows
  Method exact[8];
  const MatrixUnit* matrix_unit;  // or null

  // Finds the columns and values of up to `most` outliers, each over `size` times the mean
  // magnitude.
  Survey (*survey)(Values, int64_t count, float size, int64_t most, Outlier* out);
  void (*multiply_dense)(const DensePanel&, const Sums&);
  void (*finish)(const Sums&, const Output&);

  // These work on `count` values, and `out` may be an input.
  void (*convert)(Values, int64_t count, std::byte* out, Dtype);
  void (*add)(const float* x, float factor, int64_t count, float* out);
  void (*rms_norm)(const float* x, int64_t count, Values weight, float offset, float epsilon,
                   float* out);
  // x * factor * weight, whose data may be null.
  void (*scale)(const float* x, int64_t count, float factor, Values weight, float* out);
  void (*cap)(float* x, int64_t count, float cap);
  void (*gate)(const float* x, const float* up, int64_t count, Activation, float* out);
  // Turns `count` pairs of a gate and its factor into `count` results.
  void (*clamped_gate)(float* x, int64_t count, float alpha, float limit);
  // Turns each pair (x[i], x[count + i]).
  void (*rotate)(float* x, int64_t count, const float* cosines, const float* sines);

  // Writes a key or a value as a page holds it, and returns its scale.
  float (*encode)(const float* x, int64_t count, CacheType, std::byte* out);
  void (*attend)(const Queries&);
  void (*merge)(const Partial* later, int64_t width, Partial* all);

  // [channels][taps] to [taps][stride], for up to 16 taps.
  void (*transpose_taps)(Values weight, int64_t channels, int64_t taps, float* out, int64_t stride);
  void (*convolve)(const Taps&, int64_t count, Activation, float* out);
  // x * factor / sqrt(its sum of squares + 1e-6)
  void (*unit_norm)(const float* x, int64_t count, float factor, float* out);
  void (*delta_rule)(const DeltaStrip&, const DeltaToken* tokens, int64_t count);

  void (*dequantize_row[8])(const Layout&, const std::byte* weight, int64_t row, Dtype dtype,
                            std::byte* out);
  void (*quantize_groups)(const Groups&);
  // Runs nothing but dot products, and returns how many multiply-adds they were.
  int64_t (*spin_dots)(int64_t turns);
};

}  // namespace bitlathe::cpu
