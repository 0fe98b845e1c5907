// One product of each of the decoder's chosen experts.
#include "blocks.cuh"
#include "fused.cuh"

extern "C" __global__ void __launch_bounds__(32 * kMaxWarps, 1) routed(const RoutedArguments a) {
  run_block<fused::compute_block>(a);
}
