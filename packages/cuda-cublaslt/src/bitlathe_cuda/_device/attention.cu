// Attention over pages of kType, whose layout bitlathe_core.decoder.KeysValues gives.
//
// `remember` writes the step's keys and values. A row's pages are then dealt out to kSplits splits,
// so that one long sequence can fill the GPU. `attend` gives each split its own softmax, and
// `merge` joins them. A prompt's rows go the same way as a single token.
#include "settings.h"
#include "step.cuh"

namespace paged {

constexpr unsigned kPage = 64, kSplits = 16;
constexpr unsigned kHeads = 4;  // of queries that a block takes at once, with a warp for each
constexpr unsigned kThreads = 32 * kHeads, kKeySlices = kThreads / (kPage / 4);

struct Layer {
  size_t offset;
  unsigned list, heads, head_dim, window;

  DEVICE unsigned width() const { return (head_dim + 15) / 16 * 16; }
  DEVICE unsigned side_bytes() const { return kPage * width() * size_of(kType); }
};

// One head's part of a page.
struct Head {
  char *keys, *values;
  float* scales;
};

DEVICE Head head_at(const Step& step, const Sequence& sequence, const Layer& layer, unsigned page,
                    unsigned head) {
  const size_t side = layer.side_bytes();
  char* const start = step.at<char*>(sequence.pages)[layer.list * sequence.page_count + page] +
                      layer.offset + head * (2 * side + 8 * kPage);
  return {start, start + side, reinterpret_cast<float*>(start + 2 * side)};
}

// The positions that a row sees, its own the last.
struct Seen {
  DEVICE Seen(const Row& row, const Layer& layer)
      : last(row.index), first(last + 1 - min(last + 1, layer.window)) {}
  DEVICE bool has(unsigned position) const { return first <= position && position <= last; }
  DEVICE unsigned splits() const { return min(last / kPage - first / kPage + 1, kSplits); }

  const unsigned last, first;
};

// `peak` has the bits of a vector's largest magnitude, or of a NaN in it.
DEVICE float scale_for(unsigned peak) {
  const float size = __uint_as_float(peak);
  if (kType == kInt8) return size / 127;
  const bool is_unfit =
      (size < 0x1p-6f && size > 0x1p-100f) || (size > 0x1p15f && peak < 0x7f800000);
  return kType == kFloat16 && is_unfit ? __uint_as_float(min((peak >> 23) + 1, 254u) << 23) : 1;
}

// sums[i][j] += a[i] * b[j]
DEVICE void add_outer(float (&sums)[kHeads][4], float4 a, float4 b) {
  const float left[4] = {a.x, a.y, a.z, a.w}, right[4] = {b.x, b.y, b.z, b.w};
#pragma unroll
  for (int i = 0; i < 16; ++i)
    sums[i / 4][i % 4] = fmaf(left[i / 4], right[i % 4], sums[i / 4][i % 4]);
}

struct Shared {
  float4 sums[kHeads][kThreads];  // of each thread
  float weights[kPage][kHeads];
  float fades[kHeads];

  // [head_dim][kHeads]
  DEVICE float* queries() { return reinterpret_cast<float*>(this + 1); }

  DEVICE void share(const float (&own)[kHeads][4]) {
#pragma unroll
    for (unsigned h = 0; h < kHeads; ++h) {
      sums[h][threadIdx.x] = {own[h][0], own[h][1], own[h][2], own[h][3]};
    }
    __syncthreads();
  }

  // Of a value that `slices` threads had a part of, when a slice is `length` values.
  DEVICE float total(unsigned head, unsigned index, unsigned slices, unsigned length) const {
    const float* parts = &sums[head][0].x + index;
    float sum = 0;
    for (unsigned slice = 0; slice < slices; ++slice) sum += parts[slice * length];
    return sum;
  }
};

DEVICE float4 four_at(const float* from) { return *reinterpret_cast<const float4*>(from); }

}  // namespace paged

struct RememberArguments {
  const Step* step;
  Columns keys, values;
  paged::Layer layer;
};

