// Loads and stores of each Type.
#pragma once

#include "ptx.cuh"

DEVICE int size_of(int type) {
  return type == kInt8 ? 1 : type == kBfloat16 || type == kFloat16 ? 2 : 4;
}

DEVICE float load(int type, const char* array, size_t index) {
  if (type == kFloat32) return reinterpret_cast<const float*>(array)[index];
  if (type == kInt32) return static_cast<float>(reinterpret_cast<const int*>(array)[index]);
  if (type == kInt8) return reinterpret_cast<const signed char*>(array)[index];
  return widen(type, reinterpret_cast<const unsigned short*>(array)[index]);
}

DEVICE void store(int type, char* array, size_t index, float value) {
  if (type == kFloat32) {
    reinterpret_cast<float*>(array)[index] = value;
  } else if (type == kInt8) {
    array[index] = static_cast<char>(__float2int_rn(value));
  } else {
    reinterpret_cast<unsigned short*>(array)[index] = round_to_pair(type, value, 0) & 0xffff;
  }
}

DEVICE float4 load_four(int type, const char* from) {
  if (type == kFloat32) return *reinterpret_cast<const float4*>(from);
  if (type == kInt8) {
    const unsigned bytes = *reinterpret_cast<const unsigned*>(from);
    const auto at = [&](int i) { return float(static_cast<signed char>(bytes >> 8 * i)); };
    return {at(0), at(1), at(2), at(3)};
  }
  const uint2 pairs = *reinterpret_cast<const uint2*>(from);
  return {widen(type, pairs.x & 0xffff), widen(type, pairs.x >> 16), widen(type, pairs.y & 0xffff),
          widen(type, pairs.y >> 16)};
}

DEVICE void store_four(int type, char* to, float4 v) {
  if (type == kFloat32) {
    *reinterpret_cast<float4*>(to) = v;
  } else {
    *reinterpret_cast<uint2*>(to) = {round_to_pair(type, v.x, v.y), round_to_pair(type, v.z, v.w)};
  }
}

// Where a value lies, in bytes, among rows of 64 in shared memory. Each row has its runs of 16 in
// another order, so that a warp meets no bank conflict either along a row or down the rows.
DEVICE unsigned staged(int type, unsigned row, unsigned column) {
  return (row * 64 + (column ^ (row % 4 * 16))) * size_of(type);
}
