// Adds a step's keys and values to the cache, and shares its attention among the threads.
//
// The positions are cut into splits at fixed places. A query's result is those of its splits,
// merged from first to last. So it is the same whether one task walks all the splits, as in a
// prompt, or each has its own task, as for a few tokens.
#include <cmath>
#include <cstring>

#include "decoder.h"

namespace bitlathe::cpu {
namespace {

constexpr int64_t kSplitPages = 4;
constexpr int64_t kTaskQueries = 96;  // that use a page while it is in L1
constexpr int64_t kTasksPerThread = 4;

// How the work of one sequence and one head of the cache is cut into tasks.
struct Share {
  Share(const KeysValues& layer, int64_t group, int64_t past, int64_t tokens, int threads)
      : queries(tokens * group),
        first_split(std::max<int64_t>(0, past + 1 - layer.window) / kPagePositions / kSplitPages),
        end_split(ceil_div(past + tokens, kPagePositions * kSplitPages)) {
    const int64_t wanted = ceil_div(threads == 1 ? 1 : kTasksPerThread * threads, layer.heads);
    const bool has_enough = queries > kTaskQueries || wanted == 1;
    parts = has_enough ? 1 : end_split - first_split;
    // Tasks that share a split each read it, so few queries are parted only to keep threads busy.
    const int64_t least = std::clamp<int64_t>(queries * parts * layer.heads / threads, 1, 12);
    task_queries = std::clamp(ceil_div(queries * parts, wanted), least, kTaskQueries);
  }

  int64_t tasks() const { return parts * ceil_div(queries, task_queries); }

  int64_t queries, first_split, end_split;
  int64_t parts;  // one for each split, or one for all
  int64_t task_queries;
  std::byte* partials = nullptr;  // [part][head][query]
};

struct Task {
  Queries queries;
  int64_t end_page;  // of its last split
};

class Layer {
 public:
  Layer(const Workspace& work, const Attend& op)
      : work_(work),
        op_(op),
        layer_(std::get<KeysValues>(work.cache.layers[op.layer])),
        place_(work.cache.places[op.layer]),
        dim_(layer_.head_dim),
        width_(ceil_div(dim_, kWidthMultiple) * kWidthMultiple),
        group_(op.queries.width / dim_ / layer_.heads),
        partial_bytes_(sizeof(Partial) + width_ * sizeof(float)),
        queries_(work.arena.take<float>(work.step.rows * op.queries.width)),
        sinks_(work.floats_of(op.sinks)) {}

  void run() const {
    const Step& step = work_.step;
    work_.each(layer_.heads * step.rows, 16 * dim_, [&](int64_t i) {
      const Sequence& sequence = step.owner(i % step.rows);
      store(sequence, i / step.rows, i % step.rows - sequence.first_row);
    });

    const int64_t count = std::ssize(step.sequences);
    Share* shares = work_.arena.take<Share>(count);
    int64_t tasks = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Sequence& it = step.sequences[i];
      Share& share = shares[i] = {layer_, group_, it.past, it.tokens, work_.team.size()};
      share.partials =
          work_.arena.take<std::byte>(share.parts * layer_.heads * share.queries * partial_bytes_);
      tasks += layer_.heads * share.tasks();
    }
    Task* list = work_.arena.take<Task>(tasks);
    Task* end = list;
    for (int64_t i = 0; i < count; ++i) end = list_tasks(step.sequences[i], shares[i], end);
    const int64_t scratch_bytes = kTaskQueries * partial_bytes_;
    std::byte* scratch = work_.arena.take<std::byte>(work_.team.size() * scratch_bytes);
    work_.team.share(tasks, 1, [&](int64_t from, int64_t to, int member) {
      for (int64_t i = from; i < to; ++i) run_task(list[i], scratch + member * scratch_bytes);
    });

    work_.each(step.rows * layer_.heads, group_ * dim_ * (1 + shares[0].parts), [&](int64_t i) {
      const int64_t row = i / layer_.heads;
      const Sequence& sequence = step.owner(row);
      finish(shares[&sequence - step.sequences.data()], i % layer_.heads, row,
             row - sequence.first_row);
    });
  }

 private:
  int64_t head_at(int64_t head) const {
    return place_.offset + head * 2 * kPagePositions * (width_ * size_of(work_.cache.type) + 4);
  }

  // The queries are copied to [sequence][head][token][group], so that a task's are contiguous.
  float* queries_of(const Sequence& sequence, int64_t head, int64_t query) const {
    const int64_t first = sequence.first_row * layer_.heads + head * sequence.tokens;
    return queries_ + (first * group_ + query) * dim_;
  }

  Partial* partial_of(const Share& share, int64_t part, int64_t head, int64_t query) const {
    const int64_t index = (part * layer_.heads + head) * share.queries + query;
    return reinterpret_cast<Partial*>(share.partials + index * partial_bytes_);
  }

