#include "layout.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>
#include <vector>

namespace bitlathe::cpu {
namespace {

// Of a table's bytes: their root mean square error, over the median size of an entry. NF4's is
// 0.3%.
constexpr double kMostByteError = 0.005;

bool is_evenly_spaced(std::span<const float> table) {
  const float step = table[1] - table[0];
  for (size_t i = 0; i < table.size(); ++i) {
    if (table[i] != table[0] + double{step} * i) return false;
  }
  return true;
}

// Whether a table's entries are small multiples of one step, as FP4's are. If so, it stores them.
bool store_narrow(std::span<const float> values, Table& table) {
  const float peak = std::max(-std::ranges::min(values), std::ranges::max(values));
  for (int top = 1; top < 16; ++top) {
    const double step = peak / top;
    const auto is_multiple = [&](float value) { return value == step * std::rint(value / step); };
    if (!std::isnormal(peak / top) || !std::ranges::all_of(values, is_multiple)) continue;
    table.of_bytes = {peak / top, -16 * (peak / top)};
    for (int i = 0; i < kLineBytes; ++i) {
      table.bytes[i] = static_cast<uint8_t>(std::rint(values[i % values.size()] / step) + 16);
    }
    return table.has_bytes = true;
  }
  return false;
}

// Rounds a table to the multiples of the step that suits it best.
void round_to_bytes(std::span<const float> values, Table& table) {
  std::vector<float> sizes;
  for (const float value : values) sizes.push_back(std::abs(value));
  std::ranges::sort(sizes);
  double least = INFINITY, best = 0;
  for (int eighths = 127 * 8; eighths > 63 * 8; --eighths) {
    const double step = sizes.back() * 8.0 / eighths;
    double squares = 0;
    for (const float value : values) squares += std::pow(value - step * std::rint(value / step), 2);
    if (squares < least) least = squares, best = step;
  }
  const auto step = static_cast<float>(best);
  table.has_bytes = std::isnormal(step) &&
                    std::sqrt(least / values.size()) <= kMostByteError * sizes[sizes.size() / 2];
  if (!table.has_bytes) return;
  table.of_bytes = {step, -128 * step};
  for (int i = 0; i < kLineBytes; ++i) {
    table.bytes[i] = static_cast<uint8_t>(std::rint(values[i % values.size()] / best) + 128);
  }
}

}  // namespace

static_assert(std::endian::native == std::endian::little);

Layout::Layout(int64_t n, int64_t k, int bits, int64_t group_length, Dtype factor_dtype,
               const Encoding& encoding)
    : n(n), k(k), bits(bits), factor_dtype(factor_dtype) {
  constexpr int64_t kMaxWeights = int64_t{1} << 48;  // so that no size below can overflow
  if (n < 1 || k < 1 || n > kMaxWeights / k) {
    throw std::invalid_argument("a weight needs from 1 to 2**48 values");
  }
  if (bits < 1 || bits > 8) throw std::invalid_argument("bits must be from 1 to 8");
  if (group_length < k && (group_length < 16 || group_length % 16 != 0)) {
    throw std::invalid_argument("a group must be a positive multiple of 16, or a whole row");
  }
  const std::span<const float> values = encoding.table;
  if (!values.empty() && (values.size() != size_t{1} << bits ||
                          !std::ranges::all_of(values, [](float v) { return std::isfinite(v); }))) {
    throw std::invalid_argument("a table needs a finite value for each code");
  }
  const bool has_two_levels = encoding.block_groups > 0;
  has_offsets = encoding.zero < 0;
  is_plain = values.empty() && has_offsets && !has_two_levels;
  affine = {1, has_offsets ? 0.0f : static_cast<float>(-encoding.zero)};
  if (!values.empty() && is_evenly_spaced(values)) {
    affine = {values[1] - values[0], values[0] + affine.base};
  } else if (!values.empty()) {
    const auto made = std::make_shared<Table>();
    std::ranges::copy(values, made->floats);
    made->is_narrow = bits == 4 && store_narrow(values, *made);
    if (!made->is_narrow && (bits == 3 || bits == 4)) round_to_bytes(values, *made);
    made->of_bytes.base += affine.base;
    table = (owned_table_ = made).get();
  }

  panels = ceil_div(n, kPanelOutputs);
  padded_k = ceil_div(k, kBlockInputs) * kBlockInputs;
  group = group_length < k ? group_length : padded_k;
  const int64_t groups = ceil_div(padded_k, group), columns = (1 + has_offsets) * kPanelOutputs;
  run_groups = has_two_levels ? std::min(encoding.block_groups, groups) : groups;
  panel_code_bytes = padded_k / kBlockInputs * bits * kLineBytes;
  shared_factor_bytes = has_two_levels ? columns * size_of(factor_dtype) : 0;
  group_factor_bytes = has_two_levels ? columns : columns * size_of(factor_dtype);
  panel_factor_bytes =
      ceil_div(groups, run_groups) * shared_factor_bytes + groups * group_factor_bytes;
  factors_at = panels * panel_code_bytes;
  bytes = factors_at + panels * panel_factor_bytes;
}

}  // namespace bitlathe::cpu
