// Turns the tensors of a product into the few dimensions that its kernel walks.
#pragma once

#include <vector>

#include "launch.h"

namespace bitlathe::ascend {

struct View {
  std::vector<int64_t> sizes, strides;  // outermost first, and empty for a number
};

// Fills in the count, sizes and strides. Throws unless `a` and `b` broadcast to `out`.
void lay_out(Product& product, const View& a, const View& b, const View& out);

}  // namespace bitlathe::ascend
