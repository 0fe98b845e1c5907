#include "plan.h"

#include <algorithm>

namespace bitlathe::cpu {
namespace {

constexpr int64_t kScratchBytes = 7 << 20;
constexpr int64_t kInputsPerOutlier = 128;   // at the least, which bounds their cost
constexpr int64_t kBandsToUnpack = 3;        // fewer are faster unpacking for themselves
constexpr int64_t kTileCodeBytes = 8 << 10;  // per panel, where bands share packed codes
constexpr int64_t kTaskRows = 192;  // that repay unpacking a tile, and whose spans stay in L2
constexpr int64_t kTasksPerWorker = 4;
// Each claim starts with a wait for memory, so it should cover this much of a weight if it can.
constexpr int64_t kClaimBytes = 512 << 10;

// The rows choose only between methods with the same arithmetic. The outputs choose nothing, so a
// weight gives the same results alone and joined to others.
const Method& method_for(const Kernels& kernels, const Layout& layout, bool exact, int64_t rows) {
  const Table* table = layout.table;
  // In a short row, the rounding errors of too few spans would not average out below 1e-2.
  if (exact || layout.k < 128 || (table && !table->has_bytes)) {
    return kernels.exact[layout.bits - 1];
  }
  const auto fits = [&](int span) {
    return layout.k >= 512 && layout.group % span == 0 && layout.padded_k % span == 0;
  };
  const int longest = fits(64) ? 2 : fits(32) ? 1 : 0;
  const int codes = !table             ? layout.bits - 1
                    : table->is_narrow ? kNarrowTable
                    : layout.bits == 3 ? kTableOf3Bits
                                       : kTableOf4Bits;
  return (rows <= kStreamingRows ? kernels.streaming : kernels.rounded)[codes][longest];
}

}  // namespace

Plan::Plan(const Kernels& kernels, const Layout& layout, bool exact, int64_t rows, int threads)
    : method(&method_for(kernels, layout, exact, rows)) {
  const MatrixUnit* matrix = kernels.matrix_unit;
  if (matrix && method->rounds && rows >= matrix->least_rows) {
    const UnitKernels& for_span = matrix->by_span[method->span / 32];
    if (for_span.multiply) unit = &for_span;
  }

  const int64_t products = layout.n * layout.k * std::min<int64_t>(rows, 1024);
  workers = std::clamp<int64_t>(products / kThreadProducts, 1, threads);
  tasks_across = ceil_div(layout.panels, method->panels);
  const int64_t cuts = workers == 1 ? 1 : ceil_div(workers * kTasksPerWorker, tasks_across);
  const int64_t most_rows = std::min(kTaskRows, cuts == 1 ? kTaskRows : rows / cuts);

  const bool repays = std::min(rows, most_rows) >= kBandsToUnpack * method->band_rows;
  unpacks = unit || !method->from_codes[0] || (method->unpack && repays);
  band_rows = unit      ? matrix->band_rows
              : unpacks ? method->band_rows
                        : even_part(rows, method->band_rows, 1);
  task_rows = even_part(rows, most_rows, band_rows);

  // The exact method always unpacks, so its tiles are the same for any rows.
  const int64_t shared_inputs = kTileCodeBytes * 8 / (kPanelOutputs * layout.bits);
  const int64_t most_inputs = unpacks                 ? method->tile_inputs
                              : task_rows > band_rows ? shared_inputs
                                                      : layout.padded_k;
  tile_inputs = even_part(layout.padded_k, most_inputs, method->loop_inputs);
  row_bytes = layout.padded_k / method->span * method->span_bytes;
  most_outliers = method->rounds ? ceil_div(layout.k, kInputsPerOutlier) : 0;
}

Method::Multiply Plan::kernel_for(int rows) const {
  if (unit) return unit->multiply;
  const Method::Multiply from_unpacked = unpacks ? method->from_unpacked[rows - 1] : nullptr;
  return from_unpacked ? from_unpacked : method->from_codes[rows - 1];
}

int64_t rows_at_once(const Plan& plan, int64_t rows) {
  return even_part(rows, kScratchBytes / scratch_bytes_of_row(plan), plan.band_rows);
}

int64_t scratch_bytes_of_row(const Plan& plan) {
  return plan.row_bytes + plan.most_outliers * sizeof(Outlier) + sizeof(int64_t) + sizeof(float);
}

int64_t task_cost(const Layout& layout, const Plan& plan) {
  return plan.method->panels * layout.panel_code_bytes * plan.task_rows;
}

int64_t least_claim(int64_t total, int threads) {
  // The more threads there are, the likelier it is that one of them is slow.
  const int64_t least_turns = std::clamp(threads / 4, 1, 4);
  // Claims of one size, so that a small product ends on every thread at once.
  return ceil_div(total, threads * std::max(least_turns, ceil_div(total, threads * kClaimBytes)));
}

int64_t even_part(int64_t total, int64_t limit, int64_t step) {
  const int64_t steps = ceil_div(total, step);
  return ceil_div(steps, ceil_div(steps, std::max<int64_t>(1, limit / step))) * step;
}

}  // namespace bitlathe::cpu
