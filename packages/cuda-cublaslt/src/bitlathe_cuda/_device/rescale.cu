// out = alpha * row_scales * column_scales * sums + bias, where cuBLASLt cannot do that itself.
#include "values.cuh"

struct RescaleArguments {
  const char* sums;
  const float* row_scales;  // each of these three may be null
  const float* column_scales;
  const char* bias;
  char* out;
  unsigned m, n;
  unsigned row_step, column_step;  // 0 where one scale serves all
  int sum_type, bias_type, type;
  float alpha;
};

// A thread stays in one column. The grid is a whole number of rows of blocks.
extern "C" __global__ void rescale(const RescaleArguments a) {
  const unsigned blocks_per_row = (a.n + blockDim.x - 1) / blockDim.x;
  const unsigned column = blockIdx.x % blocks_per_row * blockDim.x + threadIdx.x;
  if (column >= a.n) return;
  const float column_scale = a.column_scales ? a.column_scales[column * a.column_step] : 1;
  const float bias = a.bias ? load(a.bias_type, a.bias, column) : 0;
  for (unsigned row = blockIdx.x / blocks_per_row; row < a.m; row += gridDim.x / blocks_per_row) {
    const float row_scale = a.row_scales ? a.row_scales[row * a.row_step] : 1;
    const size_t i = size_t{row} * a.n + column;
    const float scaled = load(a.sum_type, a.sums, i) * row_scale * column_scale;
    store(a.type, a.out, i, fmaf(scaled, a.alpha, bias));
  }
}
