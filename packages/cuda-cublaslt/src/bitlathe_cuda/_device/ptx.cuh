// Every line of PTX in the kernels, one instruction to a statement. All of it needs only sm_80.
// No CUDA header is included anywhere, since NVRTC comes without them.
#pragma once

#define DEVICE __device__ __forceinline__

enum Type { kFloat32, kBfloat16, kFloat16, kInt32, kInt8 };

// d += a @ b, where a is 16 x 16 and b is 16 x 8. With g = lane / 4 and t = lane % 4, a lane holds
//   a[i]   row g + 8 * (i % 2), columns 2t + 8 * (i / 2) and the next
//   b[i]   column g, rows 2t + 8i and the next
//   d[i]   row g + 8 * (i / 2), column 2t + i % 2
DEVICE void mma(int type, float (&d)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  if (type == kFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

// a * b + c on pairs of 16-bit floats. sm_80 has no plain addition for bfloat16.
DEVICE unsigned fma_pairs(int type, unsigned a, unsigned b, unsigned c) {
  unsigned d;
  if (type == kFloat16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

DEVICE unsigned round_to_pair(int type, float low, float high) {
  unsigned d;
  if (type == kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  }
  return d;
}

DEVICE float widen(int type, unsigned short value) {
  if (type == kBfloat16) return __uint_as_float(unsigned{value} << 16);
  float d;
  asm("cvt.f32.f16 %0, %1;" : "=f"(d) : "h"(value));
  return d;
}

// (a & b) ^ c. With two constants, the compiler would make it two instructions.
DEVICE unsigned and_xor(unsigned a, unsigned b, unsigned c) {
  unsigned d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// Starts to copy 16 aligned bytes to shared memory. Those past `size` are not read, and become
// zero.
DEVICE void start_copy(char* to, const char* from, unsigned size = 16) {
  const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(to));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(address), "l"(from), "r"(size)
               : "memory");
}

DEVICE void close_batch_of_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for this thread's batches of copies, but for the latest `pending`, which is at most 2.
DEVICE void wait_for_copies(int pending) {
  if (pending == 0) asm volatile("cp.async.wait_group 0;" : : : "memory");
  if (pending == 1) asm volatile("cp.async.wait_group 1;" : : : "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" : : : "memory");
}
