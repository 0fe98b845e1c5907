// What the decoder's kernels share.
//
// A graph fixes their arguments and grids. All that changes from step to step lies in a table of
// words, which _decoder/table.py writes, and each kernel loops over as much work as that names.
// The arithmetic of a row never depends on the grid or on another row, and so neither do its bits.
#pragma once

#include "values.cuh"

using Word = long long;

struct Row {
  Word sequence;
  Word index;  // among its sequence's tokens, the past included
  Word position, token;
};

struct Rotation {
  const char* frequencies;
  Word type, count, scaling;  // the last has a float's bits
};

struct Sequence {
  Word first_row, tokens;
  const bool* mask;
  Word rotations;          // the word at which they start
  Word pages, page_count;  // likewise, as [list][page]
  const char *before, *replay;
  char *after, *log;
  Word replayed, logged;
};

// The rows follow it, and then the sequences.
struct Step {
  Word rows, sequences, outputs, logits;

  template <class T>
  DEVICE const T* at(Word word) const {
    return reinterpret_cast<const T*>(&rows + word);
  }
  DEVICE const Row& row(unsigned i) const { return reinterpret_cast<const Row*>(this + 1)[i]; }
  DEVICE const Sequence& sequence(Word i) const {
    return reinterpret_cast<const Sequence*>(&row(rows))[i];
  }
};

// Some columns of a float32 matrix.
struct Columns {
  float* data;
  unsigned pitch, width;

  DEVICE float* operator[](size_t row) const { return data + row * pitch; }
};

// One of the model's own small tensors, which may be absent.
struct Vector {
  const char* data;
  int type;

  DEVICE float at(size_t index, float absent = 0) const {
    return data ? load(type, data, index) : absent;
  }
};

enum Activation { kSilu, kGeluTanh, kSigmoid, kIdentity };

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEVICE float capped(float x, float cap) { return cap ? cap * tanhf(x / cap) : x; }

DEVICE float activate(int activation, float x) {
  if (activation == kSilu) return x * sigmoid(x);
  if (activation == kGeluTanh) return x * sigmoid(1.5957691216f * fmaf(0.044715f * x, x * x, x));
  return activation == kSigmoid ? sigmoid(x) : x;
}

// Every lane gets the result.
template <class T, class Join>
DEVICE T across_warp(T value, Join join) {
#pragma unroll
  for (int lanes = 16; lanes; lanes /= 2) {
    value = join(value, __shfl_xor_sync(0xffffffff, value, lanes));
  }
  return value;
}

DEVICE float warp_sum(float value) {
  return across_warp(value, [](float a, float b) { return a + b; });
}

DEVICE float warp_max(float value) {
  return across_warp(value, [](float a, float b) { return fmaxf(a, b); });
}

// Calls `work(outer, inner)` for each pair, on a whole block.
template <class Work>
DEVICE void for_each_unit(unsigned outer, unsigned inner, Work work) {
  for (unsigned unit = blockIdx.x; unit < outer * inner; unit += gridDim.x) {
    work(unit / inner, unit % inner);
  }
}

// Calls `work(row, column)` for each pair, on one thread.
template <class Work>
DEVICE void for_each_value(unsigned rows, unsigned width, Work work) {
  for_each_unit(rows, (width + blockDim.x - 1) / blockDim.x, [&](unsigned row, unsigned part) {
    const unsigned column = part * blockDim.x + threadIdx.x;
    if (column < width) work(row, column);
  });
}
