// What a compiled shader gets from host.cpp. It includes nothing, so that shaders compile quickly.
#pragma once

struct Uint3 {
  unsigned x, y, z;
};

// The attributes of Metal that a kernel's parameter may have, by their own names.
struct Position {
  Uint3 thread_position_in_grid, thread_position_in_threadgroup, threadgroup_position_in_grid;
  unsigned thread_index_in_threadgroup, simdgroup_index_in_threadgroup, thread_index_in_simdgroup;
};

struct Host {
  void (*barrier)(bool whole_threadgroup, bool orders_threadgroup_memory, int line);
  float (*shuffle_xor)(float value, unsigned mask, int line);
  // Notes that this lane came to a matrix operation, and says whether it is the one to do it.
  bool (*leads)(const void* address, int line);
  void (*multiply_accumulate)(float* d, const float* a, const float* b, const float* c, int line);
  // The array that is declared on a line. It is full of NaN when a threadgroup starts.
  void* (*threadgroup_array)(unsigned long bytes, int line);
  unsigned short (*to_bfloat)(float value);
};

using Entry = void(void* const* buffers, const Position& position);
