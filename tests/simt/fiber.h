// A stack of its own and a way to switch to it, with AddressSanitizer kept informed.
#pragma once

#include <sanitizer/common_interface_defs.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#if defined(__x86_64__) && defined(__ELF__)
// swapcontext makes a system call each time, which would be most of a launch's cost.
#define SIMT_OWN_SWITCH
extern "C" void simt_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl simt_switch
simt_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#else
#include <ucontext.h>
#endif

namespace simt {

class Fiber {
 public:
  // The fiber of the caller's own stack.
  Fiber() = default;

  // `entry` calls `entered` first, and never returns.
  explicit Fiber(void (*entry)()) : stack_(new std::byte[kStackBytes]) {
    bottom_ = stack_.get();
    size_ = kStackBytes;
#ifdef SIMT_OWN_SWITCH
    auto* top = reinterpret_cast<void**>(stack_.get() + kStackBytes);
    top[-1] = nullptr;  // the return address of `entry`
    top[-2] = reinterpret_cast<void*>(entry);
    context_ = top - 8;  // below six saved registers
#else
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack_.get();
    context_.uc_stack.ss_size = kStackBytes;
    makecontext(&context_, entry, 0);
#endif
  }

  static void entered(Fiber& from) {
    __sanitizer_finish_switch_fiber(nullptr, &from.bottom_, &from.size_);
  }

  void switch_to(Fiber& next) {
    void* fake_stack = nullptr;
    __sanitizer_start_switch_fiber(&fake_stack, next.bottom_, next.size_);
#ifdef SIMT_OWN_SWITCH
    simt_switch(&context_, next.context_);
#else
    swapcontext(&context_, &next.context_);
#endif
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
  }

 private:
  static constexpr std::size_t kStackBytes = 256 << 10;
  std::unique_ptr<std::byte[]> stack_;
  const void* bottom_ = nullptr;
  std::size_t size_ = 0;
#ifdef SIMT_OWN_SWITCH
  void* context_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace simt
