// out = x @ w.T + bias on tensor cores, straight from the codes.
//
// A block computes 16 * kTiles outputs for 8 * kRowTiles rows. Its warps take the chunks of K in
// turn, each through its own ring of kStages buffers, and meet only to add up their sums. Blocks
// share nothing, so there is no workspace, and a result is the same in every run.
//
// The tensor cores see whole numbers. After each span, whose columns lie in one group, the scale
// and offset are applied in float32, so the weight is never rounded:
//
//   sum += scale * dot(code - centre, x) + (offset + scale * centre) * sum(x)
//
// float32 activations become kPieces bfloat16 numbers: one is rounded, and three are exact. So do
// a table's entries, which take the codes' place as kTable numbers each, with a centre of 0.
#pragma once

#include "product.cuh"
#include "specialised.cuh"

namespace fused {

// Arrays have the largest size; what a specialisation does not use takes no registers.
constexpr int kMaxTiles = 4, kMaxRowTiles = 4, kMaxPieces = 3;
using Sums = float[kMaxTiles][kMaxRowTiles][4];
using Activations = unsigned[kMaxPieces][2];

DEVICE int mma_type() { return kType == kFloat16 ? kFloat16 : kBfloat16; }

// Shared memory has the table, and then the rings. A stage is a chunk of the block's codes, then
// each level's factors of each span, then the rows of x.
DEVICE int table_bytes() { return ((kTable << (kBits + 1)) + 127) / 128 * 128; }
DEVICE int code_bytes() { return kTiles * tile_code_bytes(kBits); }
DEVICE int span_bytes(int level) { return kTiles * tile_factor_bytes(format(), level); }
DEVICE int factor_bytes(int level) { return 64 / span_length(kGroup) * span_bytes(level); }
DEVICE int factor_start(int level) { return code_bytes() + level * factor_bytes(0); }
DEVICE int row_bytes() { return 64 * size_of(kType); }
DEVICE int x_start() { return factor_start(1) + (kBlockGroups ? factor_bytes(1) : 0); }
DEVICE int stage_bytes() { return x_start() + 8 * kRowTiles * row_bytes(); }

// Copies chunks into stages. Addresses are worked out once: arithmetic is nearly as scarce as
// bandwidth here.
class Fetcher {
 public:
  DEVICE Fetcher(const LinearArguments& a, unsigned first_tile, unsigned first_row, unsigned lane)
      : lane_(lane),
        groups_(a.w.groups),
        x_bytes_(a.w.k * size_of(kType)),
        x_pitch_(a.x_pitch * size_of(kType)),
        rows_left_(static_cast<int>(a.rows - first_row) - static_cast<int>(lane / lanes_per_row())),
        codes_(codes_at(a.w, kBits, first_tile, 0) + 16 * lane),
        factors_{factors_at(a.w, format(), 0, first_tile, 0) + 16 * lane % span_bytes(0),
                 factors_at(a.w, format(), 1, first_tile, 0) + 16 * lane % span_bytes(1)},
        x_(a.x + size_t{first_row + (rows_left_ > 0 ? lane / lanes_per_row() : 0)} * x_pitch_) {}

  DEVICE void fetch(unsigned chunk, char* stage) const {
    char* const to = stage + 16 * lane_;
    const char* codes = codes_ + size_t{chunk} * (4 * tile_code_bytes(kBits));
#pragma unroll
    for (int at = 0; at < code_bytes(); at += 512) {
      if (takes_part(code_bytes() - at)) start_copy(to + at, codes + at);
    }

#pragma unroll
    for (int level = 0; level < levels_of(format()); ++level) {
#pragma unroll
      for (int at = 0; at < factor_bytes(level); at += 512) {
        const unsigned span = (at + 16 * lane_) / span_bytes(level);
        const size_t place =
            place_of(format(), level, 64 * chunk + span * span_length(kGroup), groups_);
        const char* from = factors_[level] + place * (4 * tile_factor_bytes(format(), level));
        if (takes_part(factor_bytes(level) - at)) start_copy(to + factor_start(level) + at, from);
      }
    }

    // Rows past the last are not copied. What lies there reaches only sums that are never stored.
    const unsigned across = lane_ % lanes_per_row() * 16, along = chunk * row_bytes() + across;
    const unsigned size = along < x_bytes_ ? min(x_bytes_ - along, 16u) : 0;
    const char* x = x_ + (size ? along : 0);
#pragma unroll
    for (int row = 0; row < 8 * kRowTiles; row += 32 / lanes_per_row()) {
      const unsigned at = staged(kType, row % 4 + lane_ / lanes_per_row(), across / size_of(kType));
      if (row < rows_left_) {
        start_copy(stage + at + (x_start() + row / 4 * 4 * row_bytes()), x + size_t{x_pitch_} * row,
                   size);
      }
    }
  }

