#include "plan.h"

#include <algorithm>

namespace bitlathe::cpu {
namespace {

constexpr int64_t kSlabBytes = 8 << 20;
constexpr int64_t kBandsToExpand = 3;          // fewer are faster unpacking for themselves
constexpr int64_t kChunkCodeBytes = 8 << 10;   // per panel, where bands share packed codes
constexpr int64_t kWorkerProducts = 32 << 10;  // less work than this is not worth a thread
constexpr int64_t kUnitsPerWorker = 4;
constexpr int64_t kClaimBytes = 512 << 10;  // each claim starts with a wait for memory

// The size of equal parts of `total`, each a multiple of `step` and, if it can be, at most `limit`.
int64_t even_part(int64_t total, int64_t limit, int64_t step) {
  const int64_t steps = ceil_div(total, step);
  return ceil_div(steps, ceil_div(steps, std::max<int64_t>(1, limit / step))) * step;
}

}  // namespace

Plan::Plan(const Layout& layout, const Method& method, int64_t rows, int threads) {
  expands = !method.from_codes[0] || rows >= kBandsToExpand * method.band_rows;
  band_rows = expands ? method.band_rows : even_part(rows, method.band_rows, 1);

  const int64_t shared_inputs = kChunkCodeBytes * 8 / (kPanelOutputs * layout.bits);
  const int64_t most_inputs = expands            ? method.tile_inputs
                              : rows > band_rows ? shared_inputs
                                                 : layout.padded_k;
  chunk_inputs = even_part(layout.padded_k, most_inputs, method.turn);

  row_bytes = layout.padded_k / method.span * method.record_bytes;
  slab_rows = even_part(rows, kSlabBytes / row_bytes, band_rows);

  const int64_t products = layout.n * layout.k * std::min<int64_t>(rows, 1024);
  workers = std::clamp<int64_t>(products / kWorkerProducts, 1, threads);
  block_units = ceil_div(layout.panels, method.panels);
  const int64_t for_threads = slab_rows / ceil_div(workers * kUnitsPerWorker, block_units);
  block_rows = even_part(slab_rows, std::min<int64_t>(kMaxBlockRows, for_threads), band_rows);

  const int64_t unit_bytes = method.panels * layout.panel_code_bytes;
  const int64_t even_claim = ceil_div(block_units, workers);
  least_claim = rows > kStreamingRows ? 1 : std::min(ceil_div(kClaimBytes, unit_bytes), even_claim);
}

const Method& method_for(const Kernels& kernels, const Layout& layout, bool exact, int64_t rows) {
  // In a short row, the rounding errors of too few spans would not average out below 1e-2.
  if (exact || layout.k < 128) return kernels.exact[layout.bits - 1];
  const auto fits = [&](int span) {
    return layout.k >= 512 && layout.group % span == 0 && layout.padded_k % span == 0;
  };
  // This many outputs are a vocabulary, where rounding errors reach the logits undamped.
  const bool is_head = layout.n >= 32000;
  const auto& methods = rows <= kStreamingRows ? kernels.streaming : kernels.rounded;
  return methods[layout.bits - 1][fits(64) && !is_head ? 2 : fits(32) ? 1 : 0];
}

}  // namespace bitlathe::cpu
