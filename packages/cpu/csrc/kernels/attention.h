// Attention over a paged cache, a page at a time, with a running softmax.
//
// Keys lie across the lanes by position and values by dimension, so both products are the same
// loop, which broadcasts one side and never sums across lanes.
#pragma once

#include "lanes.h"
#include "tile.h"

namespace bitlathe::cpu {
namespace {

// Positions within the pages at hand.
struct Range {
  int64_t begin, end;
};

BITLATHE_INLINE Partial& partial_of(const Queries& queries, int64_t query) {
  const int64_t bytes = sizeof(Partial) + queries.width * sizeof(float);
  return *reinterpret_cast<Partial*>(queries.partials + query * bytes);
}

BITLATHE_INLINE float* sums_of(const Queries& queries, int64_t query) {
  return reinterpret_cast<float*>(&partial_of(queries, query) + 1);
}

// Which of `length` positions from `start` lie in a query's window, counted from `start`.
BITLATHE_INLINE Range seen_among(const Queries& queries, int64_t query, int64_t start,
                                 int64_t length) {
  const int64_t end = (queries.first + query) / queries.heads + 1 - start;
  const auto clamp = [&](int64_t at) { return at < 0 ? 0 : at > length ? length : at; };
  return {clamp(end - queries.window), clamp(end)};
}

// Of all the scores, those that are not seen or are masked get no weight. `mask` may be null.
BITLATHE_INLINE void hide(float* scores, Range all, Range seen, const uint8_t* mask) {
  constexpr float kHidden = -__builtin_inff();
  for (int64_t i = all.begin; i < seen.begin; ++i) scores[i] = kHidden;
  for (int64_t i = seen.end; i < all.end; ++i) scores[i] = kHidden;
  for (int64_t i = seen.begin; mask && i < seen.end; ++i) {
    if (!mask[i]) scores[i] = kHidden;
  }
}

template <class Isa, CacheType kType>
struct Attention {
  using Floats = typename Isa::Floats;

  static constexpr int kSize = size_of(kType);
  static constexpr int kVectors = kTileVectors<Isa>, kFloats = kVectors * Isa::kLanes;

  struct Page {
    const std::byte *keys, *next_keys;
    const float* scales;  // of the keys, and then of the values
    int64_t position;     // of its first
    const uint8_t* mask;  // from there, or null if it hides nothing
  };

  BITLATHE_INLINE static Range seen_by(const Queries& queries, int64_t query, const Page& page) {
    return seen_among(queries, query, page.position, kPagePositions);
  }

  BITLATHE_INLINE static Floats read(const std::byte* from) {
    if (kType == CacheType::int8) return __builtin_convertvector(Isa::from_int8(from), Floats);
    return load_floats<Isa>(from, kType == CacheType::float16 ? Dtype::float16 : Dtype::float32);
  }

  // Adds a[r][i] * b[i][:] to sums[r][:] for each i. It prefetches as much as it reads, in order,
  // which the processor would not: b is read in strips.
  template <int Rows, int Count>
  BITLATHE_INLINE static void accumulate(const float* a, int64_t a_stride, const std::byte* b,
                                         int64_t b_stride, int64_t depth, const std::byte* next,
                                         Floats (*sums)[Count]) {
    constexpr int kBytes = Count * Isa::kLanes * kSize;
    for (int64_t i = 0; i < depth; ++i, b += b_stride) {
      for (int at = 0; at < kBytes; at += kLineBytes) prefetch(next, i * kBytes + at);
      Floats row[Count];
      BITLATHE_FOR(v, Count) row[v] = read(b + v * Isa::kLanes * kSize);
      BITLATHE_FOR(r, Rows) {
        BITLATHE_FOR(v, Count) sums[r][v] += row[v] * a[r * a_stride + i];
      }
    }
  }

