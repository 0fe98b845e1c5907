// What each instruction set provides. A kernel computes one piece, and never allocates or threads.
#pragma once

#include "layout.h"

namespace bitlathe::cpu {

constexpr int kMaxPanels = 4;    // that a kernel multiplies at once
constexpr int kMaxBandRows = 6;  // likewise
constexpr int kStreamingRows = 2;
constexpr int kTileBytes = 24 << 10;  // fits in L1, beside the activations that stream past it

// A stretch of inputs of the panels that a kernel multiplies at once.
struct Chunk {
  const std::byte* codes[kMaxPanels];
  const std::byte* factors[kMaxPanels];  // of the first input's group
  Dtype factor_dtype;
  int64_t inputs;
  int64_t group;
  int64_t group_left;  // inputs until the next group
  std::byte* tile;     // kTileBytes, for the chunk in expanded form
};

// The rows that a kernel multiplies at once. Their activations are records, [span][row].
struct Band {
  const std::byte* records;
  float* sums;  // [row][panel][output], which the kernel adds to
  // While it computes, a kernel prefetches the codes that come next: from `prefetch_at` bytes past
  // each of Chunk::codes, `prefetch_lines` for each turn of its loop.
  int64_t prefetch_at;
  int prefetch_lines;
};

// One way to multiply, for one width.
struct Method {
  using Multiply = void (*)(const Chunk&, const Band&);

  int span;  // inputs per record
  int turn;  // inputs per turn of a kernel's loop
  int record_bytes;
  int panels;
  int band_rows;
  int tile_inputs;
  // Turns one row of activations into `count` records, `stride` bytes apart, padding it with zeros.
  void (*prepare)(const std::byte* row, Dtype dtype, int64_t k, std::byte* records, int64_t count,
                  int64_t stride);
  // Unpacks a chunk into its tile, so that many bands share that work.
  void (*expand)(const Chunk&);
  // By rows - 1. At least one of the two is set for each count up to band_rows.
  Multiply from_codes[kMaxBandRows];
  Multiply from_tile[kMaxBandRows];
};

// Finished sums of one panel, and where they go.
struct Output {
  const float* sums;
  int64_t sums_stride;    // in floats
  const std::byte* bias;  // or null
  std::byte* out;
  int64_t out_stride;  // in bytes
  Dtype dtype;
  int64_t rows;
  int outputs;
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

struct Kernels {
  Method rounded[8][3];    // by bits - 1 and by the longest span allowed: 16, 32, 64
  Method streaming[8][3];  // the same for up to kStreamingRows, where memory is the limit
  Method exact[8];
  void (*finish)(const Output&);
  void (*dequantize_row[8])(const Layout&, const std::byte* weight, int64_t row, Dtype dtype,
                            std::byte* out);
  void (*quantize_groups)(const Groups&);
  // Runs nothing but dot products, and returns how many multiply-adds they were.
  int64_t (*spin_dots)(int64_t turns);
};

}  // namespace bitlathe::cpu
