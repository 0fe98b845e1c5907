// Rows ends[e - 1] to ends[e] of x go through expert e. The host never learns the ends, so it
// launches as many row blocks as any routing could need, and those that are left over return.
#include "fused.cuh"

struct ExpertsArguments {
  // The addresses travel with the launch, so that a captured graph needs no table in memory.
  const char* weights[256];
  const int* ends;
  LinearArguments linear;  // without the weight's address
  unsigned first, count;   // the experts of this launch
};

// Wrong ends cannot lead outside x.
DEVICE unsigned clamp_end(int end, unsigned start, unsigned rows) {
  return end < static_cast<int>(start) ? start : min(static_cast<unsigned>(end), rows);
}

extern "C" __global__ void __launch_bounds__(32 * kMaxWarps, 1) experts(const ExpertsArguments a) {
  const unsigned block_rows = 8 * kRowTiles;
  unsigned block = blockIdx.x % a.linear.row_blocks, expert = 0, end = 0;
  unsigned start = a.first ? clamp_end(a.ends[a.first - 1], 0, a.linear.rows) : 0;
#pragma unroll 1
  for (; expert < a.count; ++expert, start = end) {
    end = clamp_end(a.ends[a.first + expert], start, a.linear.rows);
    const unsigned blocks = (end - start + block_rows - 1) / block_rows;
    if (block < blocks) break;
    block -= blocks;
  }
  if (expert == a.count) return;

  LinearArguments own = a.linear;
  own.w.data = a.weights[expert];
  own.rows = end;
  fused::compute_block(own, start + block * block_rows, blockIdx.x / a.linear.row_blocks);
}
