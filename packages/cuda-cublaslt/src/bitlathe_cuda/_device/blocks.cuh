// Gives each block of the decoder's products its weight, its rows and its outputs. There are blocks
// for as many rows as the graph could bring, and those that are left over return.
#pragma once

#include "product.cuh"
#include "routing.cuh"

using Compute = void (*)(const LinearArguments&, unsigned first_row, unsigned output_block);

struct ProjectArguments {
  const long long* rows;
  LinearArguments parts[4];
  unsigned starts[4];  // each part's first block
};

struct RoutedArguments {
  const Task* tasks;  // `row_blocks` of them
  const Expert* experts;
  LinearArguments linear;
};

template <Compute compute>
DEVICE void run_block(const ProjectArguments& a, unsigned block_rows) {
  unsigned part = 0;
#pragma unroll
  for (int i = 1; i < 4; ++i) part += blockIdx.x >= a.starts[i];
  LinearArguments own = a.parts[part];
  own.rows = *a.rows;
  const unsigned block = blockIdx.x - a.starts[part],
                 first_row = block % own.row_blocks * block_rows;
  if (first_row < own.rows) compute(own, first_row, block / own.row_blocks);
}

template <Compute compute>
DEVICE void run_block(const RoutedArguments& a) {
  const Task task = a.tasks[blockIdx.x % a.linear.row_blocks];
  if (!task.end) return;
  LinearArguments own = a.linear;
  own.w.data = a.experts[task.expert].data;
  own.rows = task.end;
  if (own.bias) own.bias += size_t{task.expert} * own.w.n * size_of(own.bias_type);
  compute(own, task.first_row, blockIdx.x / own.row_blocks);
}
