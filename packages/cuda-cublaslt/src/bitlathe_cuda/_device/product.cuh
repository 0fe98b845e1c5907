// out = factor * (x @ w.T + bias), or out gains that.
#pragma once

#include "layout.cuh"

struct LinearArguments {
  const char* x;  // each row is aligned to 16 bytes
  const char* bias;
  char* out;
  Weight w;
  unsigned rows, x_pitch, out_pitch, warp_bytes, row_blocks;
  int bias_type, adds;
  float factor;
};

DEVICE void store_product(const LinearArguments& a, int type, unsigned row, unsigned output,
                          float sum) {
  const size_t at = size_t{row} * a.out_pitch + output;
  if (a.bias) sum += load(a.bias_type, a.bias, output);
  store(type, a.out, at, fmaf(a.factor, sum, a.adds ? load(type, a.out, at) : 0));
}
