// `linear` for many rows, where the time goes into arithmetic.
//
// A threadgroup computes kOutputs outputs for kRows rows of x, and each of its four SIMD-groups a
// quarter of that. In each step along K, every thread decodes one span into threadgroup memory and
// copies a run of x there. The product is formed as `w @ x.T`, so that it is the smaller operand
// that gets transposed on the way in. The sums are float32 whatever Tile is.

static constant constexpr uint kStepSpans = kThreads / kOutputs;
static constant constexpr uint kDepth = kStepSpans * kSpan;      // the inputs in a step
static constant constexpr uint kRun = kRows * kDepth / kThreads;  // those that a thread copies
static constant constexpr uint kOutputBlocks = kOutputs / 16;    // of 8, in a SIMD-group's quarter
static constant constexpr uint kRowBlocks = kRows / 16;
static_assert(kThreads == 128 && kSpan % kRun == 0, "four SIMD-groups, and runs within spans");

// A tile is a grid of 8x8 blocks, each contiguous, which is the cheapest form to load.
inline uint tile_index(uint row, uint column, uint columns) {
  return (row / 8 * (columns / 8) + column / 8) * 64 + row % 8 * 8 + column % 8;
}

kernel void multiply(const device Value* x [[buffer(0)]],
                     const device uchar* codes [[buffer(1)]],
                     const device Scale* scales [[buffer(2)]],
                     const device Scale* offsets [[buffer(3)]],
                     const device Value* bias [[buffer(4)]],
                     device Value* out [[buffer(5)]],
                     constant Sizes& sizes [[buffer(6)]],
                     uint3 block [[threadgroup_position_in_grid]],
                     uint simd_index [[simdgroup_index_in_threadgroup]],
                     uint lane [[thread_index_in_simdgroup]]) {
  threadgroup Tile w_tile[kOutputs * kDepth];
  threadgroup Tile x_tile[kDepth * kRows];
  threadgroup float results[4 * 64];

  const uint first_output = block.z * kOutputs, first_row = block.y * kRows;
  const uint k = uint(sizes.k), me = simd_index * 32 + lane;

  // What this thread loads.
  const uint my_output = me / kStepSpans, my_span = me % kStepSpans;
  const uint my_row = me / (kDepth / kRun), my_input = me % (kDepth / kRun) * kRun;
  const WeightRow weight = weight_row(codes, scales, offsets, first_output + my_output, sizes);
  const device Value* x_row = x + ulong(min(first_row + my_row, uint(sizes.rows) - 1)) * k;

  // What this SIMD-group multiplies.
  const uint our_output = simd_index % 2 * (kOutputs / 2), our_row = simd_index / 2 * (kRows / 2);
  simdgroup_float8x8 sums[kOutputBlocks][kRowBlocks];
  UNROLL for (uint o = 0; o < kOutputBlocks; ++o) {
    UNROLL for (uint r = 0; r < kRowBlocks; ++r) {
      sums[o][r] = make_filled_simdgroup_matrix<float, 8>(0.0f);
    }
  }

  Cursor at = cursor_at(my_span, sizes);
  const Cursor stride = cursor_at(kStepSpans, sizes);
  for (uint start = 0; start < k; start += kDepth, move_by(at, stride, sizes)) {
    // These reads overlap the other SIMD-groups' last products. Past the row's end all is zero.
    Span span = {};
    if (at.span < row_spans(sizes)) span = load_span(weight, at, sizes);
    float run[kRun] = {};
    if (start + my_input < k) {
      const device Value* source = x_row + (start + my_input);
      UNROLL for (uint i = 0; i < kRun; ++i) {
        if (is_in_row(start + my_input + i, sizes)) run[i] = float(source[i]);
      }
    }

    threadgroup_barrier(mem_flags::mem_threadgroup);  // the last step's tiles have been used
    UNROLL for (uint i = 0; i < kSpan; ++i) {
      w_tile[tile_index(my_output, my_span * kSpan + i, kDepth)] = Tile(weight_value(span, i));
    }
    UNROLL for (uint i = 0; i < kRun; ++i) {
      x_tile[tile_index(my_input + i, my_row, kRows)] = Tile(run[i]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);  // this step's tiles are complete

    UNROLL for (uint depth = 0; depth < kDepth; depth += 8) {
      simdgroup_matrix<Tile, 8, 8> w_blocks[kOutputBlocks], x_blocks[kRowBlocks];
      UNROLL for (uint o = 0; o < kOutputBlocks; ++o) {
        simdgroup_load(w_blocks[o], w_tile + tile_index(our_output + 8 * o, depth, kDepth), 8);
      }
      UNROLL for (uint r = 0; r < kRowBlocks; ++r) {
        simdgroup_load(x_blocks[r], x_tile + tile_index(depth, our_row + 8 * r, kRows), 8);
      }
      UNROLL for (uint o = 0; o < kOutputBlocks; ++o) {
        UNROLL for (uint r = 0; r < kRowBlocks; ++r) {
          simdgroup_multiply_accumulate(sums[o][r], w_blocks[o], x_blocks[r], sums[o][r]);
        }
      }
    }
  }

  // Metal does not say which lane holds which element, so each block goes out through memory.
  threadgroup float* ours = results + simd_index * 64;
  UNROLL for (uint r = 0; r < kRowBlocks; ++r) {
    UNROLL for (uint o = 0; o < kOutputBlocks; ++o) {
      simdgroup_store(sums[o][r], ours, 8);
      simdgroup_barrier(mem_flags::mem_threadgroup);  // the block is there
      UNROLL for (uint i = 0; i < 2; ++i) {
        const uint row = lane / 4, output = lane % 4 * 2 + i;
        write_output(out, bias, first_row + our_row + 8 * r + row,
                     first_output + our_output + 8 * o + output, ours[output * 8 + row], sizes);
      }
      simdgroup_barrier(mem_flags::mem_threadgroup);  // the block has been read
    }
  }
}
