// Routes each row to its experts, and multiplies all the rows of each expert at once.
#include <cmath>
#include <numeric>

#include "decoder.h"

namespace bitlathe::cpu {
namespace {

struct Choice {
  int64_t expert;
  float weight;
  int64_t slot;  // its row, once all choices are sorted by expert
};

struct Router {
  const Routing& routing;
  int64_t experts;
  const float *choice_bias, *expert_factors;  // or null

  // A NaN gives some experts, with weights of NaN. `ranks` has room for a row.
  void choose(const float* logits, float* ranks, std::span<Choice> choices) const {
    // A softmax's sum cancels when the weights are normalized, and most routers do that.
    const bool is_softmax = routing.scoring == Scoring::softmax;
    const bool cancels = routing.normalizes && routing.epsilon == 0 && !choice_bias;
    const float peak = *std::max_element(logits, logits + experts);
    float all = cancels;
    for (int64_t i = 0; is_softmax && !cancels && i < experts; ++i) {
      all += std::exp(logits[i] - peak);
    }
    const auto score = [&](int64_t i) {
      return is_softmax ? std::exp(logits[i] - peak) / all : 1 / (1 + std::exp(-logits[i]));
    };
    for (int64_t i = 0; choice_bias && i < experts; ++i) ranks[i] = score(i) + choice_bias[i];
    keep_highest(choice_bias ? ranks : logits, choices);

    float total = routing.epsilon;
    for (Choice& choice : choices) total += choice.weight = score(choice.expert);
    for (Choice& choice : choices) {
      if (routing.normalizes) choice.weight /= total;
      choice.weight *= routing.factor * (expert_factors ? expert_factors[choice.expert] : 1);
    }
  }

  // An insertion sort, which few experts get past the first comparison of.
  void keep_highest(const float* ranks, std::span<Choice> choices) const {
    const int64_t count = std::ssize(choices);
    for (int64_t expert = 0; expert < experts; ++expert) {
      int64_t at = std::min(expert, count);
      for (; at > 0 && ranks[expert] > ranks[choices[at - 1].expert]; --at) {
        if (at < count) choices[at].expert = choices[at - 1].expert;
      }
      if (at < count) choices[at].expert = expert;
    }
  }
};

}  // namespace

void execute(const Workspace& work, const Experts& op) {
  const int64_t top_k = op.routing.top_k, experts = op.logits.width, inner = op.down[0].k;
  const int64_t rows = work.step.rows, slots = rows * top_k;
  const std::span choices(work.arena.take<Choice>(slots), slots);
  const Router router{op.routing, experts, work.floats_of(op.routing.choice_bias),
                      work.floats_of(op.routing.expert_factors)};
  const Matrix ranks = work.take(rows, experts);
  work.each(rows, 16 * experts, [&](int64_t row) {
    router.choose(work[op.logits].floats(row), ranks.floats(row),
                  choices.subspan(row * top_k, top_k));
  });

  int64_t* firsts = work.arena.take<int64_t>(experts + 1);  // each expert's first slot
  std::fill_n(firsts, experts + 1, 0);
  for (Choice& choice : choices) choice.slot = firsts[choice.expert + 1]++;
  std::partial_sum(firsts, firsts + experts + 1, firsts);
  for (Choice& choice : choices) choice.slot += firsts[choice.expert];

  Product* products = work.arena.take<Product>(experts);
  const auto multiply_each = [&](const std::vector<Tensor>& weights, const Tensor& biases, Matrix x,
                                 Matrix out) {
    Product* end = products;
    for (int64_t expert = 0; expert < experts; ++expert) {
      const int64_t first = firsts[expert], count = firsts[expert + 1] - first;
      if (count == 0) continue;
      const Tensor& weight = weights[expert];
      *end++ = {weight, work.ordered_for(weight, x.from_row(first), count), count,
                biases.values(expert * weight.n), out.from_row(first)};
    }
    multiply(work, {products, end});
  };

  // A lone row is every slot's input as it stands, so the experts share its rounding.
  Matrix inputs{work[op.x].data, 0, Dtype::float32};
  const Matrix gated = work.take(slots, 2 * inner);
  const Matrix outputs = work.take(slots, std::max(op.x.width, op.out.width));
  if (rows > 1) {
    inputs = outputs;
    work.each(slots, op.x.width, [&](int64_t i) {
      std::copy_n(work[op.x].floats(i / top_k), op.x.width, inputs.floats(choices[i].slot));
    });
  }
  multiply_each(op.gate_up, op.gate_up_bias, inputs, gated);
  work.each(slots, 2 * inner, [&](int64_t slot) {
    float* x = gated.floats(slot);
    op.clamped ? work.kernels.clamped_gate(x, inner, op.clamped->alpha, op.clamped->limit)
               : work.kernels.gate(x, x + inner, inner, op.activation, x);
  });
  multiply_each(op.down, op.down_bias, gated, outputs);
  work.each(rows, top_k * op.out.width, [&](int64_t row) {
    float* out = work[op.out].floats(row);
    std::fill_n(out, op.out.width, 0.0f);
    for (const Choice& choice : choices.subspan(row * top_k, top_k)) {
      work.kernels.add(outputs.floats(choice.slot), choice.weight, op.out.width, out);
    }
  });
}

}  // namespace bitlathe::cpu
