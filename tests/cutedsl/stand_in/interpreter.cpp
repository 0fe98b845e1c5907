// Runs a kernel that ptx.py has decoded: block after block, and a warp at a time.
#include <span>
#include <stdexcept>
#include <string>

#include "arithmetic.h"
#include "warp.h"

struct Tensor {
  Bits start, end;
};

struct Launch {
  const Instruction* code;
  Bits code_size;
  const Bits* registers;  // the first value of each
  Bits register_count;
  const Tensor* tensors;
  Bits tensor_count;
  Bits blocks, threads, shared_bytes;
};

namespace {

using Fault = std::runtime_error;

enum Slot { kThreadIndex, kBlockIndex };
enum Operation {
  kBranch,
  kBarrier,
  kShuffle,
  kLoadGlobal,
  kStoreGlobal,
  kLoadShared,
  kStoreShared,
  kFirstArithmetic,
};
constexpr std::string_view kNames[kFirstArithmetic] = {
    "bra", "bar.sync", "shfl.sync.bfly.b32", "ld.global", "st.global", "ld.shared", "st.shared"};

constexpr char kDeadlock[] = "deadlock: some threads never reach a shuffle or barrier";

class Block {
 public:
  explicit Block(const Launch& launch)
      : launch_(launch), end_(launch.code_size), warps_(launch.threads / kLanes) {
    if (launch.threads % kLanes) throw Fault("a block must be whole warps");
    for (Warp& warp : warps_) warp.registers.resize(launch.register_count);
  }

  void run(Bits index) {
    reset(index);
    while (true) {
      const std::size_t place = run_to_barrier(warps_[0]);
      for (Warp& warp : std::span(warps_).subspan(1)) {
        if (run_to_barrier(warp) != place) throw Fault(kDeadlock);
      }
      if (place == end_) return;
      for (Warp& warp : warps_) warp.places.fill(place + 1);
      for (Uses& uses : uses_) uses.writer = uses.reader = kNobody;
    }
  }

 private:
  static constexpr int kNobody = -1, kSeveral = -2;
  static constexpr int kMaxBranches = 1 << 22;  // in a block, since Ctrl-C cannot stop a loop here

  // Of a byte of shared memory. The threads are those since the last barrier.
  struct Uses {
    int writer = kNobody, reader = kNobody;
    bool is_written = false;
  };

  void reset(Bits index) {
    shared_.assign(launch_.shared_bytes, 0);
    uses_.assign(launch_.shared_bytes, {});
    branches_ = 0;
    Bits thread = 0;
    for (Warp& warp : warps_) {
      for (Bits i = 0; i < launch_.register_count; ++i)
        warp.registers[i].fill(launch_.registers[i]);
      for (Bits& lane : warp.registers[kThreadIndex]) lane = thread++;
      warp.registers[kBlockIndex].fill(index);
      warp.places.fill(0);
    }
  }

