// Walks multiplications as their plans say, and hands the pieces to the kernels.
#include "multiply.h"

#include <optional>

#include "activations.h"
#include "operators.h"

namespace bitlathe::cpu {
namespace {

// How far a lone band prefetches ahead of itself: about what memory delivers within its latency.
constexpr int64_t kPrefetchBytes = 2 << 10;
constexpr int64_t kDenseTaskRows = 48;

// Items of one cost, on a line that those of all products share end to end.
struct Queue {
  int64_t first = 0, count = 0, cost = 1;

  int64_t end() const { return first + count * cost; }

  // The items that start within [from, to).
  std::pair<int64_t, int64_t> within(int64_t from, int64_t to) const {
    if (to <= first || from >= end()) return {};
    const auto item_at = [&](int64_t at) {
      return ceil_div(std::clamp(at, first, end()) - first, cost);
    };
    return {item_at(from), item_at(to)};
  }
};

// One product, as bands of rows to prepare and then tasks to run. It follows `previous`, if any.
class Tasks {
 public:
  Tasks(const Context& context, const Product& product, int threads, const Tasks* previous)
      : kernels_(context.kernels), product_(product) {
    if (previous) {
      bands_.first = previous->bands_.end();
      tasks_.first = previous->tasks_.end();
      scratch_at_ = scratch_end_ = previous->scratch_end_;
    }
    const Weight& weight = product.weight;
    if (weight.layout) {
      plan_.emplace(kernels_, *weight.layout, context.exact, product.rows, threads);
      task_rows_ = plan_->task_rows;
      across_ = plan_->tasks_across;
      tasks_.cost = task_cost(*weight.layout, *plan_);
      plan_activations(previous);
    } else {
      task_rows_ = even_part(product.rows, kDenseTaskRows, 1);
      across_ = ceil_div(weight.n, kPanelOutputs);
      tasks_.cost = kPanelOutputs * weight.k * size_of(weight.dtype) * task_rows_;
    }
    tasks_.count = ceil_div(product.rows, task_rows_) * across_;
  }
  Tasks(const Tasks&) = delete;

  const Queue& bands() const { return bands_; }
  const Queue& tasks() const { return tasks_; }
  int64_t scratch_end() const { return scratch_end_; }
  int64_t sums_floats() const { return task_rows_ * sums_stride(); }

  void place_in(std::byte* scratch) {
    if (activations_) activations_->place_at(scratch + scratch_at_);
  }

  void prepare(int64_t from, int64_t to) const {
    for (auto [band, end] = bands_.within(from, to); band < end; ++band) {
      activations_->prepare(kernels_, band);
    }
  }

  void run(int64_t from, int64_t to, float* sums) const {
    auto [task, end] = tasks_.within(from, to);
    if (task == end) return;
    const UnitKernels* unit = plan_ ? plan_->unit : nullptr;
    if (unit && unit->enter) unit->enter();
    while (task < end) {
      const int64_t row = task / across_ * task_rows_, panel = task % across_ * panels();
      const int64_t count = std::min(end - task, across_ - task % across_);
      plan_ ? run_quantized(row, panel, count, sums) : run_dense(row, panel, count, sums);
      task += count;
    }
    if (unit && unit->leave) unit->leave();
  }

 private:
  // Those of a tile.
  struct Panels {
    int64_t first, stride;
  };

  int panels() const { return plan_ ? plan_->method->panels : 1; }
  int64_t sums_stride() const { return panels() * kPanelOutputs; }

  void plan_activations(const Tasks* previous) {
    activations_.emplace(product_, *plan_);
    if (previous && previous->activations_ && previous->activations_->serves(*activations_)) {
      scratch_at_ = previous->scratch_at_;
      return;
    }
    scratch_end_ += activations_->bytes();
    bands_.count = activations_->bands();
    bands_.cost = activations_->band_values();
  }

  void run_dense(int64_t row, int64_t first_panel, int64_t count, float* values) const {
    const Weight& weight = product_.weight;
    const Sums sums{values, kPanelOutputs, std::min(task_rows_, product_.rows - row)};
    for (int64_t panel = first_panel; panel < first_panel + count; ++panel) {
      const int64_t at = panel * kPanelOutputs * weight.k * size_of(weight.dtype);
      kernels_.multiply_dense({.weight = {weight.data + at, weight.dtype},
                               .outputs = outputs_of(panel),
                               .k = weight.k,
                               .x = product_.x.floats(row),
                               .x_stride = product_.x.stride / int64_t{sizeof(float)}},
                              sums);
      finish(row, panel, sums);
    }
  }

