// The layers that keep one state for a whole sequence. Each goes through the tokens that are
// replayed and then the step's own, and keeps the state from before those that are logged.
#include "step.cuh"

namespace recurrent {

// Of a layer, in bytes.
struct Place {
  size_t offset, log_offset, log_bytes;

  DEVICE const float* before(const Sequence& s) const {
    return s.before ? reinterpret_cast<const float*>(s.before + offset) : nullptr;
  }
  DEVICE float* after(const Sequence& s) const {
    return reinterpret_cast<float*>(s.after + offset);
  }
  DEVICE const float* replayed(const Sequence& s, unsigned token) const {
    return reinterpret_cast<const float*>(s.replay + token * log_bytes + log_offset);
  }
  DEVICE float* logged(const Sequence& s, unsigned token) const {
    return reinterpret_cast<float*>(s.log + token * log_bytes + log_offset);
  }
};

}  // namespace recurrent

struct ConvolveArguments {
  const Step* step;
  Columns x, out;
  Vector weight, bias;
  recurrent::Place place;
  unsigned length;
  int activation;
};

// A thread has one channel of one sequence.
extern "C" __global__ void convolve(const ConvolveArguments a) {
  const unsigned channels = a.x.width;
  for_each_value(a.step->sequences, channels, [&](unsigned index, unsigned channel) {
    const Sequence s = a.step->sequence(index);
    const unsigned earlier = a.length + s.replayed, tokens = s.tokens, kept = tokens - s.logged;
    const auto input = [&](unsigned i) {
      if (i >= earlier) return a.x[s.first_row + i - earlier][channel];
      if (i >= a.length) return a.place.replayed(s, i - a.length)[channel];
      return s.before ? a.place.before(s)[i * channels + channel] : 0;
    };
    for (unsigned token = 0; token < tokens; ++token) {
      float sum = a.bias.at(channel);
      for (unsigned tap = 0; tap <= a.length; ++tap) {
        sum =
            fmaf(a.weight.at(channel * (a.length + 1) + tap), input(s.replayed + token + tap), sum);
      }
      a.out[s.first_row + token][channel] = activate(a.activation, sum);
      if (token >= kept) a.place.logged(s, token - kept)[channel] = input(earlier + token);
    }
    // In place, each value comes from a later one.
    for (unsigned i = 0; i < a.length; ++i) {
      a.place.after(s)[i * channels + channel] = input(s.replayed + kept + i);
    }
  });
}

struct DeltaArguments {
  const Step* step;
  Columns queries, keys, values, decays, strengths, out;
  Vector log_rates, decay_bias;
  recurrent::Place place;
  unsigned key_dim, value_dim;
};

namespace recurrent {

constexpr unsigned kStrip = 32, kWarps = 4;

// A block has one strip of a head's matrix: a lane has a column, and a warp every fourth row.
struct Shared {
  // Each thread's part of a sum down its column.
  float recalled[kWarps][kStrip], key_squares[kWarps][kStrip];
  float answers[kWarps][kStrip], query_squares[kWarps][kStrip];

