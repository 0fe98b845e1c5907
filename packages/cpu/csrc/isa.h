// The instruction sets that this build has kernels for.
#pragma once

#include <span>
#include <string_view>

#include "kernels.h"

namespace bitlathe::cpu {

struct InstructionSet {
  const char* name;
  const Kernels& kernels;
  bool supported;  // by this processor and its operating system
};

// Slowest first.
std::span<const InstructionSet> instruction_sets();

// Throws std::invalid_argument unless this processor can run them.
const Kernels& kernels_named(std::string_view name);

}  // namespace bitlathe::cpu
