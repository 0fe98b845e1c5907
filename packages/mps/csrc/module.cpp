// The Python module. It sees no tensors: torch binds those to the shaders.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include "plan.h"

namespace nb = nanobind;
using namespace bitlathe::mps;

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // cached kernels live as long as the process

  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::float32)
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16);

  nb::class_<Weight>(m, "Weight").def(nb::init<int64_t, int64_t, int, int64_t, Dtype>());

  nb::class_<Launch>(m, "Launch")
      .def_ro("name", &Launch::name)
      .def_ro("shader", &Launch::shader)
      .def_ro("prelude", &Launch::prelude)
      .def_ro("sizes", &Launch::sizes)
      .def_ro("threads", &Launch::threads)
      .def_ro("group_size", &Launch::group_size);

  m.def("plan_linear", &plan_linear);
  m.def("plan_dequantize", &plan_dequantize);
}
