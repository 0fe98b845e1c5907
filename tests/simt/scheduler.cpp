#include "scheduler.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "fiber.h"

namespace simt {
namespace {

enum class State { kReady, kAtBarrier, kAtExchange, kExited };

struct Worker {
  explicit Worker(void (*entry)()) : fiber(entry) {}
  Fiber fiber;
  Thread thread;
  State state;
  Site site;
  LaneMask mask;
  const void* value;
  std::size_t value_size;
  const std::byte* slots;
};

Fiber scheduler;
std::deque<Worker> pool;  // kept between launches; a deque never moves its fibers
std::vector<Worker*> workers;
Worker* running = nullptr;
const std::function<void()>* kernel;
void* shared;
std::size_t shared_size;

void wait(State state) {
  running->state = state;
  running->fiber.switch_to(scheduler);
}

void work() {
  Fiber::entered(scheduler);
  for (;;) {
    (*kernel)();
    wait(State::kExited);
  }
}

bool same_place(const Worker& a, const Worker& b) {
  return a.state == b.state && a.site.line == b.site.line &&
         (a.site.file == b.site.file || !std::strcmp(a.site.file, b.site.file));
}

[[noreturn]] void report_stuck(Worker& waiting, const Worker& other) {
  for (const Worker* worker : {static_cast<const Worker*>(&waiting), &other}) {
    std::fprintf(stderr, "thread %u ", worker->thread.flat_index);
    if (worker->state == State::kExited) {
      std::fprintf(stderr, "has exited\n");
    } else {
      std::fprintf(stderr, "waits at the %s at %s:%d\n",
                   worker->state == State::kAtBarrier ? "barrier" : "exchange", worker->site.file,
                   worker->site.line);
    }
  }
  running = &waiting;
  fail(other.state == State::kExited ? "deadlock" : "divergence");
}

// A lane that `worker`'s exchange still lacks, or null.
const Worker* missing_lane(Worker* const* lanes, const Worker& worker) {
  for (LaneMask rest = worker.mask; rest; rest &= rest - 1) {
    const Worker& other = *lanes[std::countr_zero(rest)];
    if (!same_place(worker, other) || other.mask != worker.mask) return &other;
  }
  return nullptr;
}

// Runs a subgroup until each lane has exited or waits at the block's barrier.
void run_subgroup(Worker* const* lanes, unsigned count, bool backwards) {
  static std::byte slots[64 * kMaxExchangeBytes];
  for (bool released = true; released;) {
    for (unsigned i = 0; i < count; ++i) {
      running = lanes[backwards ? count - 1 - i : i];
      if (running->state == State::kReady) scheduler.switch_to(running->fiber);
    }
    released = false;
    for (unsigned i = 0; i < count; ++i) {
      if (lanes[i]->state != State::kAtExchange || missing_lane(lanes, *lanes[i])) continue;
      for (LaneMask rest = lanes[i]->mask; rest; rest &= rest - 1) {
        Worker& lane = *lanes[std::countr_zero(rest)];
        std::memcpy(slots + lane.thread.lane * kMaxExchangeBytes, lane.value, lane.value_size);
        lane.slots = slots;
        lane.state = State::kReady;
      }
      released = true;
    }
  }
  for (unsigned i = 0; i < count; ++i) {
    if (lanes[i]->state == State::kAtExchange) {
      report_stuck(*lanes[i], *missing_lane(lanes, *lanes[i]));
    }
  }
}

void run_block(const Launch& launch) {
  const unsigned count = workers.size(), width = launch.subgroup_size;
  const unsigned subgroups = (count + width - 1) / width;
  for (;;) {
    for (unsigned i = 0; i < subgroups; ++i) {
      const unsigned first = (launch.backwards ? subgroups - 1 - i : i) * width;
      run_subgroup(&workers[first], std::min(width, count - first), launch.backwards);
    }
    const auto waiting = std::ranges::find(workers, State::kAtBarrier, &Worker::state);
    if (waiting == workers.end()) return;
    for (const Worker* other : workers) {
      if (!same_place(**waiting, *other)) report_stuck(**waiting, *other);
    }
    for (Worker* worker : workers) worker->state = State::kReady;
  }
}

Dim3 unflatten(unsigned index, Dim3 size) {
  return {index % size.x, index / size.x % size.y, index / size.x / size.y};
}

}  // namespace

const Thread& self() { return running->thread; }
void* shared_memory() { return shared; }
std::size_t shared_bytes() { return shared_size; }

LaneMask existing_lanes() {
  const Thread& thread = self();
  const auto count = std::min<std::size_t>(thread.subgroup_size,
                                           workers.size() - (thread.flat_index - thread.lane));
  return kAllLanes >> (64 - count);
}

void fail(const char* message) {
  std::fprintf(stderr, "simt: %s", message);
  if (running) {
    const Dim3 block = self().block_index;
    std::fprintf(stderr, ", in thread %u of block (%u, %u, %u)", self().flat_index, block.x,
                 block.y, block.z);
  }
  std::fprintf(stderr, "\n");
  std::_Exit(1);
}

void barrier(Site site) {
  running->site = site;
  wait(State::kAtBarrier);
}

const std::byte* detail::exchange(const void* value, std::size_t size, LaneMask mask, Site site) {
  if (!(mask >> self().lane & 1)) fail("a lane is not in the mask of its own exchange");
  running->site = site;
  running->mask = mask;
  running->value = value;
  running->value_size = size;
  wait(State::kAtExchange);
  return running->slots;
}

void run(const Launch& launch, const std::function<void()>& body) {
  const unsigned threads = launch.block.x * launch.block.y * launch.block.z;
  const unsigned blocks = launch.grid.x * launch.grid.y * launch.grid.z;
  const unsigned width = launch.subgroup_size;
  if (!threads || !blocks) fail("an empty launch");
  while (pool.size() < threads) pool.emplace_back(work);
  workers.resize(threads);
  kernel = &body;
  shared_size = launch.shared_bytes;
  if (posix_memalign(&shared, 128, shared_size)) fail("out of memory");
  for (unsigned i = 0; i < blocks; ++i) {
    const Dim3 block = unflatten(launch.backwards ? blocks - 1 - i : i, launch.grid);
    std::memset(shared, 0xff, shared_size);
    for (unsigned t = 0; t < threads; ++t) {
      workers[t] = &pool[t];
      pool[t].thread = {unflatten(t, launch.block),
                        block,
                        launch.block,
                        launch.grid,
                        t,
                        t % width,
                        t / width,
                        width};
      pool[t].state = State::kReady;
    }
    run_block(launch);
  }
  running = nullptr;
  std::free(shared);
}

}  // namespace simt