 private:
  DEVICE static unsigned lanes_per_row() { return row_bytes() / 16; }
  DEVICE bool takes_part(unsigned bytes_left) const {
    return bytes_left >= 512 || 16 * lane_ < bytes_left;
  }

  const unsigned lane_, groups_, x_bytes_, x_pitch_;
  const int rows_left_;
  const char *const codes_, *const factors_[2], *const x_;
};

// Takes the top eight bits off two numbers, and returns them as a pair of bfloat16.
DEVICE unsigned take_piece(float& low, float& high) {
  const unsigned a = __float_as_uint(low) & 0xffff0000, b = __float_as_uint(high) & 0xffff0000;
  low -= __uint_as_float(a);
  high -= __uint_as_float(b);
  return a >> 16 | b;
}

DEVICE void load_activations(const char* from, Activations& b) {
  if (kType != kFloat32) {
    const uint2 pairs = *reinterpret_cast<const uint2*>(from);
    b[0][0] = pairs.x, b[0][1] = pairs.y;
  } else if (kPieces == 1) {
    const float4 v = load_four(kFloat32, from);
    b[0][0] = round_to_pair(kBfloat16, v.x, v.y), b[0][1] = round_to_pair(kBfloat16, v.z, v.w);
  } else {
    float4 v = load_four(kFloat32, from);
#pragma unroll
    for (int piece = kPieces - 1; piece >= 0; --piece) {
      b[piece][0] = take_piece(v.x, v.y), b[piece][1] = take_piece(v.z, v.w);
    }
  }
}

DEVICE void add_product(float (&d)[4], const unsigned (&a)[4], const Activations& b) {
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) mma(mma_type(), d, a, b[piece]);
}

// Writes the table in the weight's `unit`, as [piece][code].
DEVICE void stage_table(const Weight& w, unsigned short* table) {
  for (unsigned code = threadIdx.x; code < 1u << kBits; code += blockDim.x) {
    float rest = load(kFloat32, w.data + w.table, code) / w.unit;
#pragma unroll
    for (int piece = kTable - 1; piece >= 0; --piece) {
      const unsigned short rounded = round_to_pair(mma_type(), rest, 0) & 0xffff;
      table[(piece << kBits) + code] = rounded;
      rest -= widen(mma_type(), rounded);
    }
  }
  __syncthreads();
}

// A pair of codes as the tensor cores take it.
DEVICE unsigned operand(Pair pair, int piece) {
  if (!kTable) return centred_codes(kBits, pair, mma_type());
  extern __shared__ uint4 shared[];
  const unsigned short* table = reinterpret_cast<const unsigned short*>(shared) + (piece << kBits);
  const unsigned codes = pair.word >> pair.place, mask = (1u << kBits) - 1;
  return table[codes & mask] | unsigned{table[codes >> 16 & mask]} << 16;
}

DEVICE void multiply_span(const char* stage, int span, unsigned lane, float unit, Sums& sums) {
  const int steps = span_length(kGroup) / 16, first_step = span * steps;
  const unsigned one = both_halves(mma_type() == kFloat16 ? 0x3c00 : 0x3f80);
  const unsigned ones[4] = {one, one, one, one};

  Activations x[4][kMaxRowTiles];
  float x_sums[kMaxRowTiles][4] = {};
#pragma unroll
  for (int step = 0; step < steps; ++step) {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const unsigned at = staged(kType, lane / 4, 16 * (first_step + step) + lane % 4 * 4);
      load_activations(stage + at + (x_start() + 8 * r * row_bytes()), x[step][r]);
      add_product(x_sums[r], ones, x[step][r]);
    }
  }

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    unsigned words[8];
    load_words(kBits, stage + tile * tile_code_bytes(kBits), lane, words);
    float dots[kMaxRowTiles][4] = {};
