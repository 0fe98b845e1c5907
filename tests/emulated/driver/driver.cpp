// Serves the calls that remote.py sends: `driver ISA`, where "best" asks the processor.
// Every array has a heap block of its exact size, so that AddressSanitizer sees any overrun.
#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "decoder/decoder.h"
#include "isa.h"
#include "operators.h"
#include "pack.h"

using namespace bitlathe::cpu;

namespace {

using Bytes = std::vector<std::byte>;

enum Operation { kLinear, kEmbedding, kDequantize, kQuantize, kDecode };

struct Request {
  int64_t operation, exact, n, k, bits, group, factor_dtype, dtype, rows;
};

Bytes read_array() {
  int64_t size = 0;
  if (std::fread(&size, sizeof size, 1, stdin) != 1) std::abort();
  Bytes bytes(size);
  if (size && std::fread(bytes.data(), size, 1, stdin) != 1) std::abort();
  return bytes;
}

void write_array(const Bytes& bytes) {
  std::fwrite(bytes.data(), bytes.size(), 1, stdout);
  std::fflush(stdout);
}

constexpr int kWorkers = 5;

// Threads that last, since qemu never frees what it allocates for one.
class Pool {
 public:
  Pool() {
    for (int worker = 0; worker < kWorkers; ++worker) {
      threads_.emplace_back([this, worker] {
        for (turn_.arrive_and_wait(); job_; turn_.arrive_and_wait()) {
          job_(worker);
          turn_.arrive_and_wait();
        }
      });
    }
  }

  ~Pool() {
    job_ = nullptr;
    turn_.arrive_and_wait();
  }

  void run(std::function<void(int)> job) {
    job_ = job;
    turn_.arrive_and_wait();  // they start
    turn_.arrive_and_wait();  // they are done
  }

 private:
  std::function<void(int)> job_;
  std::barrier<> turn_{kWorkers + 1};
  std::vector<std::jthread> threads_;
};

const Threads kThreads{
    .parallel_for =
        [](int64_t begin, int64_t end, int64_t, Threads::Body body, void* context) {
          static Pool pool;
          pool.run([&](int worker) {
            for (int64_t i = begin + worker; i < end; i += kWorkers) body(i, i + 1, context);
          });
          return 0;
        },
    .get_count =
        [](uint32_t* count) {
          *count = kWorkers;
          return 0;
        },
};

// The words name each array by kArrayTag plus its index. All arrays are sent back.
void decode(const Kernels& kernels, int64_t count) {
  constexpr int64_t kArrayTag = int64_t{0x7ff5} << 48;
  std::vector<Bytes> arrays(count);
  for (Bytes& array : arrays) array = read_array();
  const auto read_words = [&] {
    const Bytes bytes = read_array();
    std::vector<int64_t> words(bytes.size() / sizeof(int64_t));
    std::memcpy(words.data(), bytes.data(), bytes.size());
    for (int64_t& word : words) {
      if (word >= kArrayTag && word < kArrayTag + count) {
        word = reinterpret_cast<int64_t>(arrays[word - kArrayTag].data());
      }
    }
    return words;
  };
  const Decoder decoder(kernels, kThreads, read_words());
  decoder.run(read_words());
  for (const Bytes& array : arrays) write_array(array);
}

void serve(const Kernels& kernels, const Request& request) {
  if (request.operation == kDecode) return decode(kernels, request.rows);
  Bytes codes = read_array(), scales = read_array(), offsets = read_array();
  const Bytes input = read_array(), bias = read_array();
  const Bytes table = read_array(), settings = read_array();
  const auto* numbers = reinterpret_cast<const int64_t*>(settings.data());
  const Encoding encoding{{reinterpret_cast<const float*>(table.data()), table.size() / 4},
                          static_cast<int>(numbers[0]),
                          numbers[1]};
  const Layout layout(request.n, request.k, request.bits, request.group,
                      Dtype(request.factor_dtype), encoding);
  const Operator op{kernels, kThreads, layout, Dtype(request.dtype)};
  if (request.operation == kQuantize) {  // the importance comes in the place of the bias
    quantize(op, reinterpret_cast<const float*>(input.data()),
             reinterpret_cast<const float*>(bias.data()),
             {codes.data(), scales.data(), offsets.data()});
    for (const Bytes* array : {&codes, &scales, &offsets}) write_array(*array);
    return;
  }

  Bytes weight(layout.bytes, std::byte{0xff});  // a NaN in each dtype, wherever `pack` skips
  pack(layout, {codes.data(), scales.data(), offsets.data()}, weight.data(), kThreads);

  Bytes codes_back(codes.size()), scales_back(scales.size()), offsets_back(offsets.size());
  unpack(layout, weight.data(), {codes_back.data(), scales_back.data(), offsets_back.data()},
         kThreads);
  if (codes_back != codes || scales_back != scales || offsets_back != offsets) std::abort();

  Bytes out(request.rows * (request.operation == kLinear ? layout.n : layout.k) *
            size_of(op.dtype));
  if (request.operation == kLinear) {
    linear(op, request.exact, {input.data(), request.rows, weight.data(), bias.data(), out.data()});
  } else {
    const auto* indices = reinterpret_cast<const int64_t*>(input.data());
    dequantize(op, weight.data(), indices, request.rows, out.data());
  }
  write_array(out);
}

}  // namespace

int main(int, char** argv) {
  const InstructionSet* chosen = nullptr;
  for (const InstructionSet& set : instruction_sets()) {
    if (std::strcmp(argv[1], "best") ? !std::strcmp(argv[1], set.name) : set.supported) {
      chosen = &set;
    }
  }
  std::printf("%s\n", chosen->name);
  std::fflush(stdout);
  for (Request request; std::fread(&request, sizeof request, 1, stdin) == 1;) {
    serve(chosen->kernels, request);
  }
}
