// All of a mixture of experts but its two products.
#include "routing.cuh"
#include "step.cuh"

struct RouteArguments {
  const Step* step;
  Columns logits;
  Vector choice_bias, expert_factors;
  Choice* choices;
  unsigned top_k;
  int normalize, is_softmax;
  float epsilon, factor;
};

// Orders all floats, so that even NaNs choose `top_k` different experts.
DEVICE unsigned ordered(float value) {
  const unsigned bits = value == 0 ? 0 : __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// A block has a row, and needs a word of shared memory for each expert.
extern "C" __global__ void route(const RouteArguments a) {
  extern __shared__ uint4 shared[];
  unsigned* const ranks = reinterpret_cast<unsigned*>(shared);
  const unsigned count = a.logits.width, lane = threadIdx.x % 32;
  for_each_unit(a.step->rows, 1, [&](size_t row, unsigned) {
    const float* logits = a.logits[row];
    float top = minus_infinity(), total = 0;
    for (unsigned i = lane; i < count; i += 32) top = fmaxf(top, logits[i]);
    top = warp_max(top);
    for (unsigned i = lane; i < count; i += 32) total += expf(logits[i] - top);
    total = warp_sum(total);
    const auto score = [&](unsigned i) {
      return a.is_softmax ? expf(logits[i] - top) / total : sigmoid(logits[i]);
    };

    for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
      ranks[i] = ordered(a.choice_bias.data ? score(i) + a.choice_bias.at(i) : logits[i]);
    }
    __syncthreads();
    Choice* const choices = a.choices + row * a.top_k;
    for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
      unsigned ahead = 0;
      for (unsigned j = 0; j < count; ++j)
        ahead += ranks[j] > ranks[i] || (ranks[j] == ranks[i] && j < i);
      if (ahead < a.top_k) choices[ahead].expert = i;
    }
    __syncthreads();
    for (unsigned i = threadIdx.x; i < a.top_k; i += blockDim.x) {
      float sum = 0;
      for (unsigned j = 0; j < a.top_k; ++j) sum += score(choices[j].expert);
      const unsigned expert = choices[i].expert;
      const float share = a.normalize ? score(expert) / (sum + a.epsilon) : score(expert);
      choices[i].weight = share * a.expert_factors.at(expert, 1) * a.factor;
    }
  });
}

struct SortArguments {
  const Step* step;
  Choice* choices;
  Task* tasks;
  unsigned top_k, experts, task_rows, task_count;
};

// It is one block, with a word of shared memory for each expert.
extern "C" __global__ void sort_choices(const SortArguments a) {
  extern __shared__ uint4 shared[];
  unsigned* const counts = reinterpret_cast<unsigned*>(shared);
  const unsigned pairs = a.step->rows * a.top_k;
  for (unsigned expert = threadIdx.x; expert < a.experts; expert += blockDim.x) {
    unsigned count = 0;
    for (unsigned pair = 0; pair < pairs; ++pair) count += a.choices[pair].expert == expert;
    counts[expert] = count;
  }
  for (unsigned task = threadIdx.x; task < a.task_count; task += blockDim.x) a.tasks[task] = {};
  __syncthreads();

  for (unsigned expert = threadIdx.x; expert < a.experts; expert += blockDim.x) {
    if (!counts[expert]) continue;
    unsigned place = 0, task = 0;
    for (unsigned other = 0; other < expert; ++other) {
      place += counts[other], task += (counts[other] + a.task_rows - 1) / a.task_rows;
    }
    const unsigned end = place + counts[expert];
    for (unsigned row = place; row < end; row += a.task_rows) a.tasks[task++] = {expert, row, end};
    for (unsigned pair = 0; place < end; ++pair) {
      if (a.choices[pair].expert == expert) a.choices[pair].place = place++;
    }
  }
}

struct PairsArguments {
  const Step* step;
  const Choice* choices;
  const Expert* experts;  // those that will read `out`
  Columns x, out;
  unsigned top_k;
  int activation, is_clamped;
  float alpha, limit;
};

// Writes the sorted rows, each in its expert's order of columns.
template <class Value>
DEVICE void write_sorted(const PairsArguments& a, Value value) {
  for_each_value(a.step->rows * a.top_k, a.out.width, [&](unsigned pair, unsigned column) {
    const Choice choice = a.choices[pair];
    const int* perm = a.experts[choice.expert].perm;
    a.out[choice.place][column] = value(pair / a.top_k, choice.place, perm ? perm[column] : column);
  });
}

extern "C" __global__ void spread(const PairsArguments a) {
  write_sorted(a, [&](unsigned row, unsigned, unsigned column) { return a.x[row][column]; });
}

extern "C" __global__ void gate_pairs(const PairsArguments a) {
  write_sorted(a, [&](unsigned, unsigned place, unsigned column) {
    const float* both = a.x[place];
    if (!a.is_clamped) return activate(a.activation, both[column]) * both[a.out.width + column];
    const auto at_most = [&](float x) { return x > a.limit ? a.limit : x; };  // keeps a NaN
    const float g = at_most(both[2 * column]), u = -at_most(-at_most(both[2 * column + 1]));
    return g * sigmoid(a.alpha * g) * (u + 1);
  });
}

extern "C" __global__ void combine(const PairsArguments a) {
  for_each_value(a.step->rows, a.out.width, [&](size_t row, unsigned column) {
    float sum = 0;
    for (unsigned i = 0; i < a.top_k; ++i) {
      const Choice choice = a.choices[row * a.top_k + i];
      sum = fmaf(choice.weight, a.x[choice.place][column], sum);
    }
    a.out[row][column] = sum;
  });
}
