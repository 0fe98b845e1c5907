// Writes a weight as a row-major [N, K] matrix of kType. A block of four warps does one chunk of a
// panel. Each tile passes through shared memory, so that it is written in whole cache lines.
#include "specialised.cuh"

struct DequantizeArguments {
  char* out;  // aligned to 16 bytes
  Weight w;
};

extern "C" __global__ void __launch_bounds__(128) dequantize(const DequantizeArguments a) {
  extern __shared__ uint4 shared[];
  const Weight& w = a.w;
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32, size = size_of(kType);
  const unsigned chunk = blockIdx.x % chunks_of(w), tile = blockIdx.x / chunks_of(w) * 4 + warp;
  char* const values = reinterpret_cast<char*>(shared) + warp * 16 * 64 * size;

  unsigned words[8];
  load_words(kBits, codes_at(w, kBits, tile, chunk), lane, words);
#pragma unroll
  for (int start = 0; start < 64; start += span_length(kGroup)) {
    const float4 f = read_factors(format(), lane / 4, [&](int level) {
      return factors_at(w, format(), level, tile, 64 * chunk + start);
    });
#pragma unroll
    for (int step = start / 16; step < (start + span_length(kGroup)) / 16; ++step) {
#pragma unroll
      for (int down = 0; down < 2; ++down) {
        const auto value = [&](int i) {
          const Pair pair = find_pair(kBits, words, 4 * step + i / 2 * 2 + down);
          return fmaf(down ? f.y : f.x, level_of(w, format(), pair, i % 2), down ? f.w : f.z);
        };
        const unsigned at = staged(kType, lane / 4 + 8 * down, 16 * step + lane % 4 * 4);
        store_four(kType, values + at, {value(0), value(1), value(2), value(3)});
      }
    }
  }
  __syncwarp();

  const unsigned per_lane = 16 / size, lanes_per_row = 64 / per_lane;
  const unsigned column = lane % lanes_per_row * per_lane, first = 64 * chunk + column;
#pragma unroll
  for (unsigned start = 0; start < 16; start += 32 / lanes_per_row) {
    const unsigned row = start + lane / lanes_per_row;
    if (16 * tile + row >= w.n || first >= w.k) continue;
    const char* from = values + staged(kType, row, column);
    char* to = a.out + (size_t{16 * tile + row} * w.k + first) * size;
    if (w.k % per_lane == 0) {
      *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
    } else {
#pragma unroll 1
      for (unsigned i = 0; i < min(per_lane, w.k - first); ++i) {
        store(kType, to, i, load(kType, from, i));
      }
    }
  }
}
