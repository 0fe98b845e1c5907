// A module that calls a library through a function table, without linking it.
#include <bitlathe/function_table.h>

// The vendor's header.
extern "C" {
double foo_scale(double x, int factor);
int foo_open_v2();
int foo_tune();
}
#define foo_open foo_open_v2

struct Foo : bitlathe::FunctionTable {
  BITLATHE_FUNCTION(foo_scale);
  BITLATHE_FUNCTION(foo_open);
  BITLATHE_OPTIONAL_FUNCTION(foo_tune);
};

NB_MODULE(vendor, m) {
  m.attr("SYMBOLS") = bitlathe::required_symbols<Foo>();
  nanobind::class_<Foo>(m, "Foo")
      .def("scale", [](const Foo& foo, double x, int factor) { return foo.foo_scale(x, factor); })
      .def("open", [](const Foo& foo) { return foo.foo_open(); })
      .def("tune", [](const Foo& foo) { return foo.foo_tune ? foo.foo_tune() : -1; });
  m.def("bind", &bitlathe::bind_functions<Foo>);
}
