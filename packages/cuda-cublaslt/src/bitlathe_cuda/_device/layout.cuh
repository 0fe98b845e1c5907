// A weight in the order in which tensor cores take it. _layout.py writes it.
//
// A panel is 64 rows, a chunk is 64 columns, a tile is 16 rows of a chunk, and a step is 16 columns
// of a tile: one mma. N and K are padded with zeros to whole panels and chunks.
//
//   codes     [panel][chunk][4 tiles][32 lanes][`bits` words]
//   factors   [panel][group][4 tiles][8 rows][scale, scale 8 rows down, offset, offset 8 rows down]
//   table     2^bits float32, if there is one
//
// A format with a `zero` has no offsets. In one with two levels the factors are signed bytes, and
// those of the blocks follow them, in the same order.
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
  const char* data;          // the codes come first
  size_t factors[2], table;  // where each level of factors starts, and the table
  unsigned n, k, groups;
  float unit;  // a power of two, in which the table's largest entry is from 64 to 128
};

struct Format {
  int bits, scale_type, group;
  int zero;          // -1 if offsets are stored
  int block_groups;  // 0 if there is one level
  int table;         // 0 if there is none
};

DEVICE unsigned chunks_of(const Weight& w) { return (w.k + 63) / 64; }
DEVICE int tile_code_bytes(int bits) { return 128 * bits; }
DEVICE int levels_of(Format f) { return f.block_groups ? 2 : 1; }
DEVICE int factor_type(Format f, int level) {
  return level + 1 < levels_of(f) ? kInt8 : f.scale_type;
}
DEVICE int tile_factor_bytes(Format f, int level) {
  return (f.zero < 0 ? 32 : 16) * size_of(factor_type(f, level));
}

// A span is 16, 32 or 64 columns: the longest such run that never straddles two groups.
DEVICE int span_length(int group) { return group % 64 == 0 ? 64 : group % 32 == 0 ? 32 : 16; }

// `tile` counts runs of 16 rows from the top of the weight.
DEVICE const char* codes_at(const Weight& w, int bits, unsigned tile, unsigned chunk) {
  return w.data +
         ((size_t{tile / 4} * chunks_of(w) + chunk) * 4 + tile % 4) * tile_code_bytes(bits);
}

// At level 0 a column's group, and at level 1 its block.
DEVICE unsigned place_of(Format f, int level, unsigned column, unsigned groups) {
  const unsigned group = min(column / f.group, groups - 1);
  return level && f.block_groups ? group / f.block_groups : group;
}

DEVICE const char* factors_at(const Weight& w, Format f, int level, unsigned tile,
                              unsigned column) {
  const unsigned places = place_of(f, level, ~0u, w.groups) + 1;
  const size_t place = size_t{tile / 4} * places + place_of(f, level, column, w.groups);
  return w.data + w.factors[level] + (place * 4 + tile % 4) * tile_factor_bytes(f, level);
}

// The scales of a tile's rows `row` and `row + 8`, and then their offsets. `at(level)` is where the
// tile's factors of that level lie.
template <class At>
DEVICE float4 read_factors(Format f, unsigned row, At at) {
  const auto read = [&](int level) -> float4 {
    const int type = factor_type(f, level);
    const char* from = at(level) + row * (tile_factor_bytes(f, level) / 8);
    if (f.zero < 0) return load_four(type, from);
    return {load(type, from, 0), load(type, from, 1), 0, 0};
  };
  float4 v = read(0);
  if (f.block_groups) {
    const float4 block = read(1);
    v = {v.x * block.x, v.y * block.y, v.z * block.z, v.w * block.w};
  }
  if (f.zero >= 0) v.z = v.x * -f.zero, v.w = v.y * -f.zero;
  return v;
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

// What the code in the low (0) or high (1) half stands for, before its scale and offset.
DEVICE float level_of(const Weight& w, Format f, Pair pair, int half) {
  const unsigned code = pair.word >> (pair.place + 16 * half), mask = (1u << f.bits) - 1;
  if (f.table) return load(kFloat32, w.data + w.table, code & mask);
  return __uint_as_float(and_xor(code, mask, 0x4b000000)) - 0x1p23f;  // faster than a conversion
}

DEVICE float value_at(const Weight& w, Format f, unsigned row, unsigned column) {
  const unsigned down = row / 8 % 2, lane = row % 8 * 4 + column / 4 % 4;
  const char* tile = codes_at(w, f.bits, row / 16, column / 64);
  const Pair pair = find_pair(f.bits, reinterpret_cast<const unsigned*>(tile) + lane * f.bits,
                              column / 16 % 4 * 4 + (column & 2) + down);
  const float4 v = read_factors(
      f, row % 8, [&](int level) { return factors_at(w, f, level, row / 16, column); });
  return fmaf(down ? v.y : v.x, level_of(w, f, pair, column % 2), down ? v.w : v.z);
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
