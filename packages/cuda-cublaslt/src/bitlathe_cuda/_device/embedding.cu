// Looks up rows of a weight, with a thread for each value. One build serves every width and type.
#include "layout.cuh"

struct EmbeddingArguments {
  const long long* indices;
  char* out;
  Weight w;
  unsigned long long count;
  Format format;
  int type;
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
    store(a.type, a.out, i, value_at(w, a.format, static_cast<unsigned>(index), i % w.k));
  }
}
