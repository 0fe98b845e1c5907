#include "peaks.h"

namespace bitlathe::cpu {

void read_lines(const Threads& threads, const std::byte* buffer, int64_t bytes, int streams) {
  constexpr int64_t kAhead = 32;
  if (streams < 1) throw std::invalid_argument("streams must be positive");
  const int64_t lines = bytes / kLineBytes / streams;
  threads.share(lines / kAhead, threads.count(), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin * kAhead; line < end * kAhead; ++line) {
      for (int64_t first = 0; first < streams * lines; first += lines) {
        __builtin_prefetch(buffer + (first + std::min(line + kAhead, lines)) * kLineBytes);
        [[maybe_unused]] const std::byte byte =
            static_cast<const volatile std::byte*>(buffer)[(first + line) * kLineBytes];
      }
    }
  });
}

int64_t spin_dots(const Threads& threads, const Kernels& kernels) {
  std::atomic<int64_t> total{0};
  threads.share(256 * threads.count(), threads.count(), [&](int64_t begin, int64_t end) {
    total += kernels.spin_dots((end - begin) << 15);
  });
  return total;
}

}  // namespace bitlathe::cpu
