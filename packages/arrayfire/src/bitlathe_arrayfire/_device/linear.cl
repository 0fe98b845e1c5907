// out = x @ w.T for a weight in the layout of _layout.py. OpenCL C 1.2, with no extension.
//
// A work-item computes four neighbouring outputs (a quad) for ROWS rows of x, over one slice of K.
// The dimensions of the grid are quads, slices and passes of ROWS rows. A work-group has every
// slice of its quads, and at most MAX_ITEMS items. WIDTH0 to WIDTH2 are the planes' widths, or 0.

typedef uchar Word1;
typedef ushort Word2;
typedef uint Word4;
#define JOIN(a, b) a##b
#define WORD(width) JOIN(Word, width)

// What a plane adds to code `j` of its words.
#define PIECE(words, width, j, low_bits) \
  ((((words) >> (j) * (width)) & ((1u << (width)) - 1)) << (low_bits))

enum { FLOAT32, FLOAT16, BFLOAT16 };

float4 load_factors(global const uchar* factors, uint type, size_t quad) {
  if (type == FLOAT16) return vload_half4(quad, (global const half*)factors);
  if (type == FLOAT32) return vload4(quad, (global const float*)factors);
  return as_float4(convert_uint4(vload4(quad, (global const ushort*)factors)) << 16);
}

kernel void linear(global const WORD(WIDTH0) * plane0,
#if WIDTH1
                   global const WORD(WIDTH1) * plane1,
#endif
#if WIDTH2
                   global const WORD(WIDTH2) * plane2,
#endif
                   global const uchar* factors, global const float* x, global float* out,
                   uint quads, uint words, uint words_per_group, uint factor_type) {
  const uint lane = get_local_id(0), lanes = get_local_size(0);
  const uint slice = get_local_id(1), slices = get_local_size(1);
  const size_t first_row = get_global_id(2) * ROWS;
  // Items past the last quad repeat it, since all must reach the barrier.
  const uint quad = min((uint)get_global_id(0), quads - 1);

  float4 sums[ROWS];
  for (int row = 0; row < ROWS; ++row) sums[row] = 0.0f;

  const uint share = (words + slices - 1) / slices;
  const uint end = min(words, (slice + 1) * share);
  for (uint word = slice * share; word < end;) {
    const uint group = word / words_per_group;
    const float4 scale = load_factors(factors, factor_type, (size_t)2 * group * quads + quad);
    const float4 offset =
        load_factors(factors, factor_type, ((size_t)2 * group + 1) * quads + quad);

    for (const uint stop = min(end, (group + 1) * words_per_group); word < stop; ++word) {
      const size_t at = (size_t)word * quads + quad;
      const uint4 words0 = convert_uint4(vload4(at, plane0));
#if WIDTH1
      const uint4 words1 = convert_uint4(vload4(at, plane1));
#endif
#if WIDTH2
      const uint4 words2 = convert_uint4(vload4(at, plane2));
#endif
#pragma unroll
      for (uint j = 0; j < 8; ++j) {
        uint4 codes = PIECE(words0, WIDTH0, j, 0);
#if WIDTH1
        codes |= PIECE(words1, WIDTH1, j, WIDTH0);
#endif
#if WIDTH2
        codes |= PIECE(words2, WIDTH2, j, WIDTH0 + WIDTH1);
#endif
        const float4 w = convert_float4(as_int4(codes)) * scale + offset;
        for (int row = 0; row < ROWS; ++row) {
          sums[row] += w * x[((first_row + row) * words + word) * 8 + j];
        }
      }
    }
  }

  local float4 partial[ROWS][MAX_ITEMS];
  for (int row = 0; row < ROWS; ++row) partial[row][slice * lanes + lane] = sums[row];
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_global_id(0) >= quads) return;
  for (uint row = slice; row < ROWS; row += slices) {
    float4 total = 0.0f;
    for (uint other = 0; other < slices; ++other) total += partial[row][other * lanes + lane];
    vstore4(total, (first_row + row) * quads + quad, out);
  }
}
