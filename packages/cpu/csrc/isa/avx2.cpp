#include "avx2.h"

namespace bitlathe::cpu {

extern constinit const Kernels kAvx2 = kernels_for<Avx2>();

}  // namespace bitlathe::cpu
