#include "avx512.h"

#include "../kernels/table.h"

namespace bitlathe::cpu {

extern constinit const Kernels kAvx512 = kernels_for<Avx512>();

}  // namespace bitlathe::cpu
