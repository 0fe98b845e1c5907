// Serves program.py's launches on stdin and stdout. A number is 64 bits, and a blob is its size and
// then its bytes.
//
// A request has the name, the Launch, the buffers (misalignment, blob), the pointers that lie in
// buffers (buffer, place, buffer, offset), and the arguments (blob, pointers (place, buffer)). The
// reply has each buffer as a blob, which is empty if the kernel left it alone.
#include <sanitizer/asan_interface.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "scheduler.h"

extern "C" const char* __asan_default_options() {
  return "detect_leaks=0:detect_stack_use_after_return=0:redzone=256:quarantine_size_mb=16";
}

namespace simt {
namespace {

using Blob = std::vector<std::byte>;

struct Entry {
  std::size_t arity;
  std::function<void(const detail::Argument*)> body;
};

std::map<std::string, Entry>& kernels() {
  static std::map<std::string, Entry> table;
  return table;
}

void receive(void* to, std::size_t size) {
  if (size && std::fread(to, size, 1, stdin) != 1) std::_Exit(0);
}

std::uint64_t receive_number() {
  std::uint64_t number;
  receive(&number, sizeof number);
  return number;
}

Blob receive_blob() {
  Blob blob(receive_number());
  receive(blob.data(), blob.size());
  return blob;
}

// An allocation that ends where its tensor does, so that the sanitizer sees any overrun.
class Buffer {
 public:
  Buffer() : misalignment_(receive_number()), before_(receive_blob()) {
    void* base;
    if (posix_memalign(&base, 256, misalignment_ + before_.size())) fail("out of memory");
    base_.reset(static_cast<std::byte*>(base));
    std::memcpy(data(), before_.data(), before_.size());
    __asan_poison_memory_region(base, misalignment_);
  }

  std::byte* data() const { return base_.get() + misalignment_; }

  void set_pointer(std::size_t place, const std::byte* address) {
    std::memcpy(data() + place, &address, sizeof address);
    std::memcpy(&before_[place], &address, sizeof address);
  }

  void reply(std::FILE* to) const {
    const bool changed = std::memcmp(data(), before_.data(), before_.size());
    const std::uint64_t size = changed ? before_.size() : 0;
    std::fwrite(&size, sizeof size, 1, to);
    std::fwrite(data(), 1, size, to);
  }

 private:
  std::size_t misalignment_;
  Blob before_;
  std::unique_ptr<std::byte, decltype([](void* base) { std::free(base); })> base_;
};

void serve(std::FILE* replies) {
  const Blob name = receive_blob();
  Launch launch;
  receive(&launch, sizeof launch);
  std::vector<Buffer> buffers(receive_number());
  for (auto pointers = receive_number(); pointers; --pointers) {
    std::uint64_t numbers[4];
    receive(numbers, sizeof numbers);
    const auto [holder, place, target, offset] = numbers;
    buffers[holder].set_pointer(place, buffers[target].data() + offset);
  }
  std::vector<Blob> blobs(receive_number());
  std::vector<detail::Argument> arguments;
  for (Blob& blob : blobs) {
    blob = receive_blob();
    for (auto pointers = receive_number(); pointers; --pointers) {
      std::byte* place = &blob[receive_number()];  // it holds an offset into the buffer
      std::uintptr_t address;
      std::memcpy(&address, place, sizeof address);
      address += reinterpret_cast<std::uintptr_t>(buffers[receive_number()].data());
      std::memcpy(place, &address, sizeof address);
    }
    arguments.push_back({blob.data(), blob.size()});
  }

  const auto found = kernels().find({reinterpret_cast<const char*>(name.data()), name.size()});
  if (found == kernels().end()) fail("no kernel has that name");
  if (found->second.arity != arguments.size()) fail("the wrong number of arguments");
  run(launch, [&] { found->second.body(arguments.data()); });

  for (const Buffer& buffer : buffers) buffer.reply(replies);
  std::fputc('.', replies);
  std::fflush(replies);
}

}  // namespace

void detail::add_kernel(const char* name, std::size_t arity,
                        std::function<void(const Argument*)> body) {
  kernels()[name] = {arity, std::move(body)};
}

}  // namespace simt

int main() {
  std::FILE* replies = fdopen(dup(STDOUT_FILENO), "wb");
  dup2(STDERR_FILENO, STDOUT_FILENO);  // so that a kernel may print
  for (;;) simt::serve(replies);
}
