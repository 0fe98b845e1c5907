// Reads scales and offsets, in either format, and tables.
#pragma once

#include "vectors.h"

namespace bitlathe::cpu {
namespace {

template <class Isa>
constexpr int kPanelVectors = kPanelOutputs / Isa::kLanes;

// Of one group, for each output of a panel.
template <class Isa>
struct Factors {
  typename Isa::Floats scales[kPanelVectors<Isa>], offsets[kPanelVectors<Isa>];
};

// Works out factors in registers, such that a weight is `scale * (level - Centre) + offset`.
template <class Isa, int Centre = 0>
class FactorReader {
  using Floats = typename Isa::Floats;
  static constexpr int kVectors = kPanelVectors<Isa>;

 public:
  FactorReader(const Layout& layout, Affine affine)
      : dtype_(layout.factor_dtype),
        is_usual_(layout.is_plain && dtype_ == Dtype::float16),
        has_two_levels_(layout.shared_factor_bytes != 0),
        has_offsets_(layout.has_offsets),
        step_(affine.step),
        base_(affine.base + Centre * affine.step) {}

  BITLATHE_INLINE Factors<Isa> read(const std::byte* panel, FactorPlace place) const {
    Factors<Isa> out;
    if (is_usual_) [[likely]] {
      read_floats(panel + place.own_at, Dtype::float16, 0, out.scales);
      read_floats(panel + place.own_at, Dtype::float16, kPanelOutputs, out.offsets);
      if constexpr (Centre != 0) add_base(out);
      return out;
    }
    read_stored(panel, place, 0, out.scales);
    BITLATHE_FOR(v, kVectors) out.offsets[v] = Floats{};
    if (has_offsets_) read_stored(panel, place, kPanelOutputs, out.offsets);
    add_base(out);
    BITLATHE_FOR(v, kVectors) out.scales[v] *= step_;
    return out;
  }

  // The scales, or from `first` = kPanelOutputs the offsets, before the weight's Affine.
  BITLATHE_INLINE void read_stored(const std::byte* panel, FactorPlace place, int first,
                                   Floats* out) const {
    const std::byte* floats = panel + (has_two_levels_ ? place.shared_at : place.own_at);
    if (dtype_ == Dtype::float16) [[likely]] {
      read_floats(floats, Dtype::float16, first, out);
    } else if (dtype_ == Dtype::float32) {
      read_floats(floats, Dtype::float32, first, out);
    } else {
      read_floats(floats, Dtype::bfloat16, first, out);
    }
    if (!has_two_levels_) return;
    BITLATHE_FOR(v, kVectors) {
      const auto multiples = Isa::from_int8(panel + place.own_at + first + v * Isa::kLanes);
      out[v] *= __builtin_convertvector(multiples, Floats);
    }
  }

 private:
  BITLATHE_INLINE static void read_floats(const std::byte* from, Dtype dtype, int first,
                                          Floats* out) {
    BITLATHE_FOR(v, kVectors) {
      out[v] = load_floats<Isa>(from + (first + v * Isa::kLanes) * size_of(dtype), dtype);
    }
  }

  BITLATHE_INLINE void add_base(Factors<Isa>& factors) const {
    BITLATHE_FOR(v, kVectors) {
      factors.offsets[v] =
          Isa::multiply_add(factors.scales[v], splat<Isa>(base_), factors.offsets[v]);
    }
  }

  Dtype dtype_;
  bool is_usual_, has_two_levels_, has_offsets_;
  float step_, base_;
};

// Walks a panel's groups in order.
class GroupWalk {
 public:
  GroupWalk(const Layout& layout, FactorPlace place, int64_t run_left, int64_t group_left)
      : layout_(layout), place_(place), run_left_(run_left), group_left_(group_left) {}

  BITLATHE_INLINE FactorPlace place() const { return place_; }

  // Returns whether the inputs that follow belong to another group.
  BITLATHE_INLINE bool pass(int inputs) {
    group_left_ -= inputs;
    if (group_left_ > 0) return false;
    group_left_ = layout_.group;
    place_.own_at += layout_.group_factor_bytes;
    if (--run_left_ == 0) {
      run_left_ = layout_.run_groups;
      place_ = {place_.own_at, place_.own_at + layout_.shared_factor_bytes};
    }
    return true;
  }

 private:
  const Layout& layout_;
  FactorPlace place_;
  int64_t run_left_, group_left_;
};

template <class Isa>
[[gnu::noinline]] typename Isa::Floats look_up_each(const float* table, typename Isa::Ints codes) {
  typename Isa::Floats values{};
  for (int i = 0; i < Isa::kLanes; ++i) values[i] = table[codes[i]];
  return values;
}

// The codes as floats, or their entries if there is a table.
template <class Isa, int Bits>
BITLATHE_INLINE typename Isa::Floats levels_of(const Table* table, typename Isa::Ints codes) {
  if (!table) [[likely]]
    return __builtin_convertvector(codes, typename Isa::Floats);
  if constexpr (Bits <= 4 && requires { Isa::look_up(table->floats, codes); }) {
    return Isa::look_up(table->floats, codes);
  } else {
    return look_up_each<Isa>(table->floats, codes);
  }
}

}  // namespace
}  // namespace bitlathe::cpu
