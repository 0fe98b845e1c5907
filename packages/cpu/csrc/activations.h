// Prepares activations for a method's kernels. No row has a say in what becomes of another.
#pragma once

#include "multiply.h"
#include "plan.h"

namespace bitlathe::cpu {

class Activations {
 public:
  Activations(const Product& product, const Plan& plan) : product_(product), plan_(plan) {}

  // Whether preparing `other` would give the same bytes.
  bool serves(const Activations& other) const;

  // The scratch memory that it needs, in whole lines.
  int64_t bytes() const;
  void place_at(std::byte* scratch) { scratch_ = scratch; }

  // Threads take whole bands, since the rows of a band share cache lines.
  int64_t bands() const { return ceil_div(product_.rows, plan_.band_rows); }
  int64_t band_values() const { return plan_.band_rows * product_.weight.k; }
  void prepare(const Kernels& kernels, int64_t band) const;

  // These start at a row. Spans are [band][span][row], and gains are null where there are none.
  const std::byte* spans(int64_t row) const { return first_span() + row * plan_.row_bytes; }
  const float* gains(int64_t row) const { return plan_.method->rounds ? gain_at(row) : nullptr; }
  Outliers outliers(int64_t row) const {
    return {list_at(row), count_at(row), plan_.most_outliers};
  }

 private:
  // The scratch holds the lists of outliers, their counts, the gains, and the spans.
  Outlier* list_at(int64_t row) const {
    return reinterpret_cast<Outlier*>(scratch_) + row * plan_.most_outliers;
  }
  int64_t* count_at(int64_t row) const {
    return reinterpret_cast<int64_t*>(list_at(product_.rows)) + row;
  }
  float* gain_at(int64_t row) const {
    return reinterpret_cast<float*>(count_at(product_.rows)) + row;
  }
  int64_t spans_at() const {
    const int64_t bytes = product_.rows * (scratch_bytes_of_row(plan_) - plan_.row_bytes);
    return ceil_div(bytes, kLineBytes) * kLineBytes;
  }
  std::byte* first_span() const { return scratch_ + spans_at(); }

  Row survey(const Kernels& kernels, int64_t row) const;

  const Product& product_;
  const Plan& plan_;
  std::byte* scratch_ = nullptr;
};

}  // namespace bitlathe::cpu
