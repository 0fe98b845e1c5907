// The decoder's products with a row-major weight of kScaleType, as of a router, an adapter or a
// head. A block has 8 rows and 16 outputs. A warp takes 4 of those, and a lane 4 of every 128
// columns.
#include "blocks.cuh"
#include "settings.h"

namespace floats {

constexpr unsigned kRows = 8, kOutputs = 16, kPerWarp = 4, kThreads = 32 * kOutputs / kPerWarp;

// With zeros in place of those past the `count` that are left.
DEVICE float4 up_to_four(int type, const char* from, unsigned count) {
  if (count >= 4 && reinterpret_cast<size_t>(from) % (4 * size_of(type)) == 0) {
    return load_four(type, from);
  }
  const auto at = [&](unsigned i) { return i < count ? load(type, from, i) : 0; };
  return {at(0), at(1), at(2), at(3)};
}

DEVICE void compute_block(const LinearArguments& a, unsigned first_row, unsigned output_block) {
  extern __shared__ uint4 shared[];
  const unsigned lane = threadIdx.x % 32, own = threadIdx.x / 32 * kPerWarp, k = a.w.k;
  const unsigned first = output_block * kOutputs, rows = min(a.rows - first_row, kRows);
  float sums[kRows][kPerWarp] = {};
  for (unsigned column = 4 * lane; column < k; column += 128) {
    float4 w[kPerWarp];
#pragma unroll
    for (unsigned i = 0; i < kPerWarp; ++i) {
      const size_t at = size_t{min(first + own + i, a.w.n - 1)} * k + column;
      w[i] = up_to_four(kScaleType, a.w.data + at * size_of(kScaleType), k - column);
    }
#pragma unroll
    for (unsigned row = 0; row < kRows; ++row) {
      if (row >= rows) break;
      const size_t at = size_t{first_row + row} * a.x_pitch + column;
      const float4 x = up_to_four(kFloat32, a.x + 4 * at, k - column);
#pragma unroll
      for (unsigned i = 0; i < kPerWarp; ++i) {
        float& sum = sums[row][i];
        sum = fmaf(x.w, w[i].w, fmaf(x.z, w[i].z, fmaf(x.y, w[i].y, fmaf(x.x, w[i].x, sum))));
      }
    }
  }

  // [row][output][lane], padded against bank conflicts
  float* const parts = reinterpret_cast<float*>(shared);
#pragma unroll
  for (unsigned i = 0; i < kRows * kPerWarp; ++i) {
    const unsigned row = i / kPerWarp, output = i % kPerWarp;
    parts[(row * kOutputs + own + output) * 33 + lane] = sums[row][output];
  }
  __syncthreads();
  const unsigned row = threadIdx.x / kOutputs, output = first + threadIdx.x % kOutputs;
  if (row >= rows || output >= a.w.n) return;
  float sum = 0;
  for (unsigned i = 0; i < 32; ++i) sum += parts[threadIdx.x * 33 + i];
  store_product(a, kFloat32, first_row + row, output, sum);
}

}  // namespace floats

extern "C" __global__ void __launch_bounds__(floats::kThreads)
    project_floats(const ProjectArguments a) {
  run_block<floats::compute_block>(a, floats::kRows);
}

extern "C" __global__ void __launch_bounds__(floats::kThreads)
    routed_floats(const RoutedArguments a) {
  run_block<floats::compute_block>(a);
}
