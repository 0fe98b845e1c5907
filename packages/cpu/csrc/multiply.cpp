// Walks multiplications as their plans say, and hands the pieces to the kernels.
#include "multiply.h"

#include <optional>

#include "activations.h"
#include "isa.h"
#include "operators.h"

namespace bitlathe::cpu {
namespace {

// How far a lone band prefetches ahead of itself: about what memory delivers within its latency.
constexpr int64_t kPrefetchBytes = 2 << 10;
// Each claim starts with a wait for memory, so it should cover at least this much of a weight.
constexpr int64_t kClaimBytes = 512 << 10;
constexpr int64_t kDenseTaskRows = 48;

// One product, as a list of tasks. Its `cost` is in bytes of weight, times the rows that use them.
class Tasks {
 public:
  Tasks(const Context& context, const Product& product, const Tasks* previous)
      : kernels_(context.kernels), product_(product), first_(previous ? previous->end() : 0) {
    const Weight& weight = product.weight;
    if (!weight.layout) {
      task_rows_ = even_part(product.rows, kDenseTaskRows, 1);
      across_ = ceil_div(weight.n, kPanelOutputs);
      cost_ = kPanelOutputs * weight.k * size_of(weight.dtype) * task_rows_;
      return;
    }
    method_ = &method_for(kernels_, *weight.layout, context.exact, product.rows);
    plan_.emplace(*weight.layout, *method_, product.rows, context.team.size());
    task_rows_ = plan_->task_rows;
    across_ = plan_->tasks_across;
    cost_ = method_->panels * weight.layout->panel_code_bytes * task_rows_;
    activations_ = previous && prepares_like(*previous)
                       ? previous->activations_
                       : prepare(context, product, *method_, *plan_);
  }

  // The tasks of all products lie end to end, each as long as its cost.
  int64_t end() const { return first_ + ceil_div(product_.rows, task_rows_) * across_ * cost_; }
  int64_t least_claim() const { return cost_ * abreast(); }
  int64_t sums_floats() const { return task_rows_ * sums_stride(); }

  // Runs the tasks that start within [from, to).
  void run(int64_t from, int64_t to, float* sums) const {
    const auto task_at = [&](int64_t at) {
      return ceil_div(std::clamp(at, first_, end()) - first_, cost_);
    };
    if (to <= first_ || from >= end()) return;
    if (method_ && method_->enter) method_->enter();
    for (int64_t task = task_at(from), last = task_at(to); task < last;) {
      const int64_t row = task / across_ * task_rows_, panel = task % across_ * panels();
      const int64_t count = std::min(last - task, across_ - task % across_);
      const auto run = !method_        ? &Tasks::run_dense
                       : abreast() > 1 ? &Tasks::run_abreast
                                       : &Tasks::run_apart;
      (this->*run)(row, panel, count, sums);
      task += count;
    }
    if (method_ && method_->leave) method_->leave();
  }

 private:
  int panels() const { return method_ ? method_->panels : 1; }
  int abreast() const { return method_ ? method_->tiles_abreast : 1; }

  // A wide row gets a spare line, or a column's sums would compete for a few sets of the cache.
  int64_t sums_stride() const { return (abreast() * panels() + (abreast() > 1)) * kPanelOutputs; }

  bool prepares_like(const Tasks& other) const {
    return other.method_ && other.method_->prepare == method_->prepare &&
           other.plan_->band_rows == plan_->band_rows && other.product_.x == product_.x &&
           other.product_.rows == product_.rows && other.product_.weight.k == product_.weight.k;
  }

  void run_dense(int64_t row, int64_t first_panel, int64_t count, float* values) const {
    const Weight& weight = product_.weight;
    const Sums sums{values, kPanelOutputs, std::min(task_rows_, product_.rows - row)};
    for (int64_t panel = first_panel; panel < first_panel + count; ++panel) {
      const int64_t at = panel * kPanelOutputs * weight.k * size_of(weight.dtype);
      kernels_.multiply_dense({.weight = {weight.data + at, weight.dtype},
                               .outputs = outputs_of(panel, 1),
                               .k = weight.k,
                               .x = product_.x.floats(row),
                               .x_stride = product_.x.stride / int64_t{sizeof(float)}},
                              sums);
      finish(row, panel, 1, sums);
    }
  }

