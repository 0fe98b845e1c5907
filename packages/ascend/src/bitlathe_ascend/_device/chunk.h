// Sixteen neighbouring codes of a row, read straight from the stored format.
#pragma once

#include "values.h"

namespace bitlathe::ascend {

// Whether every chunk of a weight is complete, and starts where its widest load may.
inline bool has_whole_chunks(const Weight& weight) {
  return weight.shape.k % kChunk == 0 && is_aligned(weight.codes);
}

template <int Bits>
struct Chunk {
  static constexpr int kBytes = kChunk * Bits / 8;
  static constexpr int kWords = (kBytes + 3) / 4;

  __aicore__ void load_whole(const uint8_t* row, uint32_t chunk) {
    const uint8_t* start = row + chunk * kBytes;
    if constexpr (kBytes % 8 == 0) {
#pragma unroll
      for (int i = 0; i < kWords / 2; ++i) {
        const auto pair = element<Vector<uint32_t>>(start, i);
        words[2 * i] = pair.values[0];
        words[2 * i + 1] = pair.values[1];
      }
    } else if constexpr (kBytes % 4 == 0) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = element<uint32_t>(start, i);
    } else {
#pragma unroll
      for (int i = 0; i < kBytes / 2; ++i) {
        words[i / 2] |= static_cast<uint32_t>(element<uint16_t>(start, i)) << (i % 2 * 16);
      }
    }
  }

  // At any address. The codes past the end of the row stay zero.
  __aicore__ void load_bytes(const uint8_t* row, uint32_t chunk, uint32_t row_bytes) {
#pragma unroll
    for (int i = 0; i < kBytes; ++i) {
      const uint32_t place = chunk * kBytes + i;
      if (place < row_bytes) words[i / 4] |= static_cast<uint32_t>(row[place]) << (i % 4 * 8);
    }
  }

  // In an unrolled loop, the shifts are constants.
  __aicore__ float code(int i) const {
    const int word = i * Bits / 32, shift = i * Bits % 32;
    uint32_t bits = words[word] >> shift;
    if (shift + Bits > 32) bits |= words[word + 1] << (32 - shift);
    return static_cast<float>(bits & ((1u << Bits) - 1));
  }

  uint32_t words[kWords];
};

template <int Bits>
__aicore__ inline Chunk<Bits> load_chunk(const uint8_t* codes, const WeightShape& shape,
                                         int64_t row, uint32_t index, bool whole) {
  Chunk<Bits> chunk = {};
  if (whole) {
    chunk.load_whole(codes + row * shape.row_bytes, index);
  } else {
    chunk.load_bytes(codes + row * shape.row_bytes, index, shape.row_bytes);
  }
  return chunk;
}

// Calls `Launcher<T, Bits>::launch` for the call's dtype and width.
template <template <class, int> class Launcher, int Bits = 8, class Call>
void launch_for_weight(const Queue& queue, const Call& call) {
  if (call.weight.shape.bits != Bits) {
    if constexpr (Bits > 1) launch_for_weight<Launcher, Bits - 1>(queue, call);
  } else if (call.dtype == kFloat16) {
    Launcher<half, Bits>::launch(queue, call);
  } else if (call.dtype == kBfloat16) {
    Launcher<bfloat16_t, Bits>::launch(queue, call);
  } else {
    Launcher<float, Bits>::launch(queue, call);
  }
}

}  // namespace bitlathe::ascend
