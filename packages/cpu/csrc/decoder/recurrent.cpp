// The layers that carry a state from token to token.
//
// A sequence's inputs are its replayed tokens and then its new ones. The state is written as it is
// before the logged tokens, which come last.
#include <cmath>
#include <cstring>

#include "decoder.h"

namespace bitlathe::cpu {
namespace {

constexpr int64_t kTaskChannels = 256;
constexpr int kMostTaps = 16;

// One layer's view of one sequence.
struct History {
  History(const Workspace& work, const Sequence& sequence, int64_t layer)
      : work(work),
        sequence(sequence),
        place(work.cache.places[layer]),
        replayed(sequence.recurrence.replayed),
        inputs(replayed + sequence.tokens),
        settled(inputs - sequence.recurrence.logged) {}

  // Null for zeros.
  const float* before() const {
    const std::byte* page = sequence.recurrence.before;
    return page ? reinterpret_cast<const float*>(page + place.offset) : nullptr;
  }

  float* after() const {
    return reinterpret_cast<float*>(sequence.recurrence.after + place.offset);
  }

  int64_t row(int64_t input) const { return sequence.first_row + input - replayed; }

  // An operand of an input. In a log, it starts at column `logged_at`.
  const float* read(int64_t input, Columns operand, int64_t logged_at) const {
    if (input >= replayed) return work[operand].floats(row(input));
    const std::byte* first = sequence.recurrence.replay + place.log_offset;
    return reinterpret_cast<const float*>(first + input * work.cache.log_bytes) + logged_at;
  }

  void log(int64_t input, Columns operand, int64_t logged_at) const {
    std::byte* to = sequence.recurrence.log + (input - settled) * work.cache.log_bytes;
    std::copy_n(work[operand].floats(row(input)), operand.width,
                reinterpret_cast<float*>(to + place.log_offset) + logged_at);
  }

