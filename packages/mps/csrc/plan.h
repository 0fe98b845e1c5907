// Turns the description of a call into a launch: which shader, specialised how, on what grid.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace bitlathe::mps {

// The shaders count rows, outputs and inputs in 32 bits, and round them up to whole tiles.
inline constexpr int64_t kMaxSize = int64_t{1} << 30;

enum class Dtype { float32, bfloat16, float16 };

struct Weight {
  Weight(int64_t n, int64_t k, int bits, int64_t group_length, Dtype scale_dtype);

  int64_t n, k;
  int bits;
  Dtype scale_dtype;
  int64_t spans;        // in a row; a span is 16 codes, and never crosses a group's end
  int64_t group_spans;  // in a full group
  int64_t groups;
};

struct Launch {
  std::string name;     // for `explain`
  std::string shader;   // its file in _device/
  std::string prelude;  // the types and constants that specialise it
  // `Sizes` in weight.metal, but for `has_bias`, which only the call itself knows.
  std::array<int64_t, 6> sizes;
  std::array<int64_t, 3> threads;  // in all, which is what torch takes
  std::array<int64_t, 3> group_size;
};

Launch plan_linear(const Weight& weight, Dtype dtype, int64_t rows, bool exact, int cores);

// For `rows` rows of the weight, whether they are all of them or are looked up.
Launch plan_dequantize(const Weight& weight, Dtype dtype, int64_t rows);

}  // namespace bitlathe::mps
