// Looks up rows of a weight, with a thread for each value. One build serves every width and type.
#include "layout.cuh"

struct EmbeddingArguments {
  const long long* indices;
  char* out;
  Weight w;
  unsigned long long count;
  int bits, type, scale_type, group;
};

extern "C" __global__ void embedding(const EmbeddingArguments a) {
  const Weight& w = a.w;
  const size_t threads = size_t{gridDim.x} * blockDim.x;
  for (size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < a.count * w.k; i += threads) {
    const unsigned long long index = a.indices[i / w.k];
    if (index >= w.n) {  // a replayed graph brings indices that the host never saw
      store(a.type, a.out, i, __uint_as_float(0x7fc00000));
      continue;
    }
    const unsigned row = static_cast<unsigned>(index), column = i % w.k, down = row / 8 % 2;
    const unsigned lane = row % 8 * 4 + column / 4 % 4;
    const char* tile = codes_at(w, a.bits, row / 16, column / 64);
    const Pair pair = find_pair(a.bits, reinterpret_cast<const unsigned*>(tile) + lane * a.bits,
                                column / 16 % 4 * 4 + (column & 2) + down);
    const char* factors = factors_at(w, a.scale_type, row / 16, column / a.group);
    const float scale = load(a.scale_type, factors, row % 8 * 4 + down);
    const float offset = load(a.scale_type, factors, row % 8 * 4 + 2 + down);
    store(a.type, a.out, i, fmaf(scale, code_of(a.bits, pair, column % 2), offset));
  }
}
