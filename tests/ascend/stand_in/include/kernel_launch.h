// What `kernel<<<blocks, threads, bytes, stream>>>(...)` becomes. Like the real compiler, the
// stand-in compiles a source twice: for the device, where this registers the kernel with the shim,
// and for the host, where it hands the launch to the stand-in ACL.
#pragma once

#include <cstdint>
#include <type_traits>

#include "simt.h"

namespace stand_in {

struct Argument {
  const void* bytes;
  uint32_t size, is_pointer;
};

struct Launch {
  const char *kernel, *program;
  uint64_t program_size;
  uint32_t blocks, threads, shared_bytes, count;
  const Argument* arguments;
};

extern "C" void stand_in_launch(const Launch* launch, void* stream);
extern "C" const char stand_in_program[], stand_in_program_end[];

template <auto Kernel>
const char* name() {
  return __PRETTY_FUNCTION__;
}

template <class... Parameters>
struct Launcher {
  static_assert((std::is_trivial_v<Parameters> && ...), "a kernel takes pointers and plain data");

  void operator()([[maybe_unused]] Parameters... values) {
#ifdef STAND_IN_HOST
    const Argument arguments[] = {{&values, sizeof values, std::is_pointer_v<Parameters>}...};
    launch.program = stand_in_program;
    launch.program_size = stand_in_program_end - stand_in_program;
    launch.count = sizeof...(values);
    launch.arguments = arguments;
    stand_in_launch(&launch, stream);
#endif
  }

  Launch launch;
  void* stream;
};

template <class... Parameters>
Launcher<Parameters...> launcher_for(void (*)(Parameters...));

#ifndef STAND_IN_HOST
template <auto Kernel>
inline const bool registered = simt::add_kernel(name<Kernel>(), Kernel);
#endif

template <auto Kernel>
auto launch(uint32_t blocks, uint32_t threads, uint32_t shared_bytes, void* stream) {
#ifndef STAND_IN_HOST
  (void)registered<Kernel>;
#endif
  return decltype(launcher_for(Kernel)){
      {name<Kernel>(), nullptr, 0, blocks, threads, shared_bytes, 0, nullptr}, stream};
}

}  // namespace stand_in
