// Runs all of a program in one parallel region.
//
// A row's arithmetic depends on nothing but its own sequence: threads only share out work whose
// order of sums is fixed.
#pragma once

#include "program.h"

namespace bitlathe::cpu {

class Decoder {
 public:
  Decoder(const Kernels& kernels, const Threads& threads, Words program)
      : kernels_(kernels), threads_(threads), program_(program) {}

  // Threads may call it at once.
  void run(Words step) const;

 private:
  const Kernels& kernels_;
  Threads threads_;
  Program program_;
};

// What the operations of one step share.
struct Workspace : Context {
  const Cache& cache;
  Step& step;
  Matrix activations;  // float32, a row for each token

  Matrix operator[](Columns columns) const {
    return {activations.data + columns.start * sizeof(float), activations.stride, Dtype::float32};
  }

  // New float32 rows, in the arena.
  Matrix take(int64_t rows, int64_t width) const;

  // A tensor's values as float32, in the arena. Null if it is absent.
  const float* floats_of(const Tensor& tensor) const;

  // x with its columns in the order of the weight's, in the arena if that differs.
  Matrix ordered_for(const Tensor& weight, Matrix x, int64_t rows) const;
};

void execute(const Workspace& work, const Attend& operation);
void execute(const Workspace& work, const Convolve& operation);
void execute(const Workspace& work, const DeltaRule& operation);
void execute(const Workspace& work, const Experts& operation);

// How many tasks the attention of one sequence makes.
int64_t attention_tasks(const KeysValues& layer, int64_t group, int64_t past, int64_t tokens,
                        int threads);

}  // namespace bitlathe::cpu