// A block is one warp.
extern "C" __global__ void remember(const RememberArguments a) {
  using namespace paged;
  const unsigned dim = a.layer.head_dim;
  for_each_unit(a.step->rows, 2 * a.layer.heads, [&](unsigned row, unsigned unit) {
    const Row& own = a.step->row(row);
    const unsigned is_value = unit % 2, slot = own.index % kPage;
    const float* x = (is_value ? a.values[row] : a.keys[row]) + unit / 2 * dim;
    unsigned peak = 0;
    for (unsigned i = threadIdx.x; i < dim; i += 32)
      peak = max(peak, __float_as_uint(x[i]) << 1 >> 1);
    const float scale =
        scale_for(across_warp(peak, [](unsigned p, unsigned q) { return max(p, q); }));

    const Head head =
        head_at(*a.step, a.step->sequence(own.sequence), a.layer, own.index / kPage, unit / 2);
    if (threadIdx.x == 0) head.scales[is_value * kPage + slot] = scale;
    for (unsigned i = threadIdx.x; i < dim; i += 32) {
      const unsigned at = is_value ? slot * a.layer.width() + i : i * kPage + slot;
      store(kType, is_value ? head.values : head.keys, at, x[i] / scale);
    }
  });
}

struct AttendArguments {
  const Step* step;
  Columns queries, out;
  Vector sinks;
  float* partials;  // [row][head][split][its sums, its top score, its sum of weights]
  paged::Layer layer;
  unsigned first_row, most_rows;  // of this launch
  float scale, cap;

  DEVICE unsigned rows() const {
    return step->rows > first_row ? min(unsigned(step->rows) - first_row, most_rows) : 0;
  }
  DEVICE unsigned heads() const { return queries.width / layer.head_dim; }
  DEVICE float* partial(unsigned row, unsigned head, unsigned split) const {
    return partials +
           ((size_t{row} * heads() + head) * paged::kSplits + split) * (layer.head_dim + 2);
  }
};

namespace paged {

// Leaves each thread's part of the products of four keys in `shared`.
DEVICE void multiply_keys(const Head& head, unsigned dim, Shared& shared) {
  const unsigned slot = threadIdx.x % (kPage / 4) * 4;
  float dots[kHeads][4] = {};
#pragma unroll 8
  for (unsigned i = threadIdx.x / (kPage / 4); i < dim; i += kKeySlices) {
    const float4 keys = load_four(kType, head.keys + (i * kPage + slot) * size_of(kType));
    add_outer(dots, four_at(shared.queries() + i * kHeads), keys);
  }
  shared.share(dots);
}

// A warp's running softmax, for one head.
struct Softmax {
  float top, total;

  // Turns a page's products into weights, and says how much those of earlier pages fade.
  template <class Sees>
  DEVICE void add_page(const AttendArguments& a, const Head& head, Sees sees, Shared& shared) {
    const unsigned lane = threadIdx.x % 32, own = threadIdx.x / 32;
    float scores[2], weights[2];
#pragma unroll
    for (unsigned i = 0, slot = lane; i < 2; ++i, slot += 32) {
      const float score = shared.total(own, slot, kKeySlices, kPage) * head.scales[slot] * a.scale;
      scores[i] = sees(slot) ? capped(score, a.cap) : minus_infinity();
    }
    const float next = fmaxf(top, warp_max(fmaxf(scores[0], scores[1])));
    const float base = next == minus_infinity() ? 0 : next, fade = expf(top - base);
#pragma unroll
    for (unsigned i = 0, slot = lane; i < 2; ++i, slot += 32) {
      weights[i] = expf(scores[i] - base);
      shared.weights[slot][own] = weights[i] * head.scales[kPage + slot];
    }
    top = next, total = fmaf(total, fade, warp_sum(weights[0] + weights[1]));
    if (lane == 0) shared.fades[own] = fade;
    __syncthreads();
  }
};

// A thread has four columns, of every so many of the values. Those that are not seen hold anything.
template <class Sees>
DEVICE void add_values(const Head& head, unsigned width, Sees sees, const Shared& shared,
                       float (&sums)[kHeads][4]) {
  const unsigned across = width / 4, slices = kThreads / across, column = threadIdx.x % across * 4;
  if (threadIdx.x >= slices * across) return;
#pragma unroll
  for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] *= shared.fades[i / 4];
#pragma unroll 8
  for (unsigned slot = threadIdx.x / across; slot < kPage; slot += slices) {
    const float4 values = load_four(kType, head.values + (slot * width + column) * size_of(kType));
    if (sees(slot)) add_outer(sums, four_at(shared.weights[slot]), values);
  }
}

