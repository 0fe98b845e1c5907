// Scratch memory that outlives a call, so that a generation step allocates nothing.
#pragma once

#include <memory>
#include <vector>

#include "layout.h"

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

  std::vector<Buffer> buffers_;
  size_t taken_ = 0;
  int scopes_ = 0;
  int64_t lines_ = 0;
};

}  // namespace bitlathe::cpu
