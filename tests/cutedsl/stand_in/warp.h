// A decoded PTX instruction, and the registers of the 32 threads that run it together.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

using Bits = std::uint64_t;
constexpr int kLanes = 32;
using Lanes = std::array<Bits, kLanes>;

// Every operand is a register. Constants and parameters are registers that nothing writes.
struct Operand {
  Bits slot, mask, sign;

  // Cuts a value to the operand's type, and extends it by that type's sign, if it has one.
  Bits typed(Bits bits) const { return ((bits & mask) ^ sign) - sign; }
};

struct Instruction {
  Bits operation;
  Bits number;  // a branch's target, or an address's offset
  Bits size;    // of each value that is loaded or stored
  Bits count;   // of those values
  Bits guard_is_negated;
  Operand guard, operands[5];
};

struct Warp {
  std::vector<Lanes> registers;
  std::array<std::size_t, kLanes> places;  // each thread's next instruction
  std::uint32_t active;                    // the threads that the current instruction acts on

  bool is_active(int lane) const { return active >> lane & 1; }

  Bits read(Operand operand, int lane) const {
    return operand.typed(registers[operand.slot][lane]);
  }

  template <class Value>
  void write(Operand operand, Value value_of_lane) {
    Lanes values;  // a source may be the same register
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = operand.typed(value_of_lane(lane));
    Lanes& target = registers[operand.slot];
    for (Bits lane = 0, lanes = active; lane < kLanes; ++lane) {
      target[lane] = lanes >> lane & 1 ? values[lane] : target[lane];
    }
  }
};