// For `count` heads of queries from `first` on, which share a head of the cache.
DEVICE void attend_split(const AttendArguments& a, unsigned row, unsigned split, unsigned first,
                         unsigned count, Shared& shared) {
  const Row& own = a.step->row(a.first_row + row);
  const Sequence& sequence = a.step->sequence(own.sequence);
  const Seen seen(own, a.layer);
  if (split >= seen.splits()) return;
  const unsigned dim = a.layer.head_dim, width = a.layer.width();
  const float* queries = a.queries[a.first_row + row] + first * dim;
  for (unsigned i = threadIdx.x; i < kHeads * dim; i += kThreads) {
    shared.queries()[i % dim * kHeads + i / dim] = i < count * dim ? queries[i] : 0;
  }
  __syncthreads();

  Softmax softmax{minus_infinity(), 0};
  float sums[kHeads][4] = {};
  for (unsigned page = seen.first / kPage + split; page <= seen.last / kPage; page += kSplits) {
    const Head head =
        head_at(*a.step, sequence, a.layer, page, first / (a.heads() / a.layer.heads));
    const auto sees = [&, mask = sequence.mask](unsigned slot) {
      return seen.has(page * kPage + slot) && (!mask || mask[page * kPage + slot]);
    };
    multiply_keys(head, dim, shared);
    softmax.add_page(a, head, sees, shared);
    add_values(head, width, sees, shared, sums);
  }

  shared.share(sums);
  if (const unsigned lane = threadIdx.x % 32, head = threadIdx.x / 32; head < count) {
    float* const out = a.partial(row, first + head, split);
    for (unsigned i = lane; i < dim; i += 32)
      out[i] = shared.total(head, i, 4 * kThreads / width, width);
    if (lane == 0) out[dim] = softmax.top, out[dim + 1] = softmax.total;
  }
}

}  // namespace paged

extern "C" __global__ void __launch_bounds__(paged::kThreads, 4) attend(const AttendArguments a) {
  using namespace paged;
  extern __shared__ uint4 shared[];
  const unsigned sharing = a.heads() / a.layer.heads, parts = (sharing + kHeads - 1) / kHeads;
  const unsigned per_row = a.layer.heads * parts;
  for_each_unit(kSplits, a.rows() * per_row, [&](unsigned split, unsigned unit) {
    const unsigned head = unit % per_row / parts, done = unit % parts * kHeads;
    attend_split(a, unit / per_row, split, head * sharing + done, min(sharing - done, kHeads),
                 *reinterpret_cast<Shared*>(shared));
  });
}

extern "C" __global__ void merge(const AttendArguments a) {
  const unsigned dim = a.layer.head_dim;
  for_each_value(a.rows(), a.out.width, [&](unsigned row, unsigned column) {
    const unsigned splits = paged::Seen(a.step->row(a.first_row + row), a.layer).splits();
    const unsigned head = column / dim;
    const float sink = a.sinks.at(head, minus_infinity());
    float top = sink;
    for (unsigned split = 0; split < splits; ++split)
      top = fmaxf(top, a.partial(row, head, split)[dim]);
    if (top == minus_infinity()) top = 0;
    float sum = 0, total = expf(sink - top);
    for (unsigned split = 0; split < splits; ++split) {
      const float* partial = a.partial(row, head, split);
      const float share = expf(partial[dim] - top);
      sum = fmaf(share, partial[column % dim], sum), total = fmaf(share, partial[dim + 1], total);
    }
    a.out[a.first_row + row][column] = total == 0 ? 0 : sum / total;
  });
}
