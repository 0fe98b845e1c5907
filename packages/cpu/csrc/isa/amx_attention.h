// Attention for many queries on the tile unit, a few pages at a time, with a running softmax.
//
// Every operand is split into two bfloat16 parts, and a product is the sum of three of the four
// products of parts. That keeps about 15 bits, so the cache's float16 remains the only rounding.
#pragma once

#include "../kernels/attention.h"
#include "amx.h"

namespace bitlathe::cpu {
namespace {

class TileAttention : TileUnit {
 public:
  static int64_t scratch_bytes(int64_t width) {
    const int64_t depth = ceil_div(width, kSide) * kSide;
    return (2 * (kUnitQueries + kPositions) * depth + kSide * kScoreStride) * sizeof(float);
  }

  [[gnu::flatten]] static void attend(const Queries& queries, std::byte* scratch) {
    enter();
    TileAttention(queries, reinterpret_cast<float*>(scratch)).run();
    leave();
  }

 private:
  static constexpr int64_t kPositions = 4 * kPagePositions;  // that are split at a time
  static constexpr int64_t kScoreStride = kPositions + kLanes;
  static constexpr int64_t kSquare = kSide * kSide;
  static constexpr int64_t kHalfBytes = size_of(Dtype::float16);

  TileAttention(const Queries& task, float* scratch)
      : task_(task),
        depth_(ceil_div(task.width, kSide) * kSide),
        rows_(ceil_div(task.count, kSide) * kSide),
        queries_(scratch),
        sums_(queries_ + rows_ * depth_),
        keys_(sums_ + rows_ * depth_),
        values_(keys_ + kPositions * depth_),
        scores_(values_ + kPositions * depth_) {}

  BITLATHE_INLINE void run() {
    __builtin_memset(queries_, 0, 2 * rows_ * depth_ * sizeof(float));
    for (int64_t query = 0; query < task_.count; ++query) {
      float* row = queries_ + query * depth_;
      __builtin_memcpy(row, task_.values + query * task_.dim, task_.dim * sizeof(float));
      for (float* at = row; at < row + depth_; at += kSide) {
        split(load<Floats>(at), load<Floats>(at + kLanes), at, at + kLanes);
      }
      partial_of(task_, query) = {.peak = -__FLT_MAX__, .total = 0};
    }
    const int64_t end = seen_among(task_, task_.count - 1, 0, task_.end_page * kPagePositions).end;
    for (start_ = task_.first_page * kPagePositions; start_ < end; start_ += kPositions) {
      length_ = Smaller{}(kPositions, end - start_);
      const bool hides = task_.mask && __builtin_memchr(task_.mask + start_, 0, length_);
      mask_ = hides ? task_.mask + start_ : nullptr;
      for (int64_t at = 0; at < length_; at += kSide) split_cache(at);
      for (int64_t first = 0; first < task_.count; first += kSide) attend_band(first);
    }
    for (int64_t query = 0; query < task_.count; ++query) {
      __builtin_memcpy(sums_of(task_, query), sums_ + query * depth_, task_.width * sizeof(float));
    }
  }

  BITLATHE_INLINE Range seen_by(int64_t query) const {
    return seen_among(task_, query, start_, length_);
  }

  BITLATHE_INLINE static void split(Floats first, Floats second, float* high, float* low) {
    const auto rest = [](Floats x) { return Words(x - Floats(Words(x) & 0xffff0000)); };
    store(high, pair(Words(first), Words(second)));
    store(low, pair(rest(first), rest(second)));
  }

  // Float16 [lines][columns] to [high, low][2 registers]. All else in the square becomes zero.
  BITLATHE_INLINE static void split_square(const std::byte* from, int64_t stride, Range lines,
                                           int64_t columns, float* to) {
    for (int64_t column = 0; column < kSide; column += kLanes) {
      const auto read = [&](int64_t i) {
        if (i < lines.begin || i >= lines.end || column >= columns) return Floats{};
        return load_floats<TileUnit>(from + (i * stride + column) * kHalfBytes, Dtype::float16);
      };
      for (int i = 0; i < kLines; ++i, to += kLanes) {
        split(read(i), read(kLines + i), to, to + kSquare / 2);
      }
    }
  }

  BITLATHE_INLINE void split_cache(int64_t at) {
    const int64_t width = task_.width, slot = at % kPagePositions;
    const std::byte* keys = task_.pages[(start_ + at) / kPagePositions] + task_.head_at;
    const std::byte* values = keys + (kPagePositions + slot) * width * kHalfBytes;
    // What precedes the window may never have been written, and a NaN survives a weight of zero.
    const Range written{seen_by(0).begin - at, length_ - at};
    for (int64_t i = 0; i < depth_; i += kSide) {
      split_square(keys + (i * kPagePositions + slot) * kHalfBytes, kPagePositions,
                   {0, task_.dim - i}, kSide, keys_ + at * depth_ + i * kSide);
      split_square(values + i * kHalfBytes, width, written, width - i,
                   values_ + i * kPositions + at * kSide);
    }
  }

