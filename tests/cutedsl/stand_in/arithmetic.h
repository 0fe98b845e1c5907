// The PTX instructions that compute one register from others.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <string_view>
#include <type_traits>

#include "warp.h"

using Signed = std::int64_t;
using Word = std::uint32_t;

// An operand as whichever type the instruction asks for. Integers come extended to 64 bits.
struct Value {
  Bits bits;

  Value(std::integral auto value) : bits(value) {}
  Value(float value) : bits(std::bit_cast<Word>(value)) {}

  template <std::integral T>
  operator T() const {
    return static_cast<T>(bits);
  }
  operator float() const { return std::bit_cast<float>(Word(bits)); }
};

struct Arithmetic {
  // The opcode. It may end in `s` or `i` in the place of any signed type, or any integer type.
  std::string_view name;
  void (*run)(Warp&, const Instruction&);

  template <class Function>
  Arithmetic(std::string_view name, Function) : name(name), run(in_each_lane<Function>) {}

  template <class Function>
  static void in_each_lane(Warp& warp, const Instruction& instruction) {
    const auto [result, a, b, c, d] = instruction.operands;
    warp.write(result, [&](int lane) {
      return call<Function>(Value(warp.read(a, lane)), Value(warp.read(b, lane)),
                            Value(warp.read(c, lane)), Value(warp.read(d, lane)));
    });
  }

  template <class Function>
  static Bits call(Value a, Value b, Value c, Value d) {
    constexpr Function function;
    if constexpr (std::is_invocable_v<Function, Value>) {
      return Value(function(a)).bits;
    } else if constexpr (std::is_invocable_v<Function, Value, Value>) {
      return Value(function(a, b)).bits;
    } else if constexpr (std::is_invocable_v<Function, Value, Value, Value>) {
      return Value(function(a, b, c)).bits;
    } else {
      return Value(function(a, b, c, d)).bits;
    }
  }
};

inline Bits three_way(Bits a, Bits b, Bits c, Bits table) {
  const auto pick = [](Bits which, Bits one, Bits zero) { return (which & one) | (~which & zero); };
  const auto by_c = [&](int i) { return pick(c, -(table >> (i + 1) & 1), -(table >> i & 1)); };
  return pick(a, pick(b, by_c(6), by_c(4)), pick(b, by_c(2), by_c(0)));
}

inline Bits bit_field(Bits word, Bits start, Bits length) {
  return word >> std::min<Bits>(start % 256, 32) & ~(~Bits{0} << std::min<Bits>(length % 256, 32));
}

inline Word to_bfloat16(float value) {
  const auto bits = std::bit_cast<Word>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline const Arithmetic kArithmetic[] = {
    {"mov", [](Bits a) { return a; }},
    {"mov.halves", [](Bits low, Bits high, Bits width) { return low | high << width; }},
    {"selp", [](Bits a, Bits b, Bits first) { return first ? a : b; }},

    {"add.i", [](Bits a, Bits b) { return a + b; }},
    {"sub.i", [](Bits a, Bits b) { return a - b; }},
    {"neg.i", [](Bits a) { return -a; }},
    {"mul.lo.i", [](Bits a, Bits b) { return a * b; }},
    {"mul.wide.i", [](Bits a, Bits b) { return a * b; }},
    {"mad.lo.i", [](Bits a, Bits b, Bits c) { return a * b + c; }},
    {"mad.wide.i", [](Bits a, Bits b, Bits c) { return a * b + c; }},
    {"div.u32", [](Word a, Word b) { return b ? a / b : ~0u; }},
    {"rem.u32", [](Word a, Word b) { return b ? a % b : ~0u; }},
    {"min.s", [](Signed a, Signed b) { return std::min(a, b); }},
    {"min.i", [](Bits a, Bits b) { return std::min(a, b); }},
    {"max.s", [](Signed a, Signed b) { return std::max(a, b); }},
    {"max.i", [](Bits a, Bits b) { return std::max(a, b); }},

    {"and.i", [](Bits a, Bits b) { return a & b; }},
    {"or.i", [](Bits a, Bits b) { return a | b; }},
    {"xor.i", [](Bits a, Bits b) { return a ^ b; }},
    {"not.i", [](Bits a) { return ~a; }},
    {"lop3.b32", [](Bits a, Bits b, Bits c, Bits table) { return three_way(a, b, c, table); }},
    {"shl.i", [](Bits a, Bits count) { return count < 64 ? a << count : 0; }},
    {"shr.s", [](Signed a, Bits count) { return a >> std::min<Bits>(count, 63); }},
    {"shr.i", [](Bits a, Bits count) { return count < 64 ? a >> count : 0; }},
    {"shf.l.wrap.b32",
     [](Bits low, Bits high, Bits n) { return (high << 32 | low) << n % 32 >> 32; }},
    {"bfe.u32", [](Bits a, Bits start, Bits length) { return bit_field(a, start, length); }},

    {"setp.eq.i", [](Bits a, Bits b) { return a == b; }},
    {"setp.ne.i", [](Bits a, Bits b) { return a != b; }},
    {"setp.lt.s", [](Signed a, Signed b) { return a < b; }},
    {"setp.lt.i", [](Bits a, Bits b) { return a < b; }},
    {"setp.le.s", [](Signed a, Signed b) { return a <= b; }},
    {"setp.le.i", [](Bits a, Bits b) { return a <= b; }},
    {"setp.gt.s", [](Signed a, Signed b) { return a > b; }},
    {"setp.gt.i", [](Bits a, Bits b) { return a > b; }},
    {"setp.ge.s", [](Signed a, Signed b) { return a >= b; }},
    {"setp.ge.i", [](Bits a, Bits b) { return a >= b; }},

    {"add.f32", [](float a, float b) { return a + b; }},
    {"sub.f32", [](float a, float b) { return a - b; }},
    {"neg.f32", [](float a) { return -a; }},
    {"mul.f32", [](float a, float b) { return a * b; }},
    {"fma.rn.f32", [](float a, float b, float c) { return std::fma(a, b, c); }},
    {"cvt.f32.f16", [](std::uint16_t a) { return float(std::bit_cast<_Float16>(a)); }},
    {"cvt.rn.f16.f32", [](float a) { return std::bit_cast<std::uint16_t>(_Float16(a)); }},
    {"cvt.f32.bf16", [](Bits a) { return a << 16; }},
    {"cvt.rn.bf16.f32", [](float a) { return to_bfloat16(a); }},
};