  // Turns one query's scores into weights, and returns the factor for its earlier sums. It is not
  // inlined, so that every number of rows has the very same arithmetic.
  [[gnu::noinline, gnu::flatten]] static float weigh(float* scores, Range seen, const Page& page,
                                                     float cap, Partial& partial) {
    for (int i = 0; i < kPagePositions; i += Isa::kLanes) {
      const Floats scaled = load<Floats>(scores + i) * load<Floats>(page.scales + i);
      store(scores + i, cap == 0 ? scaled : capped<Isa>(scaled, cap));
    }
    hide(scores, {0, kPagePositions}, seen, page.mask);
    Floats top = Floats{} + partial.peak, total{};
    for (int i = 0; i < kPagePositions; i += Isa::kLanes) {
      top = Larger{}(load<Floats>(scores + i), top);
    }
    const float peak = reduce(top, Larger{});
    for (int i = 0; i < kPagePositions; i += Isa::kLanes) {
      const Floats weights = exponential<Isa>(load<Floats>(scores + i) - peak);
      store(scores + i, weights * load<Floats>(page.scales + kPagePositions + i));
      total += weights;
    }
    const float factor = exponential<Isa>(Floats{} + (partial.peak - peak))[0];
    partial.peak = peak;
    partial.total = partial.total * factor + reduce(total, Sum{});
    return factor;
  }

  // Adds the weighted values to `Count` vectors of each query's sums, from dimension `at`.
  template <int Rows, int Count>
  BITLATHE_INLINE static void add_values(const Queries& queries, int64_t first, const Page& page,
                                         Range seen, const float* weights, const float* factors,
                                         int64_t at) {
    const int64_t width = queries.width;
    Floats sums[Rows][Count];
    BITLATHE_FOR(r, Rows) {
      const float* from = sums_of(queries, first + r) + at;
      BITLATHE_FOR(v, Count) sums[r][v] = pinned(load<Floats>(from + v * Isa::kLanes) * factors[r]);
    }
    const std::byte* values = page.keys + ((kPagePositions + seen.begin) * width + at) * kSize;
    accumulate<Rows, Count>(weights + seen.begin, kPagePositions, values, width * kSize,
                            seen.end - seen.begin, page.next_keys + at * kPagePositions * kSize,
                            sums);
    BITLATHE_FOR(r, Rows) {
      float* to = sums_of(queries, first + r) + at;
      BITLATHE_FOR(v, Count) store(to + v * Isa::kLanes, sums[r][v]);
    }
  }

  template <int Rows>
  [[gnu::flatten]] static void attend_page(const Queries& queries, int64_t first,
                                           const Page& page) {
    const Range seen{seen_by(queries, first, page).begin,
                     seen_by(queries, first + Rows - 1, page).end};
    if (seen.begin >= seen.end) return;
    const int64_t dim = queries.dim, width = queries.width;

    alignas(kLineBytes) float scores[Rows * kPagePositions];
    for (int64_t at = seen.begin / kFloats * kFloats; at < seen.end; at += kFloats) {
      Floats sums[Rows][kVectors] = {};
      accumulate<Rows, kVectors>(queries.values + first * dim, dim, page.keys + at * kSize,
                                 kPagePositions * kSize, dim,
                                 page.keys + (kPagePositions + at) * width * kSize, sums);
      BITLATHE_FOR(r, Rows) {
        BITLATHE_FOR(v, kVectors) {
          store(scores + r * kPagePositions + at + v * Isa::kLanes, sums[r][v]);
        }
      }
    }
    float factors[Rows];
    for (int r = 0; r < Rows; ++r) {
      factors[r] = weigh(scores + r * kPagePositions, seen_by(queries, first + r, page), page,
                         queries.cap, partial_of(queries, first + r));
    }
    int64_t at = 0;
    for (; at + kFloats <= width; at += kFloats) {
      add_values<Rows, kVectors>(queries, first, page, seen, scores, factors, at);
    }
    for (; kFloats > kWidthMultiple && at < width; at += Isa::kLanes) {
      add_values<Rows, 1>(queries, first, page, seen, scores, factors, at);
    }
  }

