// Decides how one multiplication is cut up, for the caches and for the threads.
//
//          activations: inputs ->                        weight: inputs ->
//         +------+------+------+------+                 +-------------+-------------+
//   rows  | span | span | span | span | band    outputs |    tile     |    tile     | 1-4 panels
//    |    +------+------+------+------+            |    +-------------+-------------+
//    v    | span | span | span | span | band       v    |    tile     |    tile     | 1-4 panels
//         +------+------+------+------+                 +-------------+-------------+
//
//   panel  16 outputs, as layout.h stores them
//   span   16 to 64 activations of a row, which are rounded with one scale
//   band   the rows whose sums a kernel holds in registers
//   tile   the panels and inputs that a kernel takes in one call, and that stay in L1 for all bands
//   task   some bands times one row of tiles: the least that a thread takes
#pragma once

#include "kernels.h"

namespace bitlathe::cpu {

// Less work than this, in multiply-adds, is not worth a thread.
constexpr int64_t kThreadProducts = 32 << 10;

// None of this changes a result: see Method.
struct Plan {
  Plan(const Kernels& kernels, const Layout& layout, bool exact, int64_t rows, int threads);

  // The kernel for a band of that many rows.
  Method::Multiply kernel_for(int rows) const;

  const Method* method;
  const UnitKernels* unit = nullptr;  // if a matrix unit multiplies
  bool unpacks;                       // whether each tile is unpacked once for all bands
  int64_t tile_inputs;
  int64_t row_bytes;      // of prepared activations
  int64_t most_outliers;  // of a row
  int64_t band_rows, task_rows;
  int64_t tasks_across;  // the outputs
  int64_t workers;
};

// How many of the rows to multiply at a time, so that their scratch memory stays bounded.
int64_t rows_at_once(const Plan& plan, int64_t rows);

int64_t scratch_bytes_of_row(const Plan& plan);

// In bytes of weight, times the rows that use them.
int64_t task_cost(const Layout& layout, const Plan& plan);

// The least that a thread claims at a time, of tasks that cost `total`.
int64_t least_claim(int64_t total, int threads);

// The size of equal parts of `total`, each a multiple of `step` and, if it can be, at most `limit`.
int64_t even_part(int64_t total, int64_t limit, int64_t step);

}  // namespace bitlathe::cpu
