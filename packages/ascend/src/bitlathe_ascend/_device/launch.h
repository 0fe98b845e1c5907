// What the kernel library offers to the Python module. Each function queues one kernel and returns.
//
// A kernel may take pointers, and plain structs of numbers, so addresses and shapes stay apart.
#pragma once

#include <cstdint>

namespace bitlathe::ascend {

enum Dtype : int32_t {
  kFloat32,
  kFloat16,
  kBfloat16,
  kBool,
  kUint8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
};

struct Queue {
  void* stream;
  uint32_t cores;  // A vector core runs one block at a time, so more blocks only add overhead.
};

// A thread decodes this many codes at once. A chunk is whole bytes, and lies within one group.
constexpr int kChunk = 16;

struct WeightShape {
  int64_t n;
  uint32_t k, row_bytes, groups, chunks_per_group;
  int32_t bits, scale_dtype;
};

// In the stored format.
struct Weight {
  const uint8_t *codes, *scales, *offsets;
  WeightShape shape;
};

struct Linear {
  Weight weight;
  int32_t dtype;
  int64_t rows;
  const void *x, *bias;  // The bias may be null.
  void* out;
};

// Row i of `out` is row `indices[i]` of the weight or, if `indices` is null, row `first + i`.
struct Dequantize {
  Weight weight;
  int32_t dtype;
  const int64_t* indices;
  int64_t first, count;
  void* out;
};

constexpr int kMaxDims = 8;  // as in CANN's own operators

// One tensor or number of a product.
struct Factor {
  int64_t strides[kMaxDims];  // in elements, and 0 where it is broadcast
  int32_t dtype;
  int32_t is_number;
  int32_t is_rounded;  // whether it is cast to the product's dtype first
  float real;
  int64_t integer;
};

struct Product {
  int64_t count;
  int64_t sizes[kMaxDims];  // innermost first
  int32_t dims;             // at least 1
  int32_t dtype;            // `out` may have another of the same kind, float or integer
  Factor a, b, out;
};

struct Mul {
  const uint8_t *a, *b;
  uint8_t* out;
  Product product;
};

}  // namespace bitlathe::ascend

extern "C" {
void bitlathe_linear(const bitlathe::ascend::Queue&, const bitlathe::ascend::Linear&);
void bitlathe_dequantize(const bitlathe::ascend::Queue&, const bitlathe::ascend::Dequantize&);
void bitlathe_mul(const bitlathe::ascend::Queue&, const bitlathe::ascend::Mul&);
}