  [[gnu::flatten]] static void attend(const Queries& queries) {
    for (int64_t query = 0; query < queries.count; ++query) {
      partial_of(queries, query) = {.peak = -__FLT_MAX__, .total = 0};
      __builtin_memset(sums_of(queries, query), 0, queries.width * sizeof(float));
    }
    void (*by_rows[Isa::kRows])(const Queries&, int64_t, const Page&);
    unroll<Isa::kRows>([&](auto i) { by_rows[i] = attend_page<i + 1>; });
    const int64_t rows = ceil_div(queries.count, ceil_div(queries.count, Isa::kRows));

    for (int64_t index = queries.first_page; index < queries.end_page; ++index) {
      const std::byte* keys = queries.pages[index] + queries.head_at;
      const int64_t scales_at = 2 * kPagePositions * queries.width * kSize;
      Page page{.keys = keys,
                .next_keys = queries.pages[index + (index < queries.last_page)] + queries.head_at,
                .scales = reinterpret_cast<const float*>(keys + scales_at),
                .position = index * kPagePositions,
                .mask = nullptr};
      const int64_t end = seen_by(queries, queries.count - 1, page).end;
      for (int at = 0; at < 2 * kPagePositions * 4; at += kLineBytes) {
        prefetch(page.next_keys, scales_at + at);
      }
      // What was never written may be subnormal numbers, which some processors are slow to
      // multiply.
      alignas(kLineBytes) float written[2 * kPagePositions];
      if (end < kPagePositions) {
        for (int i = 0; i < 2 * kPagePositions; ++i) {
          written[i] = i % kPagePositions < end ? page.scales[i] : 0;
        }
        page.scales = written;
      }
      if (queries.mask && __builtin_memchr(queries.mask + page.position, 0, end)) {
        page.mask = queries.mask + page.position;
      }
      for (int64_t first = 0; first < queries.count; first += rows) {
        const int64_t left = queries.count - first;
        by_rows[(left < rows ? left : rows) - 1](queries, first, page);
      }
    }
  }
};

template <class Isa>
void attend(const Queries& queries) {
  switch (queries.type) {
    case CacheType::float32:
      return Attention<Isa, CacheType::float32>::attend(queries);
    case CacheType::float16:
      return Attention<Isa, CacheType::float16>::attend(queries);
    case CacheType::int8:
      return Attention<Isa, CacheType::int8>::attend(queries);
  }
}

// A part that saw nothing changes no bit of the other.
template <class Isa>
[[gnu::flatten]] void merge(const Partial* later, int64_t width, Partial* all) {
  using Floats = typename Isa::Floats;
  const float peak = Larger{}(later->peak, all->peak);
  const Floats factors = exponential<Isa>(Floats{all->peak - peak, later->peak - peak});
  all->peak = peak;
  all->total = all->total * factors[0] + later->total * factors[1];
  const auto* from = reinterpret_cast<const float*>(later + 1);
  auto* to = reinterpret_cast<float*>(all + 1);
  for (int64_t i = 0; i < width; i += Isa::kLanes) {
    store(to + i, load<Floats>(to + i) * factors[0] + load<Floats>(from + i) * factors[1]);
  }
}

template <class Isa>
[[gnu::flatten]] float encode(const float* x, int64_t count, CacheType type, std::byte* out) {
  using Part = Stretch<Isa>;
  typename Isa::Ints top{};
  each_stretch<Isa>(count, [&](Part part) { top = Larger{}(top, magnitude<Isa>(part.read(x))); });
  const float peak = __builtin_bit_cast(float, reduce(top, Larger{}));
  if (type == CacheType::int8) {
    const float factor = peak > 0x1p-100f ? 127 / peak : 0;
    each_stretch<Isa>(count, [&](Part part) {
      const auto codes = peak <= __FLT_MAX__ ? nearest<Isa>(part.read(x) * factor) : top & 0;
      for (int i = 0; i < part.count; ++i) out[part.at + i] = static_cast<std::byte>(codes[i]);
    });
    return peak / 127;
  }
  // float16 keeps 11 bits of a vector whose largest value lies between these.
  const bool is_unfit =
      (peak < 0x1p-6f && peak > 0x1p-100f) || (peak > 0x1p15f && peak <= __FLT_MAX__);
  const Dtype dtype = type == CacheType::float16 ? Dtype::float16 : Dtype::float32;
  const float power = __builtin_bit_cast(float, __builtin_bit_cast(int32_t, peak) & 0x7f800000);
  const float scale = is_unfit && dtype == Dtype::float16 ? power : 1;
  each_stretch<Isa>(count, [&](Part part) { part.write(out, dtype, part.read(x) * (1 / scale)); });
  return scale;
}

}  // namespace
}  // namespace bitlathe::cpu
