#include "layout.h"

#include <bit>
#include <stdexcept>

namespace bitlathe::cpu {

static_assert(std::endian::native == std::endian::little);

Layout::Layout(int64_t n, int64_t k, int bits, int64_t group_length, Dtype factor_dtype)
    : n(n), k(k), bits(bits), factor_dtype(factor_dtype) {
  constexpr int64_t kMaxWeights = int64_t{1} << 48;  // so that no size below can overflow
  if (n < 1 || k < 1 || n > kMaxWeights / k) {
    throw std::invalid_argument("a weight needs from 1 to 2**48 values");
  }
  if (bits < 1 || bits > 8) throw std::invalid_argument("bits must be from 1 to 8");
  if (group_length < k && (group_length < 16 || group_length % 16 != 0)) {
    throw std::invalid_argument("a group must be a positive multiple of 16, or a whole row");
  }
  panels = ceil_div(n, kPanelOutputs);
  padded_k = ceil_div(k, kBlockInputs) * kBlockInputs;
  group = group_length < k ? group_length : padded_k;
  panel_code_bytes = padded_k / kBlockInputs * bits * kLineBytes;
  group_factor_bytes = 2 * kPanelOutputs * size_of(factor_dtype);
  panel_factor_bytes = ceil_div(padded_k, group) * group_factor_bytes;
  factors_at = panels * panel_code_bytes;
  bytes = factors_at + panels * panel_factor_bytes;
}

}  // namespace bitlathe::cpu
