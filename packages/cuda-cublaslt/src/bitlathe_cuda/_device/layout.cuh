// A weight in the order in which tensor cores take it. _layout.py writes it.
//
// A panel is 64 rows, a chunk is 64 columns, a tile is 16 rows of a chunk, and a step is 16 columns
// of a tile: one mma. N and K are padded with zeros to whole panels and chunks.
//
//   codes     [panel][chunk][4 tiles][32 lanes][`bits` words]
//   factors   [panel][group][4 tiles][8 rows][scale, scale 8 rows down, offset, offset 8 rows down]
//
// A lane has 16 pairs of codes. The low halves of its words are a bit stream of the first code of
// each pair, and the high halves of the second. Pair 4 * step + i is operand a[i] of the step's
// mma:
//
//   row       lane / 4 + 8 * (i % 2)
//   columns   16 * step + 4 * (lane % 4) + 2 * (i / 2), and the next
//
// These are not mma's own columns. A sum does not mind, and a lane's four activations are adjacent.
#pragma once

#include "values.cuh"

struct Weight {
  const char* codes;
  const char* factors;
  unsigned n, k, groups;
};

DEVICE unsigned chunks_of(const Weight& w) { return (w.k + 63) / 64; }
DEVICE int tile_code_bytes(int bits) { return 128 * bits; }
DEVICE int tile_factor_bytes(int type) { return 32 * size_of(type); }

// A span is 16, 32 or 64 columns: the longest such run that never straddles two groups.
DEVICE int span_length(int group) { return group % 64 == 0 ? 64 : group % 32 == 0 ? 32 : 16; }

// `tile` counts runs of 16 rows from the top of the weight.
DEVICE const char* codes_at(const Weight& w, int bits, unsigned tile, unsigned chunk) {
  return w.codes +
         ((size_t{tile / 4} * chunks_of(w) + chunk) * 4 + tile % 4) * tile_code_bytes(bits);
}

DEVICE const char* factors_at(const Weight& w, int type, unsigned tile, unsigned group) {
  return w.factors +
         ((size_t{tile / 4} * w.groups + group) * 4 + tile % 4) * tile_factor_bytes(type);
}

// Reads a lane's words of a tile, with the widest loads that their alignment allows.
DEVICE void load_words(int bits, const char* tile, unsigned lane, unsigned (&words)[8]) {
  const unsigned* from = reinterpret_cast<const unsigned*>(tile) + lane * bits;
#pragma unroll
  for (int i = 0; i < bits; ++i) {
    if (bits % 2) {
      words[i] = from[i];
    } else if (bits % 4 && i % 2 == 0) {
      const uint2 v = *reinterpret_cast<const uint2*>(from + i);
      words[i] = v.x, words[i + 1] = v.y;
    } else if (i % 4 == 0) {
      const uint4 v = *reinterpret_cast<const uint4*>(from + i);
      words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
    }
  }
}

DEVICE unsigned both_halves(unsigned half) { return half * 0x10001u; }

// A pair of codes, at bit `place` of each half of `word`, among other bits.
struct Pair {
  unsigned word;
  int place;
};

DEVICE Pair find_pair(int bits, const unsigned* words, int index) {
  const int word = index * bits / 16, place = index * bits % 16, room = 16 - place;
  if (bits <= room) return {words[word], place};
  const unsigned here = both_halves((1u << room) - 1);
  return {(words[word] >> place & here) | (words[word + 1] << room & ~here), 0};
}

// The code in the low (0) or high (1) half. Going by 2^23 is faster than a conversion.
DEVICE float code_of(int bits, Pair pair, int half) {
  const unsigned code = pair.word >> (pair.place + 16 * half);
  return __uint_as_float(and_xor(code, (1u << bits) - 1, 0x4b000000)) - 0x1p23f;
}

// Both codes less 2^(bits - 1), exactly, as 16-bit floats.
//
// A code in the mantissa of a suitable power of two is added to it, so it needs no shift while it
// fits there, and several pairs share one shift.
DEVICE unsigned centred_codes(int bits, Pair pair, int type) {
  const int mantissa = type == kFloat16 ? 10 : 7, bias = type == kFloat16 ? 15 : 127;
  const unsigned one = both_halves(bias << mantissa);
  if (bits > mantissa) {  // (128 + the low seven bits) - (128 if the top bit is set, or else 256)
    const unsigned word = pair.word >> pair.place;
    return fma_pairs(type, and_xor(word, both_halves(0x7f), both_halves(0x4300)), one,
                     and_xor(word, both_halves(0x80), both_halves(0xc380)));
  }
  const int place = pair.place % (mantissa - bits + 1);
  const unsigned power = (bias + mantissa - place) << mantissa;
  const unsigned sum = and_xor(pair.word >> (pair.place - place),
                               both_halves(((1u << bits) - 1) << place), both_halves(power));
  return fma_pairs(type, sum, one, both_halves(0x8000 | power | 1u << (bits - 1 + place)));
}