  void store(const Sequence& sequence, int64_t head, int64_t token) const {
    const int64_t row = sequence.first_row + token, position = sequence.past + token;
    work_.kernels.scale(work_[op_.queries].floats(row) + head * group_ * dim_, group_ * dim_,
                        op_.scale, {}, queries_of(sequence, head, token * group_));
    if (op_.keys.width == 0) return;

    const int64_t size = size_of(work_.cache.type), slot = position % kPagePositions;
    std::byte* keys = sequence.pages[place_.kind][position / kPagePositions] + head_at(head);
    std::byte* value = keys + (kPagePositions + slot) * width_ * size;
    auto* scales = reinterpret_cast<float*>(keys + 2 * kPagePositions * width_ * size);
    const auto encode = [&](Columns from) {
      return work_.kernels.encode(work_[from].floats(row) + head * dim_, dim_, work_.cache.type,
                                  value);
    };
    // The key is converted in the value's place, and spread from there.
    scales[slot] = encode(op_.keys);
    (size == 1 ? spread<1> : size == 2 ? spread<2> : spread<4>)(value, dim_, keys + slot * size);
    scales[kPagePositions + slot] = encode(op_.values);
  }

  template <int Size>
  static void spread(const std::byte* from, int64_t count, std::byte* to) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * kPagePositions * Size, from + i * Size, Size);
    }
  }

  // The last queries come first: they see the most, and short tasks even out the end.
  Task* list_tasks(const Sequence& sequence, const Share& share, Task* out) const {
    for (int64_t end = share.queries; end > 0; end -= share.task_queries) {
      const int64_t first = std::max<int64_t>(0, end - share.task_queries);
      const int64_t unseen = sequence.past + first / group_ + 1 - layer_.window;
      const int64_t end_page = ceil_div(sequence.past + ceil_div(end, group_), kPagePositions);
      for (int64_t part = 0; part < share.parts; ++part) {
        const int64_t page = (share.first_split + part) * kSplitPages;
        const int64_t last = share.parts == 1 ? end_page : std::min(end_page, page + kSplitPages);
        for (int64_t head = 0; head < layer_.heads; ++head) {
          const Queries queries{
              .values = queries_of(sequence, head, first),
              .count = end - first,
              .dim = dim_,
              .width = width_,
              .first = sequence.past * group_ + first,
              .heads = group_,
              .window = layer_.window,
              .cap = op_.cap,
              .mask = sequence.mask,
              .pages = sequence.pages[place_.kind].data(),
              .first_page = std::max(page, unseen / kPagePositions),
              .end_page = 0,
              .last_page = last - 1,
              .head_at = head_at(head),
              .type = work_.cache.type,
              .partials = reinterpret_cast<std::byte*>(partial_of(share, part, head, first))};
          *out++ = {queries, last};
        }
      }
    }
    return out;
  }

  void run_task(const Task& task, std::byte* scratch) const {
    Queries split = task.queries;
    do {
      split.end_page = std::min(task.end_page, (split.first_page / kSplitPages + 1) * kSplitPages);
      work_.kernels.attend(split);
      for (int64_t i = 0; split.partials == scratch && i < split.count; ++i) {
        work_.kernels.merge(reinterpret_cast<Partial*>(scratch + i * partial_bytes_), width_,
                            reinterpret_cast<Partial*>(task.queries.partials + i * partial_bytes_));
      }
      split.first_page = split.end_page;
      split.partials = scratch;
    } while (split.first_page < task.end_page);
  }

  void finish(const Share& share, int64_t head, int64_t row, int64_t token) const {
    for (int64_t i = 0; i < group_; ++i) {
      Partial* all = partial_of(share, 0, head, token * group_ + i);
      for (int64_t part = 1; part < share.parts; ++part) {
        work_.kernels.merge(partial_of(share, part, head, token * group_ + i), width_, all);
      }
      const float total =
          all->total + (sinks_ ? std::exp(sinks_[head * group_ + i] - all->peak) : 0);
      // A query that sees nothing, as padding does, gives zeros.
      work_.kernels.scale(reinterpret_cast<float*>(all + 1), dim_, total == 0 ? 0 : 1 / total, {},
                          work_[op_.out].floats(row) + (head * group_ + i) * dim_);
    }
  }

  const Workspace& work_;
  const Attend& op_;
  const KeysValues& layer_;
  const Place& place_;
  const int64_t dim_, width_;
  const int64_t group_;  // the queries of a token that share a head of the cache
  const int64_t partial_bytes_;
  float* const queries_;
  const float* const sinks_;  // or null
};

}  // namespace

void execute(const Workspace& work, const Attend& operation) { Layer(work, operation).run(); }

int64_t attention_tasks(const KeysValues& layer, int64_t group, int64_t past, int64_t tokens,
                        int threads) {
  return layer.heads * Share(layer, group, past, tokens, threads).tasks();
}

}  // namespace bitlathe::cpu