  // The panels of a tile lie `count` apart, so that each walks straight on through memory from one
  // task to the next.
  void run_quantized(int64_t row, int64_t first_panel, int64_t count, float* values) const {
    const Layout& layout = *product_.weight.layout;
    const Method& method = *plan_->method;
    const int64_t rows = std::min(task_rows_, product_.rows - row);
    alignas(kLineBytes) std::byte unpacked[kTileBytes];

    for (int64_t first = first_panel; first < first_panel + count; ++first) {
      std::fill_n(values, sums_floats(), 0.0f);
      const Panels place{first, count};
      const Tile start = first_tile(place, unpacked);
      multiply_tile(start, place, row, rows, 0, values);
      for (int64_t at = start.inputs; at < layout.padded_k; at += start.inputs) {
        multiply_tile(tile_at(start, at), place, row, rows, at, values);
      }
      if (method.rounds) {
        method.add_outliers(start, activations_->outliers(row), {values, sums_stride(), rows});
      }
      for (int i = 0; i < method.panels && first + i * count < layout.panels; ++i) {
        finish(row, first + i * count, {values + i * kPanelOutputs, sums_stride(), rows});
      }
    }
  }

  void multiply_tile(const Tile& tile, Panels place, int64_t first_row, int64_t rows, int64_t at,
                     float* sums) const {
    const Plan& plan = *plan_;
    const Method& method = *plan.method;
    if (plan.unpacks) method.unpack(tile);
    if (plan.unit && plan.unit->arrange) plan.unit->arrange(tile);

    // Bands that share a tile also share the fetching of the next one.
    const int64_t bands = ceil_div(rows, plan.band_rows);
    const int loop_lines = method.loop_inputs / kBlockInputs * tile.layout->bits;
    const bool is_alone = bands == 1 && !plan.unpacks;
    const int band_lines = static_cast<int>(ceil_div(loop_lines, bands));
    const int64_t bytes_per_line = tile.inputs / method.loop_inputs * kLineBytes;
    const int64_t ahead =
        is_alone ? kPrefetchBytes / std::min(method.panels, 2) : loop_lines * bytes_per_line;
    const int64_t spans_at = at / method.span * method.span_bytes;
    const std::byte* spans = activations_->spans(first_row);
    int line = 0;
    for (int64_t row = 0; row < rows; row += plan.band_rows, line += band_lines) {
      const int count = static_cast<int>(std::min(plan.band_rows, rows - row));
      if (at + tile.inputs == tile.layout->padded_k)
        prefetch_outputs(first_row + row, count, place);
      plan.kernel_for(count)(tile, {.spans = spans + row * plan.row_bytes + spans_at * count,
                                    .rows = count,
                                    .sums = sums + row * sums_stride(),
                                    .prefetch_at = ahead + line * bytes_per_line,
                                    .prefetch_lines = std::min(band_lines, loop_lines - line)});
    }
  }

  // Each lies in a line of its own, which the processor cannot foresee.
  void prefetch_outputs(int64_t first_row, int rows, Panels place) const {
    const Layout& layout = *product_.weight.layout;
    const int64_t panel_bytes = kPanelOutputs * size_of(product_.out.dtype);
    for (int i = 0; i < plan_->method->panels; ++i) {
      const int64_t at = std::min(place.first + i * place.stride, layout.panels - 1) * panel_bytes;
      for (int row = 0; row < rows; ++row) {
        __builtin_prefetch(product_.out.row(first_row + row) + at, 1, 2);
      }
    }
  }

  Tile first_tile(Panels place, std::byte* unpacked) const {
    const Layout& layout = *product_.weight.layout;
    const bool reads_bytes = layout.table && plan_->method->rounds;
    Tile tile{.codes = {},
              .factors = {},
              .layout = &layout,
              .affine = reads_bytes ? layout.table->of_bytes : layout.affine,
              .place = place_of(layout, 0),
              .run_left = layout.run_groups,
              .group_left = layout.group,
              .inputs = plan_->tile_inputs,
              .unpacked = unpacked};
    for (int i = 0; i < panels(); ++i) {
      // Past the end, the last panel stands in, and its sums are dropped.
      const int64_t panel = std::min(place.first + i * place.stride, layout.panels - 1);
      tile.codes[i] = product_.weight.data + panel * layout.panel_code_bytes;
      tile.factors[i] =
          product_.weight.data + layout.factors_at + panel * layout.panel_factor_bytes;
    }
    return tile;
  }

