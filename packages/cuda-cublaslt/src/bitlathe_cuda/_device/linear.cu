// out = x @ w.T + bias, for one weight.
#include "fused.cuh"

extern "C" __global__ void __launch_bounds__(32 * kMaxWarps, 1) linear(const LinearArguments a) {
  fused::compute_block(a, blockIdx.x % a.row_blocks * 8 * kRowTiles, blockIdx.x / a.row_blocks);
}
