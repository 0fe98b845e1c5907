// Bare loops that show what this machine can do at best, for `bitlathe bench` to time.
#pragma once

#include "kernels.h"
#include "threads.h"

namespace bitlathe::cpu {

// Touches every cache line of a buffer, each thread reading `streams` places at once.
void read_lines(const Threads& threads, const std::byte* buffer, int64_t bytes, int streams);

// Runs dot products on all threads, and returns how many multiply-adds they were.
int64_t spin_dots(const Threads& threads, const Kernels& kernels);

}  // namespace bitlathe::cpu
