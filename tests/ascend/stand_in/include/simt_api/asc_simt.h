// Ascend's SIMT dialect on the host shim, as far as the kernels use it.
#pragma once

#include <math.h>

#include "simt.h"

#define __global__ inline
#define __aicore__

#define threadIdx (::simt::self().index)
#define blockIdx (::simt::self().block_index)
#define blockDim (::simt::self().block_size)
#define gridDim (::simt::self().grid_size)

// Huawei documents a sum by halves. The sanitizers would make this most of a test's time.
__attribute__((no_sanitize("address", "undefined"))) inline float asc_reduce_add(
    float value, simt::Site site = {}) {
  const std::byte* slots = simt::exchange(value, simt::kAllLanes, site).slots;
  float sums[32];
  for (int lane = 0; lane < 32; ++lane) {
    __builtin_memcpy(&sums[lane], slots + lane * simt::kMaxExchangeBytes, sizeof(float));
  }
  for (int half = 16; half; half /= 2) {
    for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

namespace stand_in {

// bisheng.py turns a kernel's `__launch_bounds__` into a call of this.
inline void check_launch_bounds(unsigned threads) {
  if (threads > 2048) simt::fail("launch bounds of more than 2048 threads");
  if (blockDim.x > threads) simt::fail("more threads than the kernel's launch bounds");
}

}  // namespace stand_in
