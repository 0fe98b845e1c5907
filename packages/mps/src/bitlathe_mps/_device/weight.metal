// Reads the stored format in place. It goes between plan.cpp's prelude and a kernel's file.
//
// The prelude defines Value (the type of x, the bias and the result), Scale, kBits and
// kLastSpanIsShort. The language is Metal 3.1, which is C++14 without lambdas.

// Arrays stay in registers only if every index is known when compiling.
#define UNROLL _Pragma("clang loop unroll(full)")

// torch passes Python's integers as 64 bits.
struct Sizes {
  long rows, n, k;
  long group_spans, groups;
  long team_log2;  // for vector.metal
  long has_bias;
};

// Sixteen neighbours in a row of the weight: whole 16-bit parts at any width, and all of one group.
static constant constexpr uint kSpan = 16;
struct Span {
  ushort parts[kBits];
  float scale, offset;
};

struct WeightRow {
  const device uchar* codes;
  const device Scale* scales;
  const device Scale* offsets;
};

inline uint row_bytes(constant Sizes& sizes) { return uint((sizes.k * kBits + 7) >> 3); }
inline uint row_spans(constant Sizes& sizes) { return (uint(sizes.k) + kSpan - 1) / kSpan; }

// Past the last row this gives the last, so threads at an edge need no branch until they write.
inline WeightRow weight_row(const device uchar* codes, const device Scale* scales,
                            const device Scale* offsets, uint index, constant Sizes& sizes) {
  const ulong row = min(index, uint(sizes.n) - 1);
  const ulong first_group = row * uint(sizes.groups);
  return WeightRow{codes + row * row_bytes(sizes), scales + first_group, offsets + first_group};
}

// Walks along a row and keeps track of the group, since a GPU is slow to divide.
struct Cursor {
  uint span, group, span_in_group;
};

inline Cursor cursor_at(uint span, constant Sizes& sizes) {
  return Cursor{span, span / uint(sizes.group_spans), span % uint(sizes.group_spans)};
}

inline void move_by(thread Cursor& at, Cursor stride, constant Sizes& sizes) {
  at.span += stride.span;
  at.group += stride.group;
  at.span_in_group += stride.span_in_group;
  if (at.span_in_group >= uint(sizes.group_spans)) {
    at.span_in_group -= uint(sizes.group_spans);
    at.group += 1;
  }
}

inline Span load_span(WeightRow row, Cursor at, constant Sizes& sizes) {
  Span span;
  span.scale = float(row.scales[at.group]);
  span.offset = float(row.offsets[at.group]);
  if (kLastSpanIsShort) {  // so a row may start at an odd byte, and end within a part
    const uint end = row_bytes(sizes);
    UNROLL for (uint i = 0; i < kBits; ++i) {
      const uint byte = 2 * (at.span * kBits + i);
      const uint low = byte < end ? row.codes[byte] : 0;
      const uint high = byte + 1 < end ? row.codes[byte + 1] : 0;
      span.parts[i] = ushort(low | (high << 8));
    }
  } else {
    const device ushort* parts = reinterpret_cast<const device ushort*>(row.codes);
    parts += at.span * kBits;
    UNROLL for (uint i = 0; i < kBits; ++i) span.parts[i] = parts[i];
  }
  return span;
}

// Code i is `masked_code(span, i) * code_unit(i)`. It is masked where it lies and never shifted
// down, so a kernel can apply the power of two once, to an activation that many codes meet.
inline float masked_code(const thread Span& span, uint i) {
  const uint part = i * kBits / 16, shift = i * kBits % 16;
  uint window = span.parts[part];
  if (shift + kBits > 16) window |= uint(span.parts[part + 1]) << 16;
  return float(window & (((1u << kBits) - 1) << shift));
}

inline float code_unit(uint i) { return 1.0f / float(1u << (i * kBits % 16)); }

inline float weight_value(const thread Span& span, uint i) {
  return fma(span.scale, masked_code(span, i) * code_unit(i), span.offset);
}

// Whether an input exists, given that the start of its span does.
inline bool is_in_row(uint input, constant Sizes& sizes) {
  return !kLastSpanIsShort || input < uint(sizes.k);
}

inline void write_output(device Value* out, const device Value* bias, uint row, uint output,
                         float sum, constant Sizes& sizes) {
  if (row >= uint(sizes.rows) || output >= uint(sizes.n)) return;
  if (sizes.has_bias != 0) sum += float(bias[output]);
  out[ulong(row) * uint(sizes.n) + output] = Value(sum);
}
