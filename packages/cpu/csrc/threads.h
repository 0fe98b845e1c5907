// Runs loops on the host's thread pool, which is torch's. Nothing here starts a thread.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <stdexcept>

namespace bitlathe::cpu {

// The signatures are those of torch_parallel_for and torch_get_num_threads, which return 0 if well.
struct Threads {
  using Body = void (*)(int64_t begin, int64_t end, void* context);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Body body, void* context);
  int32_t (*get_count)(uint32_t* count);

  int count() const {
    uint32_t count = 1;
    if (get_count(&count) != 0) throw std::runtime_error("torch_get_num_threads failed");
    return static_cast<int>(count);
  }

  // Covers [0, units) with calls of body(begin, end), which must not throw, on up to `workers`
  // threads. Each claims a shrinking share of what is left: the early claims are long streams
  // through memory, and the late ones even out a slow or late thread. All but the last have at
  // least `least` units.
  template <class Work>
  void share(int64_t units, int64_t workers, Work body, int64_t least = 1) const {
    workers = std::min(workers, units);
    if (workers <= 1) return body(int64_t{0}, units);
    std::atomic<int64_t> next{0};
    auto work = [&] {
      for (int64_t begin = next.load(); begin < units;) {
        const int64_t end =
            std::min(units, begin + std::max(least, (units - begin) / (2 * workers)));
        if (!next.compare_exchange_weak(begin, end)) continue;
        body(begin, end);
        begin = next.load();
      }
    };
    const Body call = [](int64_t, int64_t, void* it) { (*static_cast<decltype(work)*>(it))(); };
    if (parallel_for(0, workers, 1, call, &work) != 0) {
      throw std::runtime_error("torch_parallel_for failed");
    }
  }

  // How many threads a simple pass over `values` values is worth.
  int64_t worth(int64_t values) const { return std::min<int64_t>(count(), values / 8192); }
};

}  // namespace bitlathe::cpu