  // The panels of a tile lie `count` apart, so that each walks straight on through memory from one
  // task to the next.
  void run_apart(int64_t row, int64_t first_panel, int64_t count, float* values) const {
    const Layout& layout = *product_.weight.layout;
    const int64_t rows = std::min(task_rows_, product_.rows - row);
    Outliers outliers = activations_.outliers;
    outliers.values += row * outliers.count;

    for (int64_t first = first_panel; first < first_panel + count; ++first) {
      std::fill_n(values, sums_floats(), 0.0f);
      for (int64_t at = 0; at < layout.padded_k; at += plan_->tile_inputs) {
        multiply_tile(row, rows, first, count, at, values);
      }
      for (int i = 0; i < panels() && first + i * count < layout.panels; ++i) {
        const int64_t panel = first + i * count;
        const Sums sums{values + i * kPanelOutputs, sums_stride(), rows};
        if (outliers.count) {
          kernels_.add_outliers[layout.bits - 1](layout, product_.weight.data, panel, outliers,
                                                 sums);
        }
        finish(row, panel, 1, sums);
      }
    }
  }

  // Neighbouring tiles take the same activations in turn, and are written out as one stretch.
  void run_abreast(int64_t row, int64_t first_panel, int64_t count, float* values) const {
    const int64_t rows = std::min(task_rows_, product_.rows - row);
    const int64_t end = first_panel + count * panels(),
                  step = even_part(count, abreast(), 1) * panels();
    for (int64_t first = first_panel; first < end; first += step) {
      const int64_t width = std::min(step, end - first);
      for (int64_t at = 0; at < product_.weight.layout->padded_k; at += plan_->tile_inputs) {
        for (int64_t i = 0; i < width; i += panels()) {
          multiply_tile(row, rows, first + i, 1, at, values + i * kPanelOutputs,
                        next_spans_at(at, i / panels()));
        }
      }
      finish(row, first, width, {values, sums_stride(), rows});
    }
  }

  // Each of the tiles abreast prefetches its share of the activations that all of them take next.
  int64_t next_spans_at(int64_t at, int64_t turn) const {
    const int64_t k = product_.weight.layout->padded_k,
                  inputs = std::min(plan_->tile_inputs, k - at);
    return (at + inputs + turn * inputs / abreast()) % k / method_->span * method_->span_bytes;
  }

  void multiply_tile(int64_t first_row, int64_t rows, int64_t panel, int64_t panel_stride,
                     int64_t at, float* sums, int64_t next_at = 0) const {
    const Method& method = *method_;
    const Plan& plan = *plan_;
    alignas(kLineBytes) std::byte unpacked[kMaxTileBytes];
    GroupFactors expanded[kMaxPanels][kTileGroups + 1];  // a tile may start within a group
    const Tile tile = tile_at(panel, panel_stride, at, unpacked, expanded);
    if (plan.unpacks) method.unpack(tile);

    // Bands that share a tile also share the fetching of the next one.
    const int64_t bands = ceil_div(rows, plan.band_rows);
    const int loop_lines = method.loop_inputs / kBlockInputs * product_.weight.layout->bits;
    const bool is_alone = bands == 1 && !plan.unpacks;
    const bool is_unaided = is_alone && method.panels == 4 && streams_unaided();
    const int band_lines = is_unaided ? 0 : static_cast<int>(ceil_div(loop_lines, bands));
    const int64_t bytes_per_line = tile.inputs / method.loop_inputs * kLineBytes;
    const int64_t ahead =
        is_alone ? kPrefetchBytes / std::min(method.panels, 2) : loop_lines * bytes_per_line;
    const int64_t spans_at = at / method.span * method.span_bytes;
    int line = 0;
    for (int64_t row = 0; row < rows; row += plan.band_rows, line += band_lines) {
      const int count = static_cast<int>(std::min(plan.band_rows, rows - row));
      const auto from_unpacked = plan.unpacks ? method.from_unpacked[count - 1] : nullptr;
      const std::byte* spans = activations_.spans + (first_row + row) * plan.row_bytes;
      const Band band{
          .spans = spans + spans_at * count,
          .rows = count,
          .sums = sums + row * sums_stride(),
          .prefetch_at = ahead + line * bytes_per_line,
          .prefetch_lines = std::min(band_lines, loop_lines - line),
          .sums_stride = sums_stride(),
          .is_first = at == 0,
          .next_spans = spans + next_at * count,
      };
      const bool is_compact = !plan.expands && !tile.layout->is_plain;
      const auto from_codes = is_compact ? method.from_compact : method.from_codes[count - 1];
      (from_unpacked ? from_unpacked : from_codes)(tile, band);
    }
  }

