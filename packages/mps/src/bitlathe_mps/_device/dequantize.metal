// Rows of the weight as floats. The thread at (x, y) writes span x of the result's row y.

inline bool is_in_result(uint3 position, constant Sizes& sizes) {
  return position.x < row_spans(sizes) && position.y < uint(sizes.rows);
}

inline void write_span(WeightRow row, device Value* out, uint3 position, constant Sizes& sizes) {
  const Span span = load_span(row, cursor_at(position.x, sizes), sizes);
  const uint first_input = position.x * kSpan;
  out += ulong(position.y) * uint(sizes.k) + first_input;
  UNROLL for (uint i = 0; i < kSpan; ++i) {
    if (is_in_row(first_input + i, sizes)) out[i] = Value(weight_value(span, i));
  }
}

kernel void dequantize(const device uchar* codes [[buffer(0)]],
                       const device Scale* scales [[buffer(1)]],
                       const device Scale* offsets [[buffer(2)]],
                       device Value* out [[buffer(3)]],
                       constant Sizes& sizes [[buffer(4)]],
                       uint3 position [[thread_position_in_grid]]) {
  if (!is_in_result(position, sizes)) return;
  write_span(weight_row(codes, scales, offsets, position.y, sizes), out, position, sizes);
}

kernel void embedding(const device long* indices [[buffer(0)]],
                      const device uchar* codes [[buffer(1)]],
                      const device Scale* scales [[buffer(2)]],
                      const device Scale* offsets [[buffer(3)]],
                      device Value* out [[buffer(4)]],
                      constant Sizes& sizes [[buffer(5)]],
                      uint3 position [[thread_position_in_grid]]) {
  if (!is_in_result(position, sizes)) return;
  const uint index = uint(indices[position.y]);
  write_span(weight_row(codes, scales, offsets, index, sizes), out, position, sizes);
}
