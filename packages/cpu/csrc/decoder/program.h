// A decoder's operations and one step's inputs. bitlathe_core/decoder says what they mean and
// checks them. Each struct here lists the fields of its namesake there, in the same order.
#pragma once

#include <deque>
#include <optional>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "../multiply.h"

#define BITLATHE_FIELDS(name, ...)                 \
  static constexpr std::string_view kName = #name; \
  auto fields() { return std::tie(__VA_ARGS__); }

namespace bitlathe::cpu {

using Words = std::span<const int64_t>;

struct Columns {
  int64_t start, width;
  BITLATHE_FIELDS(Columns, start, width)
};

// A weight, or any other tensor of floats. Its data is null if it is absent.
struct Tensor : Weight {
  const int32_t* perm;  // or null

  int64_t size() const { return n * k; }
  Values values(int64_t at = 0) const { return {data ? data + at * size_of(dtype) : data, dtype}; }
};

struct Embed {
  Columns out;
  Tensor weight;
  BITLATHE_FIELDS(Embed, out, weight)
};

struct RmsNorm {
  Columns x, out;
  Tensor weight;
  float epsilon, offset;
  BITLATHE_FIELDS(RmsNorm, x, out, weight, epsilon, offset)
};

struct Projection {
  Columns x, out;
  Tensor weight, bias;
  std::optional<float> factor;
  BITLATHE_FIELDS(Projection, x, out, weight, bias, factor)
};

struct Project {
  std::vector<Projection> projections;
  BITLATHE_FIELDS(Project, projections)
};

struct Rope {
  Columns x;
  int64_t head_dim, rotation;
  BITLATHE_FIELDS(Rope, x, head_dim, rotation)
};

struct Temperature {
  Columns x;
  float growth;
  int64_t period;
  BITLATHE_FIELDS(Temperature, x, growth, period)
};

struct Attend {
  Columns queries, keys, values, out;  // keys and values may have no width
  int64_t layer;
  float scale, cap;  // which may be zero
  Tensor sinks;
  BITLATHE_FIELDS(Attention, queries, keys, values, out, layer, scale, cap, sinks)
};

struct Convolve {
  Columns x, out;
  int64_t layer;
  Tensor weight, bias;
  Activation activation;
  BITLATHE_FIELDS(Convolve, x, out, layer, weight, bias, activation)
};

struct DeltaRule {
  Columns queries, keys, values, decays, strengths, out;
  int64_t layer;
  Tensor log_rates, decay_bias;
  BITLATHE_FIELDS(DeltaRule, queries, keys, values, decays, strengths, out, layer, log_rates,
                  decay_bias)
};

struct Gate {
  Columns x, up, out;
  Activation activation;
  BITLATHE_FIELDS(Gate, x, up, out, activation)
};

enum class Scoring { softmax, sigmoid };

struct Routing {
  int64_t top_k, normalizes;
  Scoring scoring;
  Tensor choice_bias;
  float epsilon, factor;
  Tensor expert_factors;
  BITLATHE_FIELDS(Routing, top_k, normalizes, scoring, choice_bias, epsilon, factor, expert_factors)
};

struct ClampedGate {
  float alpha, limit;
  BITLATHE_FIELDS(ClampedGate, alpha, limit)
};

struct Experts {
  Columns x, logits, out;
  std::vector<Tensor> gate_up, down;
  Routing routing;
  Activation activation;
  std::optional<ClampedGate> clamped;
  Tensor gate_up_bias, down_bias;
  BITLATHE_FIELDS(Experts, x, logits, out, gate_up, down, routing, activation, clamped,
                  gate_up_bias, down_bias)
};

struct Add {
  Columns x, out;
  float factor;
  BITLATHE_FIELDS(Add, x, out, factor)
};

struct Scale {
  Columns x, out;
  float factor;
  Tensor weight;
  BITLATHE_FIELDS(Scale, x, out, factor, weight)
};

struct Gather {
  Columns x, out;
  int64_t run, stride;
  BITLATHE_FIELDS(Gather, x, out, run, stride)
};

struct ClearPadding {
  Columns x;
  BITLATHE_FIELDS(ClearPadding, x)
};

using Operation = std::variant<Embed, RmsNorm, Project, Rope, Temperature, Attend, Convolve,
                               DeltaRule, Gate, Experts, Add, Scale, Gather, ClearPadding>;

struct Head {
  Columns x;
  Tensor weight, bias;
  float factor, cap;  // which may be zero
  BITLATHE_FIELDS(Head, x, weight, bias, factor, cap)
};

struct KeysValues {
  int64_t heads, head_dim, window = int64_t{1} << 48;
  BITLATHE_FIELDS(KeysValues, heads, head_dim, window)
};

struct ConvolutionState {
  int64_t channels, length;
  BITLATHE_FIELDS(ConvolutionState, channels, length)
};

struct DeltaState {
  int64_t key_heads, heads, key_dim, value_dim;
  BITLATHE_FIELDS(DeltaState, key_heads, heads, key_dim, value_dim)
};

struct Place {
  int64_t kind, offset, log_offset;
  BITLATHE_FIELDS(Place, kind, offset, log_offset)
};

struct Cache {
  std::vector<std::variant<KeysValues, ConvolutionState, DeltaState>> layers;
  std::vector<Place> places;
  CacheType type;
  int64_t log_bytes;
  BITLATHE_FIELDS(Cache, layers, places, type, log_bytes)
};

struct Program {
  explicit Program(Words words);
  Program(const Program&) = delete;  // the weights point into `layouts`

  int64_t exact = 0;
  Dtype dtype{};  // of the input and the output
  int64_t columns = 0;
  Columns input{}, output{};  // the input may have no width
  std::vector<Operation> operations;
  int64_t for_all_rows = 0;
  Cache cache{};
  std::optional<Head> head;
  BITLATHE_FIELDS(Program, exact, dtype, columns, input, output, operations, for_all_rows, cache,
                  head)

  std::deque<Layout> layouts;
  int64_t products = 0;  // multiply-adds of all the weights
};

struct Rotation {
  Values frequencies;
  int64_t count;
  float scaling;
};

struct Recurrence {
  const std::byte* before;  // or null
  std::byte* after;
  const std::byte* replay;
  int64_t replayed;
  std::byte* log;
  int64_t logged;
};

struct Sequence {
  int64_t first_row, tokens, outputs, logits, past;
  const uint8_t* mask;  // or null
  std::span<std::span<std::byte*>> pages;
  std::span<Rotation> rotations;
  Recurrence recurrence;
};

// It lives in the arena.
struct Step {
  Step(Words words, Arena& arena);

  // The sequence that a row belongs to.
  const Sequence& owner(int64_t row) const {
    return *(std::ranges::upper_bound(sequences, row, {}, &Sequence::first_row) - 1);
  }

  std::byte *x, *out, *logits;
  int64_t vocabulary;
  int64_t rows = 0;
  std::span<Sequence> sequences;
  std::span<int64_t> positions, token_ids;
};

}  // namespace bitlathe::cpu