  Tile tile_at(int64_t first_panel, int64_t panel_stride, int64_t at, std::byte* unpacked,
               GroupFactors (*expanded)[kTileGroups + 1]) const {
    const Layout& layout = *product_.weight.layout;
    Tile tile{.codes = {},
              .factors = {},
              .factor_dtype = plan_->expands ? Dtype::float32 : layout.factor_dtype,
              .table = layout.table,
              .layout = &layout,
              .affine = method_->reads_table_bytes ? layout.table->of_bytes : layout.affine,
              .inputs = std::min(plan_->tile_inputs, layout.padded_k - at),
              .group = layout.group,
              .group_left = layout.group - at % layout.group,
              .unpacked = unpacked};
    const int64_t group = at / layout.group, end = ceil_div(at + tile.inputs, layout.group);
    for (int i = 0; i < method_->panels; ++i) {
      // Past the end, the last panel stands in, and its sums are dropped.
      const int64_t panel = std::min(first_panel + i * panel_stride, layout.panels - 1);
      tile.codes[i] = product_.weight.data + panel * layout.panel_code_bytes +
                      at / kBlockInputs * layout.bits * kLineBytes;
      const std::byte* factors =
          product_.weight.data + layout.factors_at + panel * layout.panel_factor_bytes;
      if (!plan_->expands) {
        tile.factors[i] = factors + group * layout.group_factor_bytes;
      } else {
        kernels_.expand_factors(layout, factors, group, end - group, tile.affine, expanded[i]);
        tile.factors[i] = reinterpret_cast<const std::byte*>(expanded[i]);
      }
    }
    return tile;
  }

  int outputs_of(int64_t panel, int64_t count) const {
    const int64_t left = product_.weight.n - panel * kPanelOutputs;
    return static_cast<int>(std::min<int64_t>(count * kPanelOutputs, left));
  }

  void finish(int64_t row, int64_t panel, int64_t count, const Sums& sums) const {
    const int64_t output = panel * kPanelOutputs;
    Values bias = product_.bias;
    if (bias.data) bias.data += output * size_of(bias.dtype);
    kernels_.finish(sums, {.gains = activations_.gains ? activations_.gains + row : nullptr,
                           .bias = bias,
                           .out = product_.out.row(row) + output * size_of(product_.out.dtype),
                           .stride = product_.out.stride,
                           .dtype = product_.out.dtype,
                           .outputs = outputs_of(panel, count),
                           .adds = product_.adds,
                           .factor = product_.factor});
  }

  const Kernels& kernels_;
  const Product& product_;
  const Method* method_ = nullptr;  // unless the weight is quantized
  std::optional<Plan> plan_;
  Activations activations_{};
  int64_t first_, cost_, task_rows_, across_;
};

}  // namespace

void multiply(const Context& context, std::span<const Product> products) {
  if (products.empty()) return;
  const Arena::Scope scope(context.arena);
  const std::span lists(context.arena.take<Tasks>(products.size()), products.size());
  int64_t sums_floats = 0, least = kClaimBytes;
  for (size_t i = 0; i < lists.size(); ++i) {
    new (&lists[i]) Tasks(context, products[i], i ? &lists[i - 1] : nullptr);
    sums_floats = std::max(sums_floats, lists[i].sums_floats());
    least = std::max(least, lists[i].least_claim());
  }
  sums_floats += 2 * kLineBytes / sizeof(float);  // processors fetch lines in pairs
  float* sums = context.arena.take<float>(context.team.size() * sums_floats);

  const int64_t cost = lists.back().end(), members = context.team.size();
  // Claims of one size, so that a small product ends on every thread at once.
  least = ceil_div(cost, members * ceil_div(cost, members * least));
  context.team.share(cost, least, [&](int64_t begin, int64_t end, int member) {
    for (const Tasks& tasks : lists) tasks.run(begin, end, sums + member * sums_floats);
  });
}

void linear(const Operator& op, bool exact, const LinearArguments& arguments) {
  if (arguments.rows < 1) return;
  const Layout& layout = op.layout;
  const Method& method = method_for(op.kernels, layout, exact, arguments.rows);
  const int64_t at_once = rows_at_once(layout, method, arguments.rows);
  const Matrix x{const_cast<std::byte*>(arguments.x), layout.k * size_of(op.dtype), op.dtype};
  const Matrix out{arguments.out, layout.n * size_of(op.dtype), op.dtype};
  Arena& arena = Arena::of_this_thread();
  const Arena::Scope scope(arena);
  op.threads.lead(
      Plan(layout, method, arguments.rows, op.threads.count()).workers, [&](Team& team) {
        for (int64_t row = 0; row < arguments.rows; row += at_once) {
          const Product product{.weight = {arguments.weight, &layout, layout.n, layout.k},
                                .x = x.from_row(row),
                                .rows = std::min(at_once, arguments.rows - row),
                                .bias = {arguments.bias, op.dtype},
                                .out = out.from_row(row)};
          multiply({op.kernels, team, arena, exact}, {&product, 1});
        }
      });
}

}  // namespace bitlathe::cpu
