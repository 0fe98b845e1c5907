// `linear` for few rows, where the time goes into reading and decoding the weight.
//
// A team of 8, 16 or 32 lanes computes kOutputs outputs for kRows rows of x. Its lanes take a row's
// spans in turn, so that together they read one stretch of memory. A span adds
// `scale * sum(code * x) + offset * sum(x)`, which leaves a mask, a conversion and one multiply-add
// per row for each code.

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
  const uint team_log2 = uint(sizes.team_log2), team_size = 1u << team_log2;
  const uint member = lane & (team_size - 1);
  const uint team = block.z * (kThreads >> team_log2) + ((simd_index * 32 + lane) >> team_log2);
  const uint first_output = team * kOutputs, first_row = block.y * kRows;

  WeightRow weight_rows[kOutputs];
  UNROLL for (uint o = 0; o < kOutputs; ++o) {
    weight_rows[o] = weight_row(codes, scales, offsets, first_output + o, sizes);
  }
  const device Value* x_rows[kRows];
  UNROLL for (uint r = 0; r < kRows; ++r) {
    x_rows[r] = x + ulong(min(first_row + r, uint(sizes.rows) - 1)) * uint(sizes.k);
  }

  float totals[kRows][kOutputs] = {};
  const uint end = row_spans(sizes);
  const Cursor stride = cursor_at(team_size, sizes);
  for (Cursor at = cursor_at(member, sizes); at.span < end; move_by(at, stride, sizes)) {
    Span spans[kOutputs];
    UNROLL for (uint o = 0; o < kOutputs; ++o) spans[o] = load_span(weight_rows[o], at, sizes);

    float products[kRows][kOutputs] = {};
    float x_sums[kRows] = {};
    const uint first_input = at.span * kSpan;
    UNROLL for (uint i = 0; i < kSpan; ++i) {
      if (!is_in_row(first_input + i, sizes)) continue;
      float masked[kOutputs];
      UNROLL for (uint o = 0; o < kOutputs; ++o) masked[o] = masked_code(spans[o], i);
      UNROLL for (uint r = 0; r < kRows; ++r) {
        const float value = float((x_rows[r] + first_input)[i]);
        const float scaled = value * code_unit(i);
        x_sums[r] += value;
        UNROLL for (uint o = 0; o < kOutputs; ++o) {
          products[r][o] = fma(masked[o], scaled, products[r][o]);
        }
      }
    }

    UNROLL for (uint r = 0; r < kRows; ++r) {
      UNROLL for (uint o = 0; o < kOutputs; ++o) {
        totals[r][o] = fma(spans[o].scale, products[r][o], totals[r][o]);
        totals[r][o] = fma(spans[o].offset, x_sums[r], totals[r][o]);
      }
    }
  }

  UNROLL for (uint r = 0; r < kRows; ++r) {
    float mine = 0.0f;  // member o writes output o
    UNROLL for (uint o = 0; o < kOutputs; ++o) {
      float total = totals[r][o];
      UNROLL for (uint level = 0; level < 5; ++level) {
        if (level < team_log2) total += simd_shuffle_xor(total, ushort(1u << level));
      }
      if (member == o) mine = total;
    }
    if (member < kOutputs) {
      write_output(out, bias, first_row + r, first_output + member, mine, sizes);
    }
  }
}
