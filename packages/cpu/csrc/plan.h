// Decides how one multiplication is cut up, for the caches and for the threads.
#pragma once

#include "kernels.h"

namespace bitlathe::cpu {

constexpr int kMaxBlockRows = 192;  // enough that unpacking a tile for each block costs 1 or 2%

// Rows are cut three times over. A slab is prepared at once, and bounds the scratch memory. A block
// of a slab stays in cache while panels stream past it. A band of a block stays in registers.
// A unit of work is one block times the panels that a kernel takes at once.
struct Plan {
  Plan(const Layout& layout, const Method& method, int64_t rows, int threads);

  bool expands;  // whether chunks are unpacked into a tile
  int64_t chunk_inputs;
  int64_t row_bytes;  // of prepared activations
  int64_t band_rows, block_rows, slab_rows;
  int64_t block_units;
  int64_t workers;
  int64_t least_claim;  // in units
};

const Method& method_for(const Kernels& kernels, const Layout& layout, bool exact, int64_t rows);

}  // namespace bitlathe::cpu
