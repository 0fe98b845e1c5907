#include "decoder.h"

#include <cmath>
#include <cstring>

#include "../plan.h"

namespace bitlathe::cpu {
namespace {

constexpr int64_t kLogitsAtOnce = 4096;

void execute(const Workspace& work, const Embed& op) {
  work.each(work.step.rows, 4 * op.out.width, [&](int64_t row) {
    const int64_t token = work.step.token_ids[row];
    if (const Layout* layout = op.weight.layout) {
      work.kernels.dequantize_row[layout->bits - 1](*layout, op.weight.data, token, Dtype::float32,
                                                    work[op.out].row(row));
    } else {
      work.kernels.convert(op.weight.values(token * op.out.width), op.out.width,
                           work[op.out].row(row), Dtype::float32);
    }
  });
}

void execute(const Workspace& work, const RmsNorm& op) {
  work.each(work.step.rows, op.x.width, [&](int64_t row) {
    for (int64_t at = 0; at < op.x.width; at += op.weight.size()) {
      work.kernels.rms_norm(work[op.x].floats(row) + at, op.weight.size(), op.weight.values(),
                            op.offset, op.epsilon, work[op.out].floats(row) + at);
    }
  });
}

void execute(const Workspace& work, const Project& op) {
  const int64_t rows = work.step.rows;
  const std::span products(work.arena.take<Product>(op.projections.size()), op.projections.size());
  std::ranges::transform(op.projections, products.begin(), [&](const Projection& it) {
    return Product{.weight = it.weight,
                   .x = work.ordered_for(it.weight, work[it.x], rows),
                   .rows = rows,
                   .bias = it.bias.values(),
                   .out = work[it.out],
                   .adds = it.factor.has_value(),
                   .factor = it.factor.value_or(1)};
  });
  multiply(work, products);
}

void execute(const Workspace& work, const Temperature& op) {
  work.each(work.step.rows, op.x.width, [&](int64_t row) {
    const auto periods = static_cast<float>(work.step.positions[row] / op.period);
    float* x = work[op.x].floats(row);
    work.kernels.scale(x, op.x.width, 1 + op.growth * std::log1p(periods), {}, x);
  });
}

void execute(const Workspace& work, const Gate& op) {
  work.each(work.step.rows, 2 * op.out.width, [&](int64_t row) {
    const float *x = work[op.x].floats(row), *up = work[op.up].floats(row);
    float* out = work[op.out].floats(row);
    if (op.x.width == op.out.width) return work.kernels.gate(x, up, op.x.width, op.activation, out);
    float factor = 1;
    work.kernels.gate(x, &factor, 1, op.activation, &factor);
    work.kernels.scale(up, op.out.width, factor, {}, out);
  });
}

void execute(const Workspace& work, const Add& op) {
  work.each(work.step.rows, op.x.width, [&](int64_t row) {
    work.kernels.add(work[op.x].floats(row), op.factor, op.x.width, work[op.out].floats(row));
  });
}

void execute(const Workspace& work, const Scale& op) {
  const bool is_scalar = op.weight.size() == 1;
  const float factor = is_scalar ? op.factor * *work.floats_of(op.weight) : op.factor;
  work.each(work.step.rows, op.x.width, [&](int64_t row) {
    work.kernels.scale(work[op.x].floats(row), op.x.width, factor,
                       is_scalar ? Values{} : op.weight.values(), work[op.out].floats(row));
  });
}

void execute(const Workspace& work, const Gather& op) {
  work.each(work.step.rows, op.out.width, [&](int64_t row) {
    for (int64_t i = 0; i < op.out.width / op.run; ++i) {
      std::copy_n(work[op.x].floats(row) + i * op.stride, op.run,
                  work[op.out].floats(row) + i * op.run);
    }
  });
}

void execute(const Workspace& work, const ClearPadding& op) {
  for (const Sequence& sequence : work.step.sequences) {
    for (int64_t token = 0; sequence.mask && token < sequence.tokens; ++token) {
      if (sequence.mask[sequence.past + token]) continue;
      std::fill_n(work[op.x].floats(sequence.first_row + token), op.x.width, 0.0f);
    }
  }
}

// For each row, the cosines and then the sines of its angles.
Matrix angles(const Workspace& work, int64_t index) {
  int64_t most = 0;
  for (const Sequence& it : work.step.sequences) most = std::max(most, it.rotations[index].count);
  const Matrix table = work.take(work.step.rows, 2 * most);
  work.each(work.step.rows, 64 * most, [&](int64_t row) {
    const auto [frequencies, count, scaling] = work.step.owner(row).rotations[index];
    float* out = table.floats(row);
    work.kernels.convert(frequencies, count, table.row(row), Dtype::float32);
    for (int64_t i = 0; i < count; ++i) {
      // Rounded to float32, as models are trained with it.
      const float angle = static_cast<float>(work.step.positions[row]) * out[i];
      out[i] = std::cos(angle) * scaling;
      out[count + i] = std::sin(angle) * scaling;
    }
  });
  return table;
}

void execute(const Workspace& work, const Rope& op, Matrix angles) {
  work.each(work.step.rows, op.x.width, [&](int64_t row) {
    const int64_t count = work.step.owner(row).rotations[op.rotation].count;
    const float* cosines = angles.floats(row);
    for (int64_t at = 0; at < op.x.width; at += op.head_dim) {
      work.kernels.rotate(work[op.x].floats(row) + at, count, cosines, cosines + count);
    }
  });
}

void execute(const Workspace& work, std::span<const Operation> operations) {
  if (work.step.rows == 0 || operations.empty()) return;
  const Arena::Scope scope(work.arena);
  const int64_t rotations = std::ssize(work.step.sequences[0].rotations);
  Matrix* tables = work.arena.take<Matrix>(rotations);
  for (int64_t i = 0; i < rotations; ++i) tables[i] = angles(work, i);
  for (const Operation& operation : operations) {
    const Arena::Scope temporaries(work.arena);
    std::visit(
        [&]<class Kind>(const Kind& op) {
          if constexpr (std::is_same_v<Kind, Rope>) {
            execute(work, op, tables[op.rotation]);
          } else {
            execute(work, op);
          }
        },
        operation);
  }
}

void execute(const Workspace& work, const Head& head) {
  const int64_t rows = work.step.rows, count = work.step.vocabulary;
  const Matrix logits{work.step.logits, count * int64_t{sizeof(float)}, Dtype::float32};
  Weight weight = head.weight;
  weight.n = count;
  std::optional<Layout> first_panels;
  if (weight.layout) {
    weight.layout = &first_panels.emplace(*weight.layout);
    first_panels->n = count;
    first_panels->panels = ceil_div(count, kPanelOutputs);
  }
  const Product product{weight, work.ordered_for(head.weight, work[head.x], rows), rows,
                        head.bias.values(), logits};
  multiply(work, {&product, 1});
  if (head.factor == 1 && head.cap == 0) return;
  const int64_t parts = ceil_div(count, kLogitsAtOnce);
  work.each(rows * parts, 4 * kLogitsAtOnce, [&](int64_t i) {
    const int64_t at = i % parts * kLogitsAtOnce, size = std::min(kLogitsAtOnce, count - at);
    float* values = logits.floats(i / parts) + at;
    if (head.factor != 1) work.kernels.scale(values, size, head.factor, {}, values);
    if (head.cap != 0) work.kernels.cap(values, size, head.cap);
  });
}

// Keeps the last `kept` rows of each sequence, as if the step had only those.
void narrow(const Workspace& work, int64_t Sequence::* kept, Columns columns) {
  Step& step = work.step;
  int64_t rows = 0, count = 0;
  for (Sequence sequence : step.sequences) {
    const int64_t dropped = sequence.tokens - sequence.*kept, from = sequence.first_row + dropped;
    if (sequence.*kept == 0) continue;
    for (int64_t i = 0; from != rows && i < sequence.*kept; ++i) {
      std::copy_n(work[columns].floats(from + i), columns.width, work[columns].floats(rows + i));
      step.positions[rows + i] = step.positions[from + i];
      if (!step.token_ids.empty()) step.token_ids[rows + i] = step.token_ids[from + i];
    }
    sequence.first_row = rows;
    sequence.past += dropped;
    rows += sequence.tokens -= dropped;
    step.sequences[count++] = sequence;
  }
  step.rows = rows;
  step.sequences = step.sequences.first(count);
}

void copy_rows(const Workspace& work, Matrix from, int64_t width, Matrix to) {
  if (width == 0) return;
  work.each(work.step.rows, width, [&](int64_t row) {
    work.kernels.convert(from.values(row), width, to.row(row), to.dtype);
  });
}

}  // namespace

Matrix Workspace::take(int64_t rows, int64_t width) const {
  // An odd number of lines, or a column's values would compete for a few sets of the cache.
  const int64_t stride = (ceil_div(width * sizeof(float), kLineBytes) | 1) * kLineBytes;
  return {arena.take<std::byte>(rows * stride), stride, Dtype::float32};
}

const float* Workspace::floats_of(const Tensor& tensor) const {
  if (!tensor.data) return nullptr;
  const Matrix copy = take(1, tensor.size());
  kernels.convert(tensor.values(), tensor.size(), copy.data, Dtype::float32);
  return copy.floats(0);
}

Matrix Workspace::ordered_for(const Tensor& weight, Matrix x, int64_t rows) const {
  if (!weight.perm) return x;
  const Matrix ordered = take(rows, weight.k);
  each(rows, weight.k, [&](int64_t row) {
    for (int64_t i = 0; i < weight.k; ++i) ordered.floats(row)[i] = x.floats(row)[weight.perm[i]];
  });
  return ordered;
}

void Decoder::run(Words words) const {
  Arena& arena = Arena::of_this_thread();
  const Arena::Scope scope(arena);
  Step step(words, arena);
  const Program& program = program_;
  const int64_t products = std::max(program.products, 4 * program.columns);
  const int64_t workers = std::min<int64_t>(
      threads_.count(), products * std::min<int64_t>(step.rows, 1024) / kThreadProducts);

  threads_.lead(workers, [&](Team& team) {
    Workspace work{{kernels_, team, arena, program.exact != 0}, program.cache, step, {}};
    work.activations = work.take(step.rows, program.columns);
    const auto outside = [&](std::byte* data, Columns columns) {
      return Matrix{data, columns.width * size_of(program.dtype), program.dtype};
    };
    const std::span operations(program.operations);

    copy_rows(work, outside(step.x, program.input), program.input.width, work[program.input]);
    execute(work, operations.first(program.for_all_rows));
    narrow(work, &Sequence::outputs, {0, program.columns});
    execute(work, operations.subspan(program.for_all_rows));
    copy_rows(work, work[program.output], program.output.width, outside(step.out, program.output));
    if (!program.head) return;
    narrow(work, &Sequence::logits, program.head->x);
    if (step.rows) execute(work, *program.head);
  });
}

}  // namespace bitlathe::cpu