#pragma unroll
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int piece = 0; piece < (kTable ? kTable : 1); ++piece) {
        unsigned codes[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          codes[i] = operand(find_pair(kBits, words, 4 * (first_step + step) + i), piece);
        }
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) add_product(dots[r], codes, x[step][r]);
      }
    }

    const float4 f = read_factors(format(), lane / 4, [&](int level) {
      return stage + factor_start(level) +
             (span * kTiles + tile) * tile_factor_bytes(format(), level);
    });
    const float centre = kTable ? 0 : 1 << (kBits - 1);
    const float scales[2] = {kTable ? f.x * unit : f.x, kTable ? f.y * unit : f.y};
    const float offsets[2] = {fmaf(f.x, centre, f.z), fmaf(f.y, centre, f.w)};
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = sums[tile][r][i];
        sum = fmaf(scales[i / 2], dots[r][i], fmaf(offsets[i / 2], x_sums[r][i % 2], sum));
      }
    }
  }
}

// Leaves in `sums` the products of the chunks warp, warp + warps, and so on.
DEVICE void multiply(const Fetcher& fetcher, const Weight& w, unsigned warp, char* ring,
                     Sums& sums) {
  const unsigned lane = threadIdx.x % 32, warps = blockDim.x / 32, chunks = chunks_of(w),
                 ring_bytes = kStages * stage_bytes();
  unsigned to_fetch = warp, write = 0, read = 0;
  // An empty batch is closed too, so that a fixed number of batches follows the one awaited.
  const auto fetch_next = [&] {
    if (to_fetch < chunks) fetcher.fetch(to_fetch, ring + write);
    close_batch_of_copies();
    to_fetch += warps;
    write = write + stage_bytes() == ring_bytes ? 0 : write + stage_bytes();
  };

#pragma unroll 1
  for (int stage = 1; stage < kStages; ++stage) fetch_next();
#pragma unroll 1
  for (unsigned chunk = warp; chunk < chunks; chunk += warps) {
    wait_for_copies(kStages - 2);
    __syncwarp();  // every lane's copies are here, and every lane is done with the last stage
    fetch_next();
#pragma unroll
    for (int span = 0; span < 64 / span_length(kGroup); ++span) {
      // Spans past K add nothing. The branch is here as a fence: without it the compiler starts on
      // the next span early and runs out of registers. On sm_120, __syncwarp does not stop that.
      if (span > 0 && kRowTiles > 1 && 64 * chunk + span * span_length(kGroup) >= w.k) break;
      multiply_span(ring + read, span, lane, w.unit, sums);
    }
    read = read + stage_bytes() == ring_bytes ? 0 : read + stage_bytes();
  }
  __syncwarp();
}

// One block's work. Its rows start at `first_row`, and end at `a.rows` if that comes first.
// Blocks with the same codes should be neighbours, so that all but one find them in the L2 cache.
DEVICE void compute_block(const LinearArguments& a, unsigned first_row, unsigned output_block) {
  extern __shared__ uint4 shared[];
  if (kTable) stage_table(a.w, reinterpret_cast<unsigned short*>(shared));
  char* const rings = reinterpret_cast<char*>(shared) + table_bytes();
  // The shuffle tells the compiler that all lanes agree, and so that the loops cannot diverge.
  const unsigned warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  char* const ring = rings + warp * a.warp_bytes;

  const unsigned first_tile = output_block * kTiles;
  Sums sums = {};
  multiply({a, first_tile, first_row, lane}, a.w, warp, ring, sums);

  // Each warp's sums replace its ring, as [row][output]. The padding avoids bank conflicts.
  const unsigned width = 16 * kTiles, pitch = width + 4;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned row = 8 * r + lane % 4 * 2 + i % 2,
                       column = 16 * tile + lane / 4 + i / 2 * 8;
        store(kFloat32, ring, row * pitch + column, sums[tile][r][i]);
      }
    }
  }
  __syncthreads();

  const unsigned rows = min(a.rows - first_row, 8u * kRowTiles);
  for (unsigned i = threadIdx.x; i < rows * width; i += blockDim.x) {
    const unsigned row = i / width, column = i % width, output = 16 * first_tile + column;
    if (output >= a.w.n) continue;
    float sum = 0;
    for (unsigned other = 0; other < blockDim.x / 32; ++other) {
      sum += load(kFloat32, rings + other * a.warp_bytes, row * pitch + column);
    }
    store_product(a, kType, first_row + row, output, sum);
  }
}

}  // namespace fused
