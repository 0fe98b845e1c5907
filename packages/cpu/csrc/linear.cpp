// Walks a multiplication as its plan says, and hands the pieces to the kernels.
#include <cstring>
#include <memory>

#include "operators.h"
#include "plan.h"

namespace bitlathe::cpu {
namespace {

// How far a lone band prefetches ahead of itself: about what memory delivers within its latency.
constexpr int64_t kPrefetchBytes = 2 << 10;

struct alignas(kLineBytes) Line {
  std::byte bytes[kLineBytes];
};

// One slab of rows, and its prepared activations: [band][span][row].
class Slab {
 public:
  Slab(const Operator& op, const Method& method, const Plan& plan, const LinearArguments& arguments,
       std::byte* records)
      : op_(op),
        layout_(op.layout),
        method_(method),
        plan_(plan),
        args_(arguments),
        records_(records) {}

  void run() const {
    op_.threads.share(args_.rows, std::min(plan_.workers, args_.rows * layout_.k / 8192),
                      [&](int64_t begin, int64_t end) { prepare(begin, end); });
    const int64_t per_block = plan_.block_units;
    const int64_t units = ceil_div(args_.rows, plan_.block_rows) * per_block;
    const auto multiply = [&](int64_t begin, int64_t end) {
      while (begin < end) {
        const int64_t block = begin / per_block, first = begin % per_block;
        const int64_t count = std::min(end - begin, per_block - first);
        multiply_block(block * plan_.block_rows, first * method_.panels, count);
        begin += count;
      }
    };
    op_.threads.share(units, plan_.workers, multiply, plan_.least_claim);
  }

 private:
  void prepare(int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t first = row - row % plan_.band_rows;
      const int64_t band_rows = std::min(plan_.band_rows, args_.rows - first);
      method_.prepare(args_.x + row * layout_.k * size_of(op_.dtype), op_.dtype, layout_.k,
                      records_ + first * plan_.row_bytes + (row - first) * method_.record_bytes,
                      layout_.padded_k / method_.span, band_rows * method_.record_bytes);
    }
  }

  // The panels that a kernel takes at once lie `units` apart, so that each of them walks straight
  // on through memory from one unit to the next.
  void multiply_block(int64_t first_row, int64_t first_panel, int64_t units) const {
    const int64_t rows = std::min(plan_.block_rows, args_.rows - first_row);
    const int64_t stride = method_.panels * kPanelOutputs;
    const int64_t size = size_of(op_.dtype);
    alignas(kLineBytes) float sums[kMaxBlockRows * kMaxPanels * kPanelOutputs];

    for (int64_t panel = first_panel; panel < first_panel + units; ++panel) {
      std::memset(sums, 0, rows * stride * sizeof(float));
      multiply_unit(first_row, rows, panel, units, sums);
      for (int i = 0; i < method_.panels && panel + i * units < layout_.panels; ++i) {
        const int64_t output = (panel + i * units) * kPanelOutputs;
        op_.kernels.finish({
            .sums = sums + i * kPanelOutputs,
            .sums_stride = stride,
            .bias = args_.bias ? args_.bias + output * size : nullptr,
            .out = args_.out + (first_row * layout_.n + output) * size,
            .out_stride = layout_.n * size,
            .dtype = op_.dtype,
            .rows = rows,
            .outputs = static_cast<int>(std::min<int64_t>(kPanelOutputs, layout_.n - output)),
        });
      }
    }
  }

  void multiply_unit(int64_t first_row, int64_t rows, int64_t panel, int64_t panel_stride,
                     float* sums) const {
    alignas(kLineBytes) std::byte tile[kTileBytes];
    const int64_t bands = ceil_div(rows, plan_.band_rows);
    const int turn_lines = method_.turn / kBlockInputs * layout_.bits;
    const int band_lines = static_cast<int>(ceil_div(turn_lines, bands));
    const int64_t lone_ahead = kPrefetchBytes / std::min(method_.panels, 2);

    for (int64_t at = 0; at < layout_.padded_k; at += plan_.chunk_inputs) {
      const Chunk chunk = chunk_at(panel, panel_stride, at, tile);
      if (plan_.expands) method_.expand(chunk);
      // Bands that share a chunk also share the fetching of the next one.
      const int64_t turn_bytes = chunk.inputs / method_.turn * kLineBytes;
      const int64_t ahead = bands > 1 || plan_.expands ? turn_lines * turn_bytes : lone_ahead;
      const int64_t records_at = at / method_.span * method_.record_bytes;
      int line = 0;
      for (int64_t row = 0; row < rows; row += plan_.band_rows, line += band_lines) {
        const int64_t count = std::min(plan_.band_rows, rows - row);
        const auto from_tile = plan_.expands ? method_.from_tile[count - 1] : nullptr;
        const Band band{
            .records = records_ + (first_row + row) * plan_.row_bytes + records_at * count,
            .sums = sums + row * method_.panels * kPanelOutputs,
            .prefetch_at = ahead + line * turn_bytes,
            .prefetch_lines = std::min(band_lines, turn_lines - line),
        };
        (from_tile ? from_tile : method_.from_codes[count - 1])(chunk, band);
      }
    }
  }

  Chunk chunk_at(int64_t first_panel, int64_t panel_stride, int64_t at, std::byte* tile) const {
    Chunk chunk{.codes = {},
                .factors = {},
                .factor_dtype = layout_.factor_dtype,
                .inputs = std::min(plan_.chunk_inputs, layout_.padded_k - at),
                .group = layout_.group,
                .group_left = layout_.group - at % layout_.group,
                .tile = tile};
    for (int i = 0; i < method_.panels; ++i) {
      // Past the end, the last panel stands in, and its sums are dropped.
      const int64_t panel = std::min(first_panel + i * panel_stride, layout_.panels - 1);
      chunk.codes[i] = args_.weight + panel * layout_.panel_code_bytes +
                       at / kBlockInputs * layout_.bits * kLineBytes;
      chunk.factors[i] = args_.weight + layout_.factors_at + panel * layout_.panel_factor_bytes +
                         at / layout_.group * layout_.group_factor_bytes;
    }
    return chunk;
  }

  const Operator& op_;
  const Layout& layout_;
  const Method& method_;
  const Plan& plan_;
  LinearArguments args_;
  std::byte* records_;
};

}  // namespace

void linear(const Operator& op, bool exact, const LinearArguments& arguments) {
  if (arguments.rows < 1) return;
  const Method& method = method_for(op.kernels, op.layout, exact, arguments.rows);
  const Plan plan(op.layout, method, arguments.rows, op.threads.count());
  const std::unique_ptr<Line[]> records(
      new Line[ceil_div(std::min(plan.slab_rows, arguments.rows) * plan.row_bytes, kLineBytes)]);
  for (int64_t row = 0; row < arguments.rows; row += plan.slab_rows) {
    LinearArguments slab = arguments;
    slab.rows = std::min(plan.slab_rows, arguments.rows - row);
    slab.x += row * op.layout.k * size_of(op.dtype);
    slab.out += row * op.layout.n * size_of(op.dtype);
    Slab(op, method, plan, slab, reinterpret_cast<std::byte*>(records.get())).run();
  }
}

}  // namespace bitlathe::cpu
