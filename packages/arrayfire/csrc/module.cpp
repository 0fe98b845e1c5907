// bitlathe_arrayfire._native: ArrayFire's C interface, with owned handles and exceptions.
// Dimensions are in ArrayFire's order, the fastest first.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "array.h"
#include "opencl.h"

namespace nb = nanobind;
using namespace bitlathe::arrayfire;

namespace {

using Dims = std::array<dim_t, 4>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

struct Library {
  SharedApi api;
};

// The answer of a function that gives it through its first parameter.
template <class T, class... Parameters>
T query(const Api& api, const char* name, af_err (*function)(T*, Parameters...),
        Parameters... arguments) {
  T value{};
  api.check(name, function(&value, arguments...));
  return value;
}
#define AF_QUERY(api, function, ...) query(api, #function, (api).function, ##__VA_ARGS__)

// The array that a function makes from `in`.
#define AF_DERIVE(function, in, ...)                                              \
  [&] {                                                                           \
    Array out = (in).sibling();                                                   \
    AF_CALL((in).api(), function, out.destination(), (in).handle(), __VA_ARGS__); \
    return out;                                                                   \
  }()

#define AF_BROADCASTING(function) \
  [](const Array& a, const Array& b) { return AF_DERIVE(function, a, b.handle(), true); }

af_array foreign(uintptr_t handle) { return reinterpret_cast<af_array>(handle); }

void bind_queries(nb::class_<Library>& library) {
  library
      .def("version",
           [](const Library& l) {
             std::array<int, 3> version{};
             AF_CALL(*l.api, af_get_version, &version[0], &version[1], &version[2]);
             return version;
           })
      .def("active_backend",
           [](const Library& l) { return AF_QUERY(*l.api, af_get_active_backend); })
      .def("available_backends",
           [](const Library& l) { return AF_QUERY(*l.api, af_get_available_backends); })
      .def("backend_count", [](const Library& l) { return AF_QUERY(*l.api, af_get_backend_count); })
      .def("backend_of",
           [](const Library& l, uintptr_t handle) {
             return AF_QUERY(*l.api, af_get_backend_id, foreign(handle));
           })
      .def("device_of",
           [](const Library& l, uintptr_t handle) {
             return AF_QUERY(*l.api, af_get_device_id, foreign(handle));
           })
      .def(
          "device_count", [](const Library& l) { return AF_QUERY(*l.api, af_get_device_count); },
          WithoutGil())
      .def("active_device", [](const Library& l) { return AF_QUERY(*l.api, af_get_device); })
      .def("has_doubles", [](const Library& l,
                             int device) { return AF_QUERY(*l.api, af_get_dbl_support, device); })
      .def("device_name",
           [](const Library& l) {
             char name[256] = {}, platform[256] = {}, toolkit[256] = {}, compute[256] = {};
             AF_CALL(*l.api, af_device_info, name, platform, toolkit, compute);
             return nb::bytes(name);
           })
      .def("opencl_device_type",
           [](const Library& l) {
             if (!l.api->afcl_get_device_type) return -1;
             return AF_QUERY(*l.api, afcl_get_device_type);
           })
      .def("shares_opencl", [](const Library& l) {
        return l.api->afcl_get_context && l.api->afcl_get_queue && l.api->afcl_get_device_id;
      });
}

void bind_memory(nb::class_<Library>& library) {
  library
      .def(
          "upload",
          [](const Library& l, uintptr_t address, const Dims& dims, int type) {
            Array out(l.api);
            const auto* data = reinterpret_cast<const void*>(address);
            AF_CALL(*l.api, af_create_array, out.destination(), data, 4, dims.data(), type);
            return out;
          },
          WithoutGil())
      .def(
          "empty",
          [](const Library& l, const Dims& dims, int type) {
            Array out(l.api);
            AF_CALL(*l.api, af_create_handle, out.destination(), 4, dims.data(), type);
            return out;
          },
          WithoutGil())
      .def("idle_bytes",
           [](const Library& l) {
             size_t held = 0, used = 0, buffers = 0;
             AF_CALL(*l.api, af_device_mem_info, &held, &buffers, &used, &buffers);
             return held - used;
           })
      .def(
          "free_idle",
          [](const Library& l, int backend, int device) {
            const BackendScope scope(*l.api, backend);
            const int outer = AF_QUERY(*l.api, af_get_device);
            if (outer != device) AF_CALL(*l.api, af_set_device, device);
            const af_err code = l.api->af_device_gc();
            if (outer != device) l.api->af_set_device(outer);
            l.api->check("af_device_gc", code);
          },
          WithoutGil());
}

void bind_array(nb::module_& m) {
  nb::class_<Array>(m, "Array")
      .def(
          "download",
          [](const Array& a, uintptr_t address, dim_t elements, int type) {
            if (AF_QUERY(a.api(), af_get_elements, a.handle()) != elements ||
                AF_QUERY(a.api(), af_get_type, a.handle()) != type) {
              throw std::invalid_argument("download: the array has another size or type");
            }
            AF_CALL(a.api(), af_get_data_ptr, reinterpret_cast<void*>(address), a.handle());
          },
          WithoutGil())
      .def(
          "evaluate", [](const Array& a) { AF_CALL(a.api(), af_eval, a.handle()); }, WithoutGil())
      .def(
          "slice",
          [](const Array& a, size_t dim, dim_t start, dim_t stop) {
            constexpr af_seq kAll{1, 1, 0};
            std::array<af_seq, 4> ranges{kAll, kAll, kAll, kAll};
            ranges.at(dim) = {static_cast<double>(start), static_cast<double>(stop - 1), 1};
            return AF_DERIVE(af_index, a, 4, ranges.data());
          },
          WithoutGil())
      .def(
          "take",
          [](const Array& a, unsigned dim, const Array& indices) {
            return AF_DERIVE(af_lookup, a, indices.handle(), dim);
          },
          WithoutGil())
      .def(
          "reshape",
          [](const Array& a, const Dims& dims) { return AF_DERIVE(af_moddims, a, 4, dims.data()); },
          WithoutGil())
      .def(
          "cast", [](const Array& a, int type) { return AF_DERIVE(af_cast, a, type); },
          WithoutGil())
      .def(
          "matmul",
          [](const Array& a, const Array& b, bool transpose_a, bool transpose_b) {
            return AF_DERIVE(af_matmul, a, b.handle(), transpose_a, transpose_b);
          },
          WithoutGil())
      .def("__add__", AF_BROADCASTING(af_add), WithoutGil())
      .def("__mul__", AF_BROADCASTING(af_mul), WithoutGil())
      .def("__and__", AF_BROADCASTING(af_bitand), WithoutGil())
      .def("__lshift__", AF_BROADCASTING(af_bitshiftl), WithoutGil())
      .def("__rshift__", AF_BROADCASTING(af_bitshiftr), WithoutGil());
}

void bind_opencl(nb::module_& m) {
  m.def("opencl_symbols", &bitlathe::required_symbols<OpenCl>);
  nb::class_<Kernel>(m, "Kernel")
      .def("__init__",
           [](Kernel* self, const Library& l, nb::handle opencl, const char* source,
              const char* name, const char* options) {
             const auto cl = bitlathe::bind_functions<OpenCl>(opencl);
             const nb::gil_scoped_release release;
             new (self) Kernel(l.api, cl, source, name, options);
           })
      .def("largest_group", &Kernel::largest_group)
      .def("launch", &Kernel::launch, WithoutGil());
}

// A driver's message need not be valid UTF-8, so it is passed as bytes.
void translate(const std::exception_ptr& pointer, void*) {
  try {
    std::rethrow_exception(pointer);
  } catch (const Error& error) {
    const nb::object type = nb::module_::import_("bitlathe_arrayfire").attr("ArrayFireError");
    const auto message = nb::bytes(error.what()).attr("decode")("utf-8", "replace").attr("strip")();
    PyErr_SetObject(type.ptr(), type(message, error.code).ptr());
  }
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // Libraries, kernels and weights may live until the process ends.
  nb::register_exception_translator(translate);
  m.def("symbols", &bitlathe::required_symbols<Api>);

  nb::class_<Library> library(m, "Library");
  library.def("__init__", [](Library* self, nb::handle loaded) {
    new (self) Library{std::make_shared<Api>(bitlathe::bind_functions<Api>(loaded))};
  });
  bind_queries(library);
  bind_memory(library);
  bind_array(m);
  bind_opencl(m);
}
