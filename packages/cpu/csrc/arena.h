// Scratch memory that outlives a call, so that a generation step allocates nothing.
#pragma once

#include <memory>
#include <vector>

#include "layout.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace bitlathe::cpu {

class Arena {
 public:
  // Gives back, at its end, all that was taken during its life. Scopes nest.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), taken_(arena.taken_) { ++arena.scopes_; }
    Scope(const Scope&) = delete;

    ~Scope() {
      arena_.taken_ = taken_;
      if (--arena_.scopes_ == 0 && arena_.lines_ * kLineBytes > kKeptBytes) arena_ = {};
    }

   private:
    Arena& arena_;
    size_t taken_;
  };

  static Arena& of_this_thread() {
    thread_local Arena arena;
    return arena;
  }

  // Room for `count` values, aligned to a line and not initialised. Throws std::bad_alloc.
  template <class T>
  T* take(int64_t count) {
    static_assert(std::is_trivially_destructible_v<T>);
    const int64_t lines = ceil_div(count * sizeof(T), kLineBytes);
    if (taken_ == buffers_.size()) buffers_.emplace_back();
    Buffer& buffer = buffers_[taken_++];
    if (buffer.lines < lines) {
      buffer.memory.reset(new Line[lines]);
      prefer_huge_pages(buffer.memory.get(), lines * kLineBytes);
      lines_ += lines - std::exchange(buffer.lines, lines);
    }
    return reinterpret_cast<T*>(buffer.memory.get());
  }

 private:
  // Enough for a batch's step, and too little for a long prompt.
  static constexpr int64_t kKeptBytes = 32 << 20;

  struct alignas(kLineBytes) Line {
    std::byte bytes[kLineBytes];
  };

  struct Buffer {
    std::unique_ptr<Line[]> memory;
    int64_t lines = 0;
  };

  // A prompt's buffers are new in each step, and small pages would cost a fault every 4 KiB.
  static void prefer_huge_pages([[maybe_unused]] Line* buffer, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t kHuge = 2 << 20;
    const auto address = reinterpret_cast<uintptr_t>(buffer);
    const uintptr_t begin = (address + kHuge - 1) & -kHuge, end = (address + bytes) & -kHuge;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  }

  std::vector<Buffer> buffers_;
  size_t taken_ = 0;
  int scopes_ = 0;
  int64_t lines_ = 0;
};

}  // namespace bitlathe::cpu
