// Multiplies a [3, 3 * 2^30] tensor by a column, at every 2^31st element. test_mul.py puts the
// shipped source in place of the comment below.
#include <sys/mman.h>

#include "simt_api/asc_simt.h"

static unsigned grid_size;
#undef gridDim
#define gridDim (simt::Dim3{grid_size, 1, 1})

// mul.asc

using namespace bitlathe::ascend;

static void wide(float* results) {
  constexpr int64_t kColumns = 3L << 30, kCount = 3 * kColumns, kStep = 1L << 31;
  const float column[] = {1, 2, 3};
  Product p = {kCount, {kColumns, 3}, 2, kFloat32, {}, {}, {}};
  p.a.strides[0] = p.out.strides[0] = p.b.strides[1] = 1;
  p.a.strides[1] = p.out.strides[1] = kColumns;

  for (const bool vectors : {false, true}) {
    void* mapping = mmap(nullptr, kCount * sizeof(float), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) simt::fail("no address space");
    auto* values = static_cast<float*>(mapping);
    auto* a = static_cast<uint8_t*>(mapping);
    auto* b = reinterpret_cast<const uint8_t*>(column);
    for (int i = 0; i < 5; ++i) values[i * kStep] = 10 + i;
    grid_size = vectors ? kStep / Vector<float>::kSize : kStep;
    vectors ? mul_vectors_kernel<float, uint64_t>(a, b, values, p)
            : mul_kernel<uint64_t>(a, b, a, p);
    for (int i = 0; i < 5; ++i) *results++ = values[i * kStep];
    munmap(mapping, kCount * sizeof(float));
  }
}
SIMT_KERNEL("wide", wide);
