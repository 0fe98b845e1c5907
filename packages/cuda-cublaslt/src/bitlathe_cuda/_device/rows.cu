// The decoder's operations on single rows. bitlathe_core.decoder says what each computes.
#include "layout.cuh"
#include "step.cuh"

struct CopyArguments {
  const Word* count;
  const Word* rows;  // of `from`; null for all
  const int* perm;   // likewise its columns
  const char* from;
  char* to;
  unsigned from_pitch, to_pitch, width;
  int from_type, to_type;
};

extern "C" __global__ void copy_rows(const CopyArguments a) {
  for_each_value(*a.count, a.width, [&](size_t row, unsigned column) {
    const size_t at =
        (a.rows ? a.rows[row] : row) * a.from_pitch + (a.perm ? a.perm[column] : column);
    store(a.to_type, a.to, row * a.to_pitch + column, load(a.from_type, a.from, at));
  });
}

struct EmbedArguments {
  const Step* step;
  Columns out;
  Weight w;
  Format format;  // with no bits, the weight is a matrix of `scale_type`
};

extern "C" __global__ void embed(const EmbedArguments a) {
  for_each_value(a.step->rows, a.out.width, [&](unsigned row, unsigned column) {
    const size_t token = a.step->row(row).token;
    a.out[row][column] = a.format.bits
                             ? value_at(a.w, a.format, token, column)
                             : load(a.format.scale_type, a.w.data, token * a.w.k + column);
  });
}

struct NormArguments {
  const Step* step;
  Columns x, out;
  Vector weight;
  unsigned size;
  float epsilon, offset;
};

// It needs a float of shared memory for each warp.
extern "C" __global__ void rms_norm(const NormArguments a) {
  extern __shared__ uint4 shared[];
  float* const sums = reinterpret_cast<float*>(shared);
  for_each_unit(a.step->rows, a.x.width / a.size, [&](unsigned row, unsigned head) {
    const float* x = a.x[row] + head * a.size;
    float sum = 0;
    for (unsigned i = threadIdx.x; i < a.size; i += blockDim.x) sum = fmaf(x[i], x[i], sum);
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) sum += sums[warp];
    const float factor = 1 / sqrtf(sum / a.size + a.epsilon);
    for (unsigned i = threadIdx.x; i < a.size; i += blockDim.x) {
      a.out[row][head * a.size + i] = x[i] * factor * (a.offset + a.weight.at(i));
    }
    __syncthreads();
  });
}

struct RopeArguments {
  const Step* step;
  Columns x;
  unsigned head_dim, rotation;
};

extern "C" __global__ void rope(const RopeArguments a) {
  const Step& step = *a.step;
  const unsigned half = a.head_dim / 2;
  for_each_value(step.rows, a.x.width / a.head_dim * half, [&](unsigned row, unsigned pair) {
    const Word rotations = step.sequence(step.row(row).sequence).rotations;
    const Rotation& rotation = step.at<Rotation>(rotations)[a.rotation];
    const unsigned i = pair % half;
    if (i >= rotation.count) return;
    const float angle =
        float(step.row(row).position) * load(rotation.type, rotation.frequencies, i);
    // sincosf would reduce a large angle in local memory.
    const double turns = angle * 0.15915494309189535;
    float sine, cosine;
    sincospif(float(2 * (turns - rint(turns))), &sine, &cosine);
    float* const x = a.x[row] + pair / half * a.head_dim + i;
    const float scaling = __uint_as_float(rotation.scaling), u = x[0], v = x[rotation.count];
    x[0] = fmaf(u, cosine, -v * sine) * scaling;
    x[rotation.count] = fmaf(v, cosine, u * sine) * scaling;
  });
}

struct TemperatureArguments {
  const Step* step;
  Columns x;
  Word period;
  float growth;
};

extern "C" __global__ void temperature(const TemperatureArguments a) {
  for_each_value(a.step->rows, a.x.width, [&](unsigned row, unsigned column) {
    a.x[row][column] *= fmaf(a.growth, log1pf(float(a.step->row(row).position / a.period)), 1.f);
  });
}

struct GateArguments {
  const Step* step;
  Columns x, up, out;
  int activation;
};

extern "C" __global__ void gate(const GateArguments a) {
  for_each_value(a.step->rows, a.out.width, [&](unsigned row, unsigned column) {
    const float x = a.x[row][a.x.width == 1 ? 0 : column];
    a.out[row][column] = activate(a.activation, x) * a.up[row][column];
  });
}

struct ScaleArguments {
  const Step* step;
  Columns x, out;
  Vector weight;
  unsigned weight_step;  // 0 where one value serves all
  float factor;
  int adds;
};

extern "C" __global__ void scale(const ScaleArguments a) {
  for_each_value(a.step->rows, a.out.width, [&](unsigned row, unsigned column) {
    const float x = a.x[row][column] * a.weight.at(column * a.weight_step, 1);
    a.out[row][column] = fmaf(x, a.factor, a.adds ? a.out[row][column] : 0);
  });
}

struct GatherArguments {
  const Step* step;
  Columns x, out;
  unsigned run, stride;
};

extern "C" __global__ void gather(const GatherArguments a) {
  for_each_value(a.step->rows, a.out.width, [&](unsigned row, unsigned column) {
    a.out[row][column] = a.x[row][column / a.run * a.stride + column % a.run];
  });
}

struct ClearArguments {
  const Step* step;
  Columns x;
};

extern "C" __global__ void clear_padding(const ClearArguments a) {
  for_each_value(a.step->rows, a.x.width, [&](unsigned row, unsigned column) {
    const Row& own = a.step->row(row);
    const bool* mask = a.step->sequence(own.sequence).mask;
    if (mask && !mask[own.index]) a.x[row][column] = 0;
  });
}

struct CapArguments {
  const Step* step;
  Columns logits;
  float cap;
};

extern "C" __global__ void cap_logits(const CapArguments a) {
  for_each_value(a.step->logits, a.logits.width, [&](unsigned row, unsigned column) {
    a.logits[row][column] = capped(a.logits[row][column], a.cap);
  });
}
