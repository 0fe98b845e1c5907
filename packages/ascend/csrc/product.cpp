#include "product.h"

#include <array>
#include <stdexcept>

namespace bitlathe::ascend {
namespace {

struct Dimension {
  int64_t size, a, b, out;  // its size, and its stride in each tensor
};

// The stride of the dimension that is `depth` from the innermost, once broadcast to `size`.
int64_t stride(const View& view, size_t depth, int64_t size) {
  if (depth >= view.sizes.size()) return 0;
  const size_t d = view.sizes.size() - 1 - depth;
  if (view.sizes[d] == 1) return 0;
  if (view.sizes[d] != size) throw std::invalid_argument("mul: the shapes do not broadcast");
  return view.strides.at(d);
}

bool continues(const Dimension& inner, const Dimension& outer) {
  return outer.a == inner.a * inner.size && outer.b == inner.b * inner.size &&
         outer.out == inner.out * inner.size;
}

}  // namespace

void lay_out(Product& product, const View& a, const View& b, const View& out) {
  const size_t rank = out.sizes.size();
  if (rank > kMaxDims || a.sizes.size() > rank || b.sizes.size() > rank) {
    throw std::invalid_argument("mul: too many dimensions");
  }

  // Ordered by the output's strides, so that neighbouring threads write neighbouring elements.
  std::array<Dimension, kMaxDims> dims{};
  int used = 0;
  for (size_t depth = 0; depth < rank; ++depth) {
    const int64_t size = out.sizes[rank - 1 - depth];
    const Dimension next{size, stride(a, depth, size), stride(b, depth, size),
                         stride(out, depth, size)};
    if (size == 1) continue;
    int place = used++;
    for (; place > 0 && dims[place - 1].out > next.out; --place) dims[place] = dims[place - 1];
    dims[place] = next;
  }
  if (used == 0) dims[used++] = {1, 0, 0, 0};

  int last = 0;
  for (int d = 1; d < used; ++d) {
    if (continues(dims[last], dims[d])) {
      dims[last].size *= dims[d].size;
    } else {
      dims[++last] = dims[d];
    }
  }

  product.dims = last + 1;
  product.count = 1;
  for (int d = 0; d <= last; ++d) {
    product.count *= dims[d].size;
    product.sizes[d] = dims[d].size;
    product.a.strides[d] = dims[d].a;
    product.b.strides[d] = dims[d].b;
    product.out.strides[d] = dims[d].out;
  }
}

}  // namespace bitlathe::ascend
