// A software model of the tile instructions that the AMX kernels use, as Intel's manual defines
// them. It aborts where the processor would fault.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "vnni_stand_in.h"

namespace stand_in {

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t line_bytes[16];
  uint8_t lines[16];
};

typedef uint32_t Line __attribute__((vector_size(64)));

static thread_local Config config;
static thread_local Line tiles[8][16];

static void release() {
  config = {};
  __builtin_memset(tiles, 0, sizeof tiles);
}

static void load_config(const void* from) {
  release();
  __builtin_memcpy(&config, from, sizeof config);
  if (config.palette != 1 || config.start_row) std::abort();
  for (const uint8_t byte : config.reserved) {
    if (byte) std::abort();
  }
  for (int i = 0; i < 16; ++i) {
    const int most_bytes = i < 8 ? 64 : 0, most_lines = i < 8 ? 16 : 0;
    if (config.line_bytes[i] > most_bytes || config.lines[i] > most_lines) std::abort();
  }
}

static int lines_of(int tile) {
  if (!config.palette || !config.lines[tile] || !config.line_bytes[tile]) std::abort();
  return config.lines[tile];
}

static void zero(int tile) {
  lines_of(tile);
  __builtin_memset(tiles[tile], 0, sizeof tiles[tile]);
}

static void load(int tile, const void* from, int64_t stride) {
  zero(tile);
  for (int i = 0; i < lines_of(tile); ++i) {
    const char* line = static_cast<const char*>(from) + i * stride;
    __builtin_memcpy(&tiles[tile][i], line, config.line_bytes[tile]);
  }
}

static void store(int tile, void* to, int64_t stride) {
  for (int i = 0; i < lines_of(tile); ++i) {
    __builtin_memcpy(static_cast<char*>(to) + i * stride, &tiles[tile][i], config.line_bytes[tile]);
  }
}

static void check_shapes(int sums, int a, int b) {
  if (sums == a || sums == b || a == b || lines_of(sums) != lines_of(a) ||
      config.line_bytes[a] != 4 * lines_of(b) || config.line_bytes[sums] != config.line_bytes[b]) {
    std::abort();
  }
}

// Signed bytes of a, and unsigned bytes of b.
[[gnu::noinline, gnu::optimize("O2"), gnu::no_sanitize("address", "undefined")]] static void dpbsud(
    int sums, int a, int b) {
  check_shapes(sums, a, b);
  for (int m = 0; m < config.lines[sums]; ++m) {
    for (int k = 0; k < config.lines[b]; ++k) {
      tiles[sums][m] = dpbusd(tiles[sums][m], tiles[b][k], Line{} + tiles[a][m][k]);
    }
  }
}

}  // namespace stand_in

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig stand_in::load_config
#define _tile_release stand_in::release
#define _tile_zero stand_in::zero
#define _tile_loadd stand_in::load
#define _tile_stored stand_in::store
#define _tile_dpbsud stand_in::dpbsud