  // Returns the place of that barrier, or the end. The threads that are furthest behind run first.
  std::size_t run_to_barrier(Warp& warp) {
    std::uint32_t waiting = 0;
    while (true) {
      std::size_t place = end_, limit = end_;
      std::uint32_t here = 0;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!(waiting >> lane & 1)) place = std::min(place, warp.places[lane]);
      }
      if (place == end_ && waiting) throw Fault(kDeadlock);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (warp.places[lane] == place) here |= 1u << lane;
        if (warp.places[lane] > place) limit = std::min(limit, warp.places[lane]);
      }
      if (place == end_ || (here == ~0u && launch_.code[place].operation == kBarrier)) return place;
      waiting = run_together(warp, here, place, limit) ? waiting & ~here : waiting | here;
    }
  }

  // Runs some threads until they branch or meet others. False if they have to wait where they are.
  bool run_together(Warp& warp, std::uint32_t here, const std::size_t start, std::size_t limit) {
    const auto move = [&](std::uint32_t lanes, std::size_t place) {
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lanes >> lane & 1) warp.places[lane] = place;
      }
    };
    std::size_t place = start;
    for (; place < limit; ++place) {
      const Instruction& instruction = launch_.code[place];
      warp.active = here & guarded(warp, instruction);
      if (instruction.operation == kBranch) {
        if (++branches_ > kMaxBranches) throw Fault("a loop seems endless");
        move(here, place + 1);
        move(warp.active, instruction.number);
        return true;
      }
      if (!warp.active) continue;
      if (instruction.operation == kBarrier) break;
      if (instruction.operation == kShuffle && warp.active != ~0u) break;
      try {
        execute(warp, instruction);
      } catch (const Fault& fault) {
        throw Fault(fault.what() + (", in step " + std::to_string(place)));
      }
    }
    move(here, place);
    return place != start;
  }

  static std::uint32_t guarded(const Warp& warp, const Instruction& instruction) {
    if (!instruction.guard.mask) return ~0u;
    std::uint32_t lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane) lanes |= warp.read(instruction.guard, lane) << lane;
    return instruction.guard_is_negated ? ~lanes : lanes;
  }

  void execute(Warp& warp, const Instruction& instruction) {
    const Operand* operands = instruction.operands;
    if (instruction.operation >= kFirstArithmetic) {
      kArithmetic[instruction.operation - kFirstArithmetic].run(warp, instruction);
    } else if (instruction.operation == kShuffle) {
      warp.write(operands[0], [&](int lane) {
        return warp.read(operands[1], (lane ^ warp.read(operands[2], lane)) % kLanes);
      });
    } else {
      if (instruction.size == 1) access<std::uint8_t>(warp, instruction);
      if (instruction.size == 2) access<std::uint16_t>(warp, instruction);
      if (instruction.size == 4) access<std::uint32_t>(warp, instruction);
      if (instruction.size == 8) access<std::uint64_t>(warp, instruction);
    }
  }

  // The operands are the address, and then the values.
  template <class T>
  void access(Warp& warp, const Instruction& instruction) {
    const Bits operation = instruction.operation, length = sizeof(T) * instruction.count;
    const bool loading = operation == kLoadGlobal || operation == kLoadShared;
    const int first = std::countr_zero(warp.active);
    Lanes addresses;
    Bits low = ~Bits{0}, high = 0, all = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const Bits base = warp.read(instruction.operands[0], warp.is_active(lane) ? lane : first);
      const Bits address = addresses[lane] = base + instruction.number;
      low = std::min(low, address), high = std::max(high, address), all |= address;
    }
    if (all % length) throw Fault("misaligned access of " + std::to_string(length) + " bytes");
    const auto within = [&](Tensor tensor) {
      return tensor.start <= low && high < tensor.end && length <= tensor.end - high;
    };
    if (operation == kLoadShared || operation == kStoreShared) {
      if (!within({0, shared_.size()})) throw Fault("out of bounds in shared memory");
      check_order(warp, addresses, length, loading);
      for (Bits& address : addresses) address += reinterpret_cast<Bits>(shared_.data());
    } else if (std::none_of(launch_.tensors, launch_.tensors + launch_.tensor_count, within)) {
      throw Fault("out of bounds: no tensor holds all that a warp reads or writes at once");
    }

    for (Bits i = 0; i < instruction.count; ++i) {
      const Operand value = instruction.operands[1 + i];
      const auto at = [&](int lane) -> T& { return reinterpret_cast<T*>(addresses[lane])[i]; };
      if (loading) warp.write(value, at);
      for (int lane = 0; !loading && lane < kLanes; ++lane) {
        if (warp.is_active(lane)) at(lane) = warp.read(value, lane);
      }
    }
  }

  void check_order(const Warp& warp, const Lanes& addresses, Bits length, bool loading) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!warp.is_active(lane)) continue;
      const int thread = warp.registers[kThreadIndex][lane];
      const auto is_other = [&](int user) { return user != kNobody && user != thread; };
      for (Uses& uses : std::span(uses_).subspan(addresses[lane], length)) {
        if (is_other(uses.writer) || (loading ? !uses.is_written : is_other(uses.reader))) {
          throw Fault("a race: shared memory is unwritten, or shared with no barrier in between");
        }
        if (loading) uses.reader = is_other(uses.reader) ? kSeveral : thread;
        if (!loading) uses.writer = thread, uses.is_written = true;
      }
    }
  }

  const Launch& launch_;
  const std::size_t end_;
  std::vector<Warp> warps_;
  std::vector<unsigned char> shared_;
  std::vector<Uses> uses_;
  int branches_ = 0;
};

}  // namespace

// The names of the operations by their numbers, and null after the last.
extern "C" const char* operation_name(std::size_t number) {
  if (number < kFirstArithmetic) return kNames[number].data();
  number -= kFirstArithmetic;
  return number < std::size(kArithmetic) ? kArithmetic[number].name.data() : nullptr;
}

// Returns the fault, or null.
extern "C" const char* run(const Launch* launch) {
  thread_local std::string message;
  try {
    Block block(*launch);
    for (Bits index = 0; index < launch->blocks; ++index) block.run(index);
    return nullptr;
  } catch (const Fault& fault) {
    return (message = fault.what()).c_str();
  }
}
