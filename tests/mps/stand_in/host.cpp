// Metal's built-ins on the host shim, and one kernel that runs any compiled shader. Shaders are
// libraries, because a program for each of the several hundred would take too long to build.
#include "host.h"

#include <dlfcn.h>

#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "simt.h"

// Instrumenting the matrix product's own locals would double the time of the tests.
#define UNCHECKED [[gnu::no_sanitize_address, gnu::no_sanitize("undefined")]]

namespace {

constexpr unsigned kMaxThreads = 1024, kMaxThreadgroupBytes = 32 << 10;

// For each thread, a hash of its matrix operations. Those of a SIMD-group must agree.
std::uint64_t trails[kMaxThreads];
std::map<int, std::vector<std::byte>> arrays;

simt::Site at(int line) { return {"the shader", line}; }

void check_trails(int line) {
  const std::uint64_t mine = trails[simt::self().flat_index];
  if (simt::shuffle(mine, 0, simt::kAllLanes, at(line)) != mine) {
    simt::fail("the lanes of a SIMD-group differ in their matrix operations");
  }
}

void barrier(bool whole_threadgroup, bool orders_threadgroup_memory, int line) {
  if (!orders_threadgroup_memory) simt::fail("only barriers with mem_threadgroup are emulated");
  check_trails(line);  // which also waits for the SIMD-group
  if (whole_threadgroup) simt::barrier(at(line));
}

float shuffle_xor(float value, unsigned mask, int line) {
  return simt::shuffle(value, simt::self().lane ^ mask, simt::kAllLanes, at(line));
}

UNCHECKED bool leads(const void* address, int line) {
  const simt::Thread& self = simt::self();
  std::uint64_t& trail = trails[self.flat_index];
  trail = (trail + reinterpret_cast<std::uintptr_t>(address) + line) * 0x9e3779b97f4a7c15;
  return self.lane == 0;
}

UNCHECKED void multiply_accumulate(float* d, const float* a, const float* b, const float* c,
                                   int line) {
  if (!leads(nullptr, line)) return;
  float result[64];
  for (int i = 0; i < 64; ++i) {
    result[i] = c[i];
    for (int k = 0; k < 8; ++k) result[i] += a[i / 8 * 8 + k] * b[k * 8 + i % 8];
  }
  std::memcpy(d, result, sizeof result);
}

void* threadgroup_array(unsigned long bytes, int line) {
  const auto [array, is_new] = arrays.try_emplace(line, bytes, std::byte{0xff});
  if (is_new) {
    std::size_t total = 0;
    for (const auto& [_, other] : arrays) total += other.size();
    if (total > kMaxThreadgroupBytes) simt::fail("more than 32 KB of threadgroup memory");
  }
  return array->second.data();
}

unsigned short to_bfloat(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

constexpr Host kHost{barrier,           shuffle_xor, leads, multiply_accumulate,
                     threadgroup_array, to_bfloat};

Entry* load(const char* path, const char* name) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) simt::fail(dlerror());
  *static_cast<const Host**>(dlsym(library, "host")) = &kHost;
  return reinterpret_cast<Entry*>(dlsym(library, name));
}

void dispatch(const char* path, const char* name, std::array<void*, 31> buffers, Uint3 threads) {
  static Entry* entry;
  const simt::Thread& self = simt::self();
  // The shim fills its own shared memory with ones when a block starts.
  if (auto& is_first = *static_cast<unsigned char*>(simt::shared_memory())) {
    is_first = 0;
    entry = load(path, name);
    arrays.clear();
  }
#ifdef __SSE__
  _mm_setcsr(_mm_getcsr() | 0x8040);  // Metal may flush subnormal floats to zero, so do it
#endif
  const simt::Dim3 index = self.index, block = self.block_index, size = self.block_size;
  const Uint3 in_grid{block.x * size.x + index.x, block.y * size.y + index.y,
                      block.z * size.z + index.z};
  // torch dispatches threads, not threadgroups, so those at the far edges may be cut short.
  if (in_grid.x >= threads.x || in_grid.y >= threads.y || in_grid.z >= threads.z) return;
  trails[self.flat_index] = 0;
  entry(buffers.data(), {in_grid,
                         {index.x, index.y, index.z},
                         {block.x, block.y, block.z},
                         self.flat_index,
                         self.subgroup,
                         self.lane});
  if (trails[self.flat_index]) check_trails(0);
}

}  // namespace

SIMT_KERNEL("dispatch", dispatch);