  // [key_dim][kStrip]
  DEVICE float* matrix() { return reinterpret_cast<float*>(this + 1); }
};

DEVICE float total(const float (&parts)[kWarps][kStrip]) {
  const unsigned lane = threadIdx.x % 32;
  return parts[0][lane] + parts[1][lane] + parts[2][lane] + parts[3][lane];
}

struct Inputs {
  const float *keys, *values, *decays, *strengths;
};

DEVICE Inputs inputs_of(const DeltaArguments& a, const Sequence& s, unsigned token) {
  if (token >= s.replayed) {
    const size_t row = s.first_row + token - s.replayed;
    return {a.keys[row], a.values[row], a.decays[row], a.strengths[row]};
  }
  const float *keys = a.place.replayed(s, token), *decays = keys + a.keys.width + a.values.width;
  return {keys, keys + a.keys.width, decays, decays + a.decays.width};
}

DEVICE void write_log(const DeltaArguments& a, const Sequence& s) {
  for (unsigned token = 0; token < s.logged; ++token) {
    float* to = a.place.logged(s, token);
    const auto append = [&](const Columns& x) {
      const float* from = x[s.first_row + s.tokens - s.logged + token];
      for (unsigned i = threadIdx.x; i < x.width; i += blockDim.x) to[i] = from[i];
      to += x.width;
    };
    append(a.keys), append(a.values), append(a.decays), append(a.strengths);
  }
}

DEVICE void run_strip(const DeltaArguments& a, const Sequence& s, unsigned head, unsigned strip,
                      size_t start, Shared& shared) {
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32, size = a.key_dim * kStrip;
  const unsigned column = strip * kStrip + lane, value = head * a.value_dim + column;
  const unsigned key = head / (a.decays.width / (a.keys.width / a.key_dim)) * a.key_dim;
  const float rate = expf(a.log_rates.at(head)), bias = a.decay_bias.at(head);
  float* const matrix = shared.matrix();
  for (unsigned i = threadIdx.x; i < size; i += blockDim.x) {
    matrix[i] = s.before ? a.place.before(s)[start + i] : 0;
  }

  const unsigned tokens = s.replayed + s.tokens;
  for (unsigned token = 0; token < tokens; ++token) {
    const Inputs in = inputs_of(a, s, token);
    const float* keys = in.keys + key;
    float sum = 0, squares = 0;
    for (unsigned i = warp; i < a.key_dim; i += kWarps) {
      sum = fmaf(keys[i], matrix[i * kStrip + lane], sum),
      squares = fmaf(keys[i], keys[i], squares);
    }
    shared.recalled[warp][lane] = sum, shared.key_squares[warp][lane] = squares;
    __syncthreads();

    const float x = in.decays[head] + bias, decay = expf(-rate * (x > 20 ? x : log1pf(expf(x))));
    const float unit = 1 / sqrtf(total(shared.key_squares) + 1e-6f);
    const float wanted = column < a.value_dim ? in.values[value] : 0;
    const float change =
        fmaf(-decay * unit, total(shared.recalled), wanted) * sigmoid(in.strengths[head]) * unit;
    const bool is_new = token >= s.replayed, is_settled = token + 1 + s.logged == tokens;
    const size_t row = s.first_row + (is_new ? token - s.replayed : 0);
    const float* queries = a.queries[row] + key;
    sum = 0, squares = 0;
    for (unsigned i = warp; i < a.key_dim; i += kWarps) {
      float& entry = matrix[i * kStrip + lane];
      entry = fmaf(keys[i], change, entry * decay);
      sum = fmaf(queries[i], entry, sum), squares = fmaf(queries[i], queries[i], squares);
      if (is_settled) a.place.after(s)[start + i * kStrip + lane] = entry;
    }
    shared.answers[warp][lane] = sum, shared.query_squares[warp][lane] = squares;
    __syncthreads();

    if (is_new && warp == 0 && column < a.value_dim) {
      a.out[row][value] =
          total(shared.answers) / sqrtf((total(shared.query_squares) + 1e-6f) * a.key_dim);
    }
  }
}

}  // namespace recurrent

extern "C" __global__ void __launch_bounds__(32 * recurrent::kWarps)
    delta_rule(const DeltaArguments a) {
  using namespace recurrent;
  extern __shared__ uint4 shared[];
  const unsigned strips = (a.value_dim + kStrip - 1) / kStrip;
  for_each_unit(a.step->sequences, a.decays.width * strips, [&](unsigned index, unsigned unit) {
    const Sequence s = a.step->sequence(index);
    if (unit == 0) write_log(a, s);
    run_strip(a, s, unit / strips, unit % strips, size_t{unit} * a.key_dim * kStrip,
              *reinterpret_cast<Shared*>(shared));
  });
}
