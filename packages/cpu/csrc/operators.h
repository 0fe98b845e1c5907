// The operators, on contiguous arrays whose sizes the caller has checked.
#pragma once

#include "kernels.h"
#include "pack.h"
#include "threads.h"

namespace bitlathe::cpu {

// All that stays the same from one call to the next.
struct Operator {
  const Kernels& kernels;
  Threads threads;
  Layout layout;
  Dtype dtype;  // of the activations, the bias and the result
};

struct LinearArguments {
  const std::byte* x;
  int64_t rows;
  const std::byte* weight;
  const std::byte* bias;  // or null
  std::byte* out;
};

void linear(const Operator& op, bool exact, const LinearArguments& arguments);

// Dequantizes `count` rows: those at `indices`, or the first if that is null.
// Throws std::out_of_range for an index that the weight lacks.
void dequantize(const Operator& op, const std::byte* weight, const int64_t* indices, int64_t count,
                std::byte* out);

// Rounds [N, K] values, whose columns have that importance. The scales and offsets come in as those
// of min-max rounding, and leave as the best that were found. The codes are only written.
void quantize(const Operator& op, const float* values, const float* importance,
              const Stored& weight);

}  // namespace bitlathe::cpu