  const Workspace& work;
  const Sequence& sequence;
  const Place& place;
  const int64_t replayed, inputs, settled;
};

void convolve(const History& history, const Convolve& op, int64_t first, int64_t count) {
  static constexpr float kZeros[kTaskChannels] = {};
  const Workspace& work = history.work;
  const int64_t taps = op.weight.k, length = taps - 1, channels = op.x.width;
  const auto input = [&](int64_t i) {
    if (i >= 0) return history.read(i, op.x, 0) + first;
    return history.before() ? history.before() + (length + i) * channels + first : kZeros;
  };
  alignas(kLineBytes) float weights[kMostTaps * kTaskChannels];
  work.kernels.transpose_taps(op.weight.values(first * taps), count, taps, weights, kTaskChannels);
  for (int64_t i = history.replayed; i < history.inputs; ++i) {
    const float* inputs[kMostTaps];
    for (int64_t tap = 0; tap < taps; ++tap) inputs[tap] = input(i - length + tap);
    work.kernels.convolve({inputs, weights, kTaskChannels, taps, op.bias.values(first)}, count,
                          op.activation, work[op.out].floats(history.row(i)) + first);
  }
  // The oldest first, since `after` may be `before`.
  for (int64_t i = 0; i < length; ++i) {
    std::copy_n(input(history.settled - length + i), count, history.after() + i * channels + first);
  }
  for (int64_t i = history.settled; i < history.inputs; ++i) {
    history.log(i, {op.x.start + first, count}, first);
  }
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

class DeltaLayer {
 public:
  DeltaLayer(const Workspace& work, const DeltaRule& op)
      : work_(work),
        op_(op),
        shape_(std::get<DeltaState>(work.cache.layers[op.layer])),
        firsts_(work.arena.take<int64_t>(work.step.sequences.size() + 1)),
        log_rates_(work.floats_of(op.log_rates)),
        decay_bias_(work.floats_of(op.decay_bias)) {
    firsts_[0] = 0;
    for (int64_t i = 0; const Sequence& it : work.step.sequences) {
      inputs_ = firsts_[i + 1] = firsts_[i] + it.recurrence.replayed + it.tokens;
      ++i;
    }
    normed_ = work.arena.take<float>(inputs_ * 2 * op.keys.width);
    tokens_ = work.arena.take<DeltaToken>(inputs_ * shape_.heads);
  }

  void run() const {
    const int64_t count = std::ssize(work_.step.sequences);
    work_.each(inputs_, 4 * op_.keys.width, [&](int64_t i) {
      const int64_t index = std::upper_bound(firsts_, firsts_ + count, i) - firsts_ - 1;
      prepare(history(index), i - firsts_[index], i);
    });
    const int64_t strips = ceil_div(shape_.value_dim, kStrip), floats = shape_.key_dim * kStrip;
    const int64_t each = shape_.heads * strips;
    float* scratch = work_.arena.take<float>(work_.team.size() * floats);
    work_.team.share(count * each, 1, [&](int64_t from, int64_t to, int member) {
      for (int64_t i = from; i < to; ++i) {
        const History it = history(i / each);
        const int64_t at = i % each * floats, column = i % strips * kStrip;
        const DeltaToken* tokens = tokens_ + i % each / strips * inputs_ + firsts_[i / each];
        DeltaStrip strip{.before = it.before() ? it.before() + at : nullptr,
                         .after = it.after() + at,
                         .key_dim = shape_.key_dim,
                         .column = column,
                         .columns = std::min<int64_t>(kStrip, shape_.value_dim - column)};
        work_.kernels.delta_rule(strip, tokens, it.settled);
        if (it.settled == it.inputs) continue;
        strip.before = std::exchange(strip.after, scratch + member * floats);
        work_.kernels.delta_rule(strip, tokens + it.settled, it.inputs - it.settled);
      }
    });
  }

 private:
  History history(int64_t index) const { return {work_, work_.step.sequences[index], op_.layer}; }

  // `index` is the input's place among those of all sequences.
  void prepare(const History& history, int64_t input, int64_t index) const {
    const int64_t dim = shape_.key_dim, group = shape_.heads / shape_.key_heads;
    const float* operands[4];
    int64_t logged_at = 0;
    for (int i = 0; const Columns columns : {op_.keys, op_.values, op_.decays, op_.strengths}) {
      operands[i++] = history.read(input, columns, logged_at);
      if (input >= history.settled) history.log(input, columns, logged_at);
      logged_at += columns.width;
    }
    const auto [keys, values, decays, strengths] = operands;
    const bool is_new = input >= history.replayed;

    for (int64_t head = 0; head < shape_.heads; ++head) {
      float *key = normed_ + (head / group * inputs_ + index) * 2 * dim, *query = key + dim;
      if (head % group == 0) {
        work_.kernels.unit_norm(keys + head / group * dim, dim, 1, key);
        const float* queries = is_new ? work_[op_.queries].floats(history.row(input)) : keys;
        work_.kernels.unit_norm(queries + head / group * dim, dim,
                                1 / std::sqrt(static_cast<float>(dim)), query);
      }
      const int64_t at = head * shape_.value_dim;
      tokens_[head * inputs_ + index] = {
          .query = query,
          .key = key,
          .value = values + at,
          .out = is_new ? work_[op_.out].floats(history.row(input)) + at : nullptr,
          .decay = decay(std::exp(log_rates_[head]) * softplus(decays[head] + decay_bias_[head])),
          .strength = 1 / (1 + std::exp(-strengths[head]))};
    }
  }

  // A tiny factor would fill the matrix with subnormal numbers, which are slow.
  static float decay(float power) { return power > 40 ? 0 : std::exp(-power); }

  const Workspace& work_;
  const DeltaRule& op_;
  const DeltaState& shape_;
  int64_t* const firsts_;  // each sequence's first input
  const float *const log_rates_, *const decay_bias_;
  int64_t inputs_ = 0;
  float* normed_;       // [key head][input][key, query]
  DeltaToken* tokens_;  // [head][input]
};

}  // namespace

void execute(const Workspace& work, const Convolve& op) {
  const int64_t parts = ceil_div(op.x.width, kTaskChannels),
                count = std::ssize(work.step.sequences);
  work.each(count * parts, 16 * kTaskChannels * work.step.rows / count, [&](int64_t i) {
    const int64_t first = i % parts * kTaskChannels;
    convolve({work, work.step.sequences[i / parts], op.layer}, op, first,
             std::min(kTaskChannels, op.x.width - first));
  });
}

void execute(const Workspace& work, const DeltaRule& op) { DeltaLayer(work, op).run(); }

}  // namespace bitlathe::cpu
