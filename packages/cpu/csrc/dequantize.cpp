#include "operators.h"

namespace bitlathe::cpu {

void dequantize(const Operator& op, const std::byte* weight, const int64_t* indices, int64_t count,
                std::byte* out) {
  const Layout& layout = op.layout;
  const auto kernel = op.kernels.dequantize_row[layout.bits - 1];
  // Checked at the point of use, as another thread may be writing to the indices.
  std::atomic<bool> outside{false};
  op.threads.share(count, op.threads.worth(count * layout.k), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = indices ? indices[i] : i;
      if (row < 0 || row >= layout.n) return outside.store(true);
      kernel(layout, weight, row, op.dtype, out + i * layout.k * size_of(op.dtype));
    }
  });
  if (outside) throw std::out_of_range("an index is outside the weight's rows");
}

}  // namespace bitlathe::cpu
