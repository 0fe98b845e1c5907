// The CUDA built-ins that the kernels use, on the host shim.
#pragma once

#include <bit>
#include <cmath>

#include "simt.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

#define threadIdx (simt::self().index)
#define blockIdx (simt::self().block_index)
#define blockDim (simt::self().block_size)
#define gridDim (simt::self().grid_size)

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline int __float2int_rn(float value) {
  return value == value ? std::fmin(std::fmax(std::rint(double{value}), -0x1p31), 0x1p31 - 1) : 0;
}
inline void sincospif(float half_turns, float* sine, float* cosine) {
  *sine = std::sin(M_PI * half_turns), *cosine = std::cos(M_PI * half_turns);
}
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

inline void __syncthreads(simt::Site site = {}) { simt::barrier(site); }
inline void __syncwarp(simt::Site site = {}) { simt::subgroup_barrier(simt::kAllLanes, site); }
inline unsigned __shfl_sync(unsigned mask, unsigned value, int lane, simt::Site site = {}) {
  return simt::shuffle(value, lane, mask, site);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes, simt::Site site = {}) {
  return simt::shuffle(value, simt::self().lane ^ lanes, mask, site);
}

inline size_t __cvta_generic_to_shared(const char* address) {
  return address - static_cast<const char*>(simt::shared_memory());
}
