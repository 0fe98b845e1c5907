#include "activations.h"

namespace bitlathe::cpu {
namespace {

// Times a row's mean magnitude. About one in 300 of a language model's activations is larger.
constexpr float kOutlierSize = 10;

// Moves a row from the ends of float32's range, where its scales or sums would leave it.
float gain_for(float peak) { return peak < 0x1p-70f ? 0x1p48f : peak > 0x1p70f ? 0x1p-48f : 1; }

bool place_factors_alike(const Layout& a, const Layout& b) {
  return a.group == b.group && a.run_groups == b.run_groups &&
         a.group_factor_bytes == b.group_factor_bytes &&
         a.shared_factor_bytes == b.shared_factor_bytes;
}

}  // namespace

bool Activations::serves(const Activations& other) const {
  const Product &a = product_, &b = other.product_;
  return a.x == b.x && a.rows == b.rows && a.weight.k == b.weight.k &&
         plan_.method->prepare == other.plan_.method->prepare &&
         plan_.band_rows == other.plan_.band_rows &&
         place_factors_alike(*a.weight.layout, *b.weight.layout);
}

int64_t Activations::bytes() const {
  // A matrix unit reads a whole band, however few rows the last one has.
  const int64_t spans =
      product_.rows * plan_.row_bytes + plan_.band_rows * plan_.method->span_bytes;
  return spans_at() + ceil_div(spans, kLineBytes) * kLineBytes;
}

// Notes a row's gain and its outliers.
Row Activations::survey(const Kernels& kernels, int64_t row) const {
  const Layout& layout = *product_.weight.layout;
  const Values values = product_.x.values(row);
  if (!plan_.method->rounds) return {values, layout.k, 1, 0};
  const Survey found =
      kernels.survey(values, layout.k, kOutlierSize, plan_.most_outliers, list_at(row));
  const float gain = *gain_at(row) = gain_for(found.peak);
  *count_at(row) = found.count;
  for (Outlier& outlier : std::span(list_at(row), found.count)) {
    outlier.value *= gain;
    outlier.place = place_of(layout, outlier.column / layout.group);
  }
  return {values, layout.k, gain, found.limit * gain};
}

void Activations::prepare(const Kernels& kernels, int64_t band) const {
  const Method& method = *plan_.method;
  const int64_t first = band * plan_.band_rows;
  const int64_t rows = std::min(plan_.band_rows, product_.rows - first);
  std::byte* spans = first_span() + first * plan_.row_bytes;
  for (int64_t i = 0; i < rows; ++i) {
    method.prepare(survey(kernels, first + i), spans + i * method.span_bytes,
                   product_.weight.layout->padded_k / method.span, rows * method.span_bytes);
  }
}

}  // namespace bitlathe::cpu