  // The tile of the same panels that starts at input `at`.
  Tile tile_at(Tile tile, int64_t at) const {
    const Layout& layout = *tile.layout;
    const int64_t group = at / layout.group;
    for (int i = 0; i < panels(); ++i)
      tile.codes[i] += at / kBlockInputs * layout.bits * kLineBytes;
    tile.place = place_of(layout, group);
    tile.run_left -= group % layout.run_groups;
    tile.group_left -= at % layout.group;
    tile.inputs = std::min(tile.inputs, layout.padded_k - at);
    return tile;
  }

  int outputs_of(int64_t panel) const {
    const int64_t left = product_.weight.n - panel * kPanelOutputs;
    return static_cast<int>(std::min<int64_t>(kPanelOutputs, left));
  }

  void finish(int64_t row, int64_t panel, const Sums& sums) const {
    const int64_t output = panel * kPanelOutputs;
    Values bias = product_.bias;
    if (bias.data) bias.data += output * size_of(bias.dtype);
    kernels_.finish(sums, {.gains = activations_ ? activations_->gains(row) : nullptr,
                           .bias = bias,
                           .out = product_.out.row(row) + output * size_of(product_.out.dtype),
                           .stride = product_.out.stride,
                           .dtype = product_.out.dtype,
                           .outputs = outputs_of(panel),
                           .adds = product_.adds,
                           .factor = product_.factor});
  }

  const Kernels& kernels_;
  const Product& product_;
  std::optional<Plan> plan_;  // if the weight is quantized
  std::optional<Activations> activations_;
  Queue bands_, tasks_;
  int64_t scratch_at_ = 0, scratch_end_ = 0, task_rows_, across_;
};

double multiply_adds_of(const Product& product) {
  return static_cast<double>(product.weight.n * product.weight.k) * product.rows;
}

}  // namespace

void multiply(const Context& context, std::span<const Product> products) {
  if (products.empty()) return;
  const Arena::Scope scope(context.arena);
  Team& team = context.team;
  double all = 0;
  for (const Product& product : products) all += multiply_adds_of(product);

  const std::span lists(context.arena.take<Tasks>(products.size()), products.size());
  int64_t sums_floats = 0;
  for (size_t i = 0; i < lists.size(); ++i) {
    // Each is cut up for its share of the threads, so one expert among many stays whole.
    const auto threads = static_cast<int>(team.size() * multiply_adds_of(products[i]) / all + 0.5);
    new (&lists[i]) Tasks(context, products[i], std::max(threads, 1), i ? &lists[i - 1] : nullptr);
    sums_floats = std::max(sums_floats, lists[i].sums_floats());
  }
  sums_floats += 2 * kLineBytes / sizeof(float);  // processors fetch lines in pairs
  float* sums = context.arena.take<float>(team.size() * sums_floats);
  auto* scratch = context.arena.take<std::byte>(lists.back().scratch_end());
  for (Tasks& tasks : lists) tasks.place_in(scratch);

  const int64_t least_values = std::max(kThreadValues, lists[0].bands().cost);
  team.share(lists.back().bands().end(), least_values, [&](int64_t begin, int64_t end, int) {
    for (const Tasks& tasks : lists) tasks.prepare(begin, end);
  });
  const int64_t cost = lists.back().tasks().end();
  team.share(cost, least_claim(cost, team.size()), [&](int64_t begin, int64_t end, int member) {
    for (const Tasks& tasks : lists) tasks.run(begin, end, sums + member * sums_floats);
  });
}

void linear(const Operator& op, bool exact, const LinearArguments& arguments) {
  if (arguments.rows < 1) return;
  const Layout& layout = op.layout;
  const Plan plan(op.kernels, layout, exact, arguments.rows, op.threads.count());
  const int64_t at_once = rows_at_once(plan, arguments.rows);
  const Matrix x{const_cast<std::byte*>(arguments.x), layout.k * size_of(op.dtype), op.dtype};
  const Matrix out{arguments.out, layout.n * size_of(op.dtype), op.dtype};
  Arena& arena = Arena::of_this_thread();
  const Arena::Scope scope(arena);
  op.threads.lead(plan.workers, [&](Team& team) {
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
