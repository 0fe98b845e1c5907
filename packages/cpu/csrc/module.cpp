// The Python module. Tensors arrive as addresses, which is several microseconds cheaper than as
// arrays; _kernels.py checks them first.
#include <nanobind/nanobind.h>

#include "decoder/decoder.h"
#include "isa.h"
#include "operators.h"
#include "pack.h"
#include "peaks.h"
#include "plan.h"

namespace nb = nanobind;
using namespace bitlathe::cpu;

namespace {

using Address = uintptr_t;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

std::byte* at(Address address) { return reinterpret_cast<std::byte*>(address); }

template <class T>
std::vector<T> items_of(const nb::bytes& bytes) {
  std::vector<T> items(bytes.size() / sizeof(T));
  std::copy_n(bytes.c_str(), items.size() * sizeof(T), reinterpret_cast<char*>(items.data()));
  return items;
}

void bind_layout(nb::module_& m) {
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16);

  nb::class_<Layout>(m, "Layout")
      .def("__init__",
           [](Layout* self, int64_t n, int64_t k, int bits, int64_t group, Dtype dtype,
              const nb::bytes& table, int zero, int64_t block_groups) {
             const std::vector<float> values = items_of<float>(table);
             new (self) Layout(n, k, bits, group, dtype, {values, zero, block_groups});
           })
      .def_ro("bytes", &Layout::bytes)
      .def(
          "pack",
          [](const Layout& layout, const Threads& threads, Address codes, Address scales,
             Address offsets, Address weight) {
            pack(layout, {at(codes), at(scales), at(offsets)}, at(weight), threads);
          },
          NoGil())
      .def(
          "unpack",
          [](const Layout& layout, const Threads& threads, Address weight, Address codes,
             Address scales, Address offsets) {
            unpack(layout, at(weight), {at(codes), at(scales), at(offsets)}, threads);
          },
          NoGil());
}

void bind_operator(nb::module_& m) {
  nb::class_<Operator>(m, "Operator")
      .def("__init__",
           [](Operator* self, const char* isa, const Threads& threads, const Layout& layout,
              Dtype dtype) { new (self) Operator{kernels_named(isa), threads, layout, dtype}; })
      .def(
          "linear",
          [](const Operator& op, bool exact, Address x, int64_t rows, Address weight, Address bias,
             Address out) { linear(op, exact, {at(x), rows, at(weight), at(bias), at(out)}); },
          NoGil())
      .def(
          "dequantize",
          [](const Operator& op, Address weight, Address indices, int64_t count, Address out) {
            dequantize(op, at(weight), reinterpret_cast<const int64_t*>(indices), count, at(out));
          },
          NoGil())
      .def(
          "quantize",
          [](const Operator& op, Address values, Address importance, Address codes, Address scales,
             Address offsets) {
            quantize(op, reinterpret_cast<const float*>(values),
                     reinterpret_cast<const float*>(importance),
                     {at(codes), at(scales), at(offsets)});
          },
          NoGil())
      .def("plan", [](const Operator& op, bool exact, int64_t rows, int threads) {
        if (rows < 1 || threads < 1) throw std::invalid_argument("a plan needs rows and threads");
        rows = std::min(rows, rows_at_once({op.kernels, op.layout, exact, rows, threads}, rows));
        const Plan plan(op.kernels, op.layout, exact, rows, threads);
        const int64_t tasks = ceil_div(rows, plan.task_rows) * plan.tasks_across;
        const int64_t cost = task_cost(op.layout, plan);
        nb::typed<nb::dict, nb::str, nb::any> facts;
        facts["kernel"] = !plan.method->rounds ? "exact" : plan.unpacks ? "many-row" : "few-row";
        facts["workers"] = plan.workers;
        facts["tasks"] = tasks;
        facts["claims"] =
            std::min(tasks, ceil_div(tasks * cost, least_claim(tasks * cost, threads)));
        facts["scratch_bytes"] = rows * scratch_bytes_of_row(plan);
        return facts;
      });
}

void bind_decoder(nb::module_& m) {
  nb::class_<Decoder>(m, "Decoder")
      .def("__init__",
           [](Decoder* self, const char* isa, const Threads& threads, const nb::bytes& program) {
             new (self) Decoder(kernels_named(isa), threads, items_of<int64_t>(program));
           })
      .def("run", [](const Decoder& decoder, const nb::bytes& step) {
        const std::vector<int64_t> words = items_of<int64_t>(step);
        const nb::gil_scoped_release release;
        decoder.run(words);
      });
  m.def("attention_tasks",
        [](int64_t heads, int64_t group, int64_t past, int64_t tokens, int threads) {
          if (std::min({heads, group, past + 1, tokens, int64_t{threads}}) < 1) {
            throw std::invalid_argument("attention needs heads, tokens and threads");
          }
          return attention_tasks({heads, 1}, group, past, tokens, threads);
        });
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // cached kernels live as long as the process

  m.def("instruction_sets", [] {
    nb::typed<nb::dict, nb::str, bool> supported;
    for (const InstructionSet& set : instruction_sets()) supported[set.name] = set.supported;
    return supported;
  });

  nb::class_<Threads>(m, "Threads")
      .def("__init__", [](Threads* self, Address parallel_for, Address get_count) {
        new (self) Threads{reinterpret_cast<decltype(Threads::parallel_for)>(parallel_for),
                           reinterpret_cast<decltype(Threads::get_count)>(get_count)};
      });

  bind_layout(m);
  bind_operator(m);
  bind_decoder(m);

  m.def(
      "read_lines",
      [](const Threads& threads, Address buffer, int64_t bytes, int streams) {
        read_lines(threads, at(buffer), bytes, streams);
      },
      NoGil());
  m.def(
      "spin_dots",
      [](const Threads& threads, const char* isa) {
        return spin_dots(threads, kernels_named(isa));
      },
      NoGil());
}
