#pragma once

#include "simt.h"

namespace simt {

struct Launch {
  Dim3 grid, block;
  unsigned subgroup_size, shared_bytes;
  unsigned backwards;  // whether the last block, subgroup and lane go first
};

// Runs `body` once in every thread of the launch.
void run(const Launch& launch, const std::function<void()>& body);

}  // namespace simt
