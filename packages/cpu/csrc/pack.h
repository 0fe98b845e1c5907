// Moves a weight between the stored format and the layout of layout.h.
#pragma once

#include "layout.h"
#include "threads.h"

namespace bitlathe::cpu {

// Contiguous tensors in the stored format.
struct Stored {
  std::byte* codes;
  std::byte* scales;
  std::byte* offsets;
};

void pack(const Layout& layout, const Stored& from, std::byte* weight, const Threads& threads);
void unpack(const Layout& layout, const std::byte* weight, const Stored& to,
            const Threads& threads);

}  // namespace bitlathe::cpu
