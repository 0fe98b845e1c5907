// What tells one stand-in library from another. The rest is compiled once for all of them.
#pragma once

#include <cstddef>

struct Identity {
  int backend;
  int devices;
  int minor_version;
};
extern const Identity kIdentity;

// OpenCL memory. Every library but afopencl has versions that do nothing.
namespace device_memory {
void* lend(void* bytes, size_t size);               // A new buffer with a copy of the bytes.
void read(void* buffer, void* bytes, size_t size);  // Waits for the queue.
void release(void* buffer);
}  // namespace device_memory
