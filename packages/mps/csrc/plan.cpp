#include "plan.h"

#include <algorithm>
#include <stdexcept>

namespace bitlathe::mps {
namespace {

constexpr int64_t kSpan = 16;

// None of these has been tuned on a GPU. The first is about where MLX changes kernels.
constexpr int64_t kMaxVectorRows = 12;
constexpr int64_t kMaxPassRows = 4;  // a thread holds 8 sums for each
constexpr int64_t kVectorThreads = 64, kTeamOutputs = 4;
constexpr int64_t kTiledThreads = 128;
constexpr int64_t kThreadsToFillCore = 512;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

void check_range(const char* name, int64_t value, int64_t largest) {
  if (value >= 1 && value <= largest) return;
  throw std::invalid_argument(std::string(name) + " is " + std::to_string(value) +
                              "; the Metal kernels take 1 to " + std::to_string(largest));
}

std::string type(const char* name, Dtype dtype) {
  const char* spelling = dtype == Dtype::float32    ? "float"
                         : dtype == Dtype::bfloat16 ? "bfloat"
                                                    : "half";
  return std::string("using ") + name + " = " + spelling + ";\n";
}

std::string constant(const char* name, int64_t value) {
  return std::string("static constant constexpr uint ") + name + " = " + std::to_string(value) +
         ";\n";
}

Launch common(const Weight& weight, Dtype dtype, int64_t rows) {
  Launch launch{};
  launch.prelude = "#include <metal_stdlib>\nusing namespace metal;\n" + type("Value", dtype) +
                   type("Scale", weight.scale_dtype) + constant("kBits", weight.bits) +
                   constant("kLastSpanIsShort", weight.k % kSpan != 0);
  launch.sizes = {rows, weight.n, weight.k, weight.group_spans, weight.groups, 0};
  return launch;
}

// How many lanes share a row of the weight, as a power of two. A whole SIMD-group reads the longest
// stretches, but leaves lanes idle at the end of a short row: at K = 576, 28 of every 64.
int64_t team_log2(const Weight& weight, int64_t passes, int cores) {
  const auto slots = [&](int64_t log2) { return ceil_div(weight.spans, 1 << log2) << log2; };
  const int64_t teams = ceil_div(weight.n, kTeamOutputs) * passes;
  int64_t best = 5;
  for (const int64_t log2 : {4, 3}) {
    const bool fills_gpu = teams >= (kThreadsToFillCore * cores) >> log2;
    const bool takes_one_turn = weight.spans <= 1 << log2;
    if ((fills_gpu || takes_one_turn) && 8 * slots(log2) < 7 * slots(best)) best = log2;
  }
  return best;
}

Launch plan_vector(const Weight& weight, Dtype dtype, int64_t rows, int cores) {
  const int64_t passes = ceil_div(rows, kMaxPassRows), log2 = team_log2(weight, passes, cores);
  Launch launch = common(weight, dtype, rows);
  launch.name = "vector";
  launch.shader = "vector.metal";
  launch.prelude += constant("kThreads", kVectorThreads) + constant("kOutputs", kTeamOutputs) +
                    constant("kRows", ceil_div(rows, passes));
  launch.sizes.back() = log2;
  // Passes over the same outputs are neighbours in the grid, so that the later hit the cache.
  launch.threads = {kVectorThreads, passes,
                    ceil_div(weight.n, (kVectorThreads >> log2) * kTeamOutputs)};
  launch.group_size = {kVectorThreads, 1, 1};
  return launch;
}

// 16-bit tiles take half the threadgroup memory, and cost one rounding of the weight. Wider scales
// may stand for weights that float16 cannot hold.
Dtype tile_dtype(const Weight& weight, Dtype dtype, bool exact) {
  const bool may_overflow = dtype == Dtype::float16 && weight.scale_dtype != Dtype::float16;
  return exact || may_overflow ? Dtype::float32 : dtype;
}

Launch plan_tiled(const Weight& weight, Dtype dtype, int64_t rows, bool exact, int cores) {
  const auto fills_gpu = [&](int64_t tile_rows, int64_t tile_outputs) {
    return ceil_div(rows, tile_rows) * ceil_div(weight.n, tile_outputs) >=
           kThreadsToFillCore / kTiledThreads * cores;
  };
  // Larger tiles load less for each product, as long as every core still gets some.
  const int64_t tile_rows = rows > 16 && fills_gpu(32, 32) ? 32 : 16;
  const int64_t tile_outputs = tile_rows == 32 && fills_gpu(32, 64) ? 64 : 32;
  Launch launch = common(weight, dtype, rows);
  launch.name = "tiled " + std::to_string(tile_rows) + "x" + std::to_string(tile_outputs);
  launch.shader = "tiled.metal";
  launch.prelude += type("Tile", tile_dtype(weight, dtype, exact)) +
                    constant("kThreads", kTiledThreads) + constant("kOutputs", tile_outputs) +
                    constant("kRows", tile_rows);
  launch.threads = {kTiledThreads, ceil_div(rows, tile_rows), ceil_div(weight.n, tile_outputs)};
  launch.group_size = {kTiledThreads, 1, 1};
  return launch;
}

}  // namespace

Weight::Weight(int64_t n, int64_t k, int bits, int64_t group_length, Dtype scale_dtype)
    : n(n), k(k), bits(bits), scale_dtype(scale_dtype) {
  check_range("N", n, kMaxSize);
  check_range("K", k, kMaxSize);
  check_range("the number of bits", bits, 8);
  check_range("the length of a group", group_length, k);
  if (group_length < k && group_length % kSpan) {
    throw std::invalid_argument("the length of a group is " + std::to_string(group_length) +
                                "; the Metal kernels take multiples of 16");
  }
  spans = ceil_div(k, kSpan);
  group_spans = ceil_div(group_length, kSpan);
  groups = ceil_div(k, group_length);
}

Launch plan_linear(const Weight& weight, Dtype dtype, int64_t rows, bool exact, int cores) {
  check_range("the number of rows", rows, kMaxSize);
  check_range("the number of cores", cores, kMaxSize);
  return rows <= kMaxVectorRows ? plan_vector(weight, dtype, rows, cores)
                                : plan_tiled(weight, dtype, rows, exact, cores);
}

Launch plan_dequantize(const Weight& weight, Dtype dtype, int64_t rows) {
  check_range("the number of rows", rows, kMaxSize);
  constexpr int64_t kSpans = 32, kRows = 4;
  Launch launch = common(weight, dtype, rows);
  launch.name = "dequantize";
  launch.shader = "dequantize.metal";
  launch.threads = {ceil_div(weight.spans, kSpans) * kSpans, ceil_div(rows, kRows) * kRows, 1};
  launch.group_size = {kSpans, kRows, 1};
  return launch;
}

}  // namespace bitlathe::mps
