// Up to four of the decoder's projections, whose weights have one format.
#include "blocks.cuh"
#include "fused.cuh"

extern "C" __global__ void __launch_bounds__(32 * kMaxWarps, 1) project(const ProjectArguments a) {
  run_block<fused::compute_block>(a, 8 * kRowTiles);
}