  // Adds a @ b to the sums. The rows of a hold [high, low] for each 32 values, and b holds squares.
  BITLATHE_INLINE static void accumulate(const float* a, int64_t stride, const float* b,
                                         int64_t depth) {
    constexpr int64_t kRegister = kLines * kLanes;
    const int64_t bytes = stride * sizeof(float);
    for (const float* end = a + depth; a < end; a += kSide, b += kSquare) {
      _tile_loadd(4, a + kLanes, bytes);
      _tile_stream_loadd(6, b, kLineBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_stream_loadd(7, b + kRegister, kLineBytes);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, a + kLines * stride + kLanes, bytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);

      _tile_loadd(4, a, bytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, a + kLines * stride, bytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);

      _tile_stream_loadd(6, b + 2 * kRegister, kLineBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(2, 5, 6);
      _tile_stream_loadd(7, b + 3 * kRegister, kLineBytes);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
  }

  // exp(x) within 5e-6, for x up to 0. Below -64 it is zero.
  BITLATHE_INLINE static Floats weight_of(Floats x) {
    constexpr float kLog2E = 1.44269504f, kRounder = 0x1.8p23f + 127;
    const Floats rounded = x * kLog2E + kRounder;  // whose low bits are the result's exponent
    const Floats r = x * kLog2E - (rounded - kRounder);
    const Floats series =
        (((r * 0.0096004092f + 0.055916977f) * r + 0.24023719f) * r + 0.69312198f) * r + 1.0f;
    return x < -64.0f ? Floats{} : series * Floats(Words(rounded) << 23);
  }

  // Turns one query's scores into split weights, and scales its earlier sums to match.
  BITLATHE_INLINE void weigh(int64_t query, Range band, float* scores) const {
    hide(scores, band, seen_by(query), mask_);
    Partial& partial = partial_of(task_, query);
    Floats top = Floats{} + partial.peak, total{};
    for (float* at = scores + band.begin; at < scores + band.end; at += kSide) {
      top = Larger{}(Larger{}(load<Floats>(at), load<Floats>(at + kLanes)), top);
    }
    const float peak = reduce(top, Larger{});
    for (float* at = scores + band.begin; at < scores + band.end; at += kSide) {
      const Floats first = weight_of(load<Floats>(at) - peak);
      const Floats second = weight_of(load<Floats>(at + kLanes) - peak);
      split(first, second, at, at + kLanes);
      total += first + second;
    }
    const Floats factor = exponential<TileUnit>(Floats{} + (partial.peak - peak));
    partial.peak = peak;
    partial.total = partial.total * factor[0] + reduce(total, Sum{});
    float* sums = sums_ + query * depth_;
    for (int64_t i = 0; i < depth_; i += kLanes) store(sums + i, load<Floats>(sums + i) * factor);
  }

  BITLATHE_INLINE void attend_band(int64_t first) const {
    const int64_t rows = Smaller{}(int64_t{kSide}, task_.count - first);
    const Range band{seen_by(first).begin / kSide * kSide,
                     ceil_div(seen_by(first + rows - 1).end, kSide) * kSide};
    if (band.begin >= band.end) return;
    for (int64_t at = band.begin; at < band.end; at += kSide) {
      zero_sums();
      accumulate(queries_ + first * depth_, depth_, keys_ + at * depth_, depth_);
      store_sums(scores_ + at, kScoreStride);
    }
    for (int64_t r = 0; r < rows; ++r) weigh(first + r, band, scores_ + r * kScoreStride);
    for (int64_t i = 0; i < depth_; i += kSide) {
      load_sums(sums_ + first * depth_ + i, depth_);
      accumulate(scores_ + band.begin, kScoreStride, values_ + i * kPositions + band.begin * kSide,
                 band.end - band.begin);
      store_sums(sums_ + first * depth_ + i, depth_);
    }
  }

  const Queries& task_;
  const int64_t depth_, rows_;  // a head's width and the queries, padded
  float *const queries_, *const sums_, *const keys_, *const values_, *const scores_;
  int64_t start_ = 0, length_ = 0;  // of the positions that are split
  const uint8_t* mask_ = nullptr;   // from there, or null if it hides nothing
};

}  // namespace
}  // namespace bitlathe::cpu
