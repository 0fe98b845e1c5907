// bitlathe_cuda._native. Whatever may wait for the driver or for a lock runs without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cublaslt.h"
#include "driver.h"
#include "nvrtc.h"

namespace nb = nanobind;
using namespace bitlathe::cuda;

namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class Table>
nb::class_<Table> bind_table(nb::module_& m, const char* name) {
  return nb::class_<Table>(m, name)
      .def_static("bind", &bitlathe::bind_functions<Table>)
      .def_static("symbols", &bitlathe::required_symbols<Table>);
}

template <CUdevice_attribute kWhich>
int attribute(const Device& device) {
  return device.attribute(kWhich);
}

void bind_driver(nb::module_& m) {
  bind_table<Driver>(m, "Driver");
  nb::class_<Device>(m, "Device")
      .def(nb::init<const Driver&, int>(), nb::keep_alive<1, 2>(), WithoutGil())
      .def("name", &Device::name)
      .def("major", attribute<CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR>)
      .def("minor", attribute<CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR>)
      .def("multiprocessors", attribute<CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT>)
      .def("shared_bytes", attribute<CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN>);
  nb::class_<Function>(m, "Function")
      .def(
          "__init__",
          [](Function* self, Device& device, nb::bytes image, const std::string& name) {
            const std::string copy(image.c_str(), image.size());
            const nb::gil_scoped_release release;
            new (self) Function(device, copy, name);
          },
          nb::keep_alive<1, 2>())
      .def("launch", [](const Function& function, Address stream, unsigned blocks, unsigned threads,
                        unsigned shared_bytes, nb::bytes arguments) {
        const std::string_view view(arguments.c_str(), arguments.size());
        const nb::gil_scoped_release release;
        function.launch(stream, blocks, threads, shared_bytes, view);
      });
  nb::class_<Graph>(m, "Graph")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>(), WithoutGil())
      .def("add",
           [](Graph& graph, const Function& function, unsigned blocks, unsigned threads,
              unsigned shared_bytes, nb::bytes arguments) {
             const std::string_view view(arguments.c_str(), arguments.size());
             const nb::gil_scoped_release release;
             graph.add(function, blocks, threads, shared_bytes, view);
           })
      .def("launch", &Graph::launch, WithoutGil());
}

void bind_nvrtc(nb::module_& m) {
  bind_table<Nvrtc>(m, "Nvrtc")
      .def("architectures", &Nvrtc::architectures)
      .def("compile", &Nvrtc::compile, WithoutGil());
  nb::class_<Nvrtc::Output>(m, "Output")
      .def_prop_ro("image",
                   [](const Nvrtc::Output& o) { return nb::bytes(o.image.data(), o.image.size()); })
      .def_ro("log", &Nvrtc::Output::log);
}

void bind_cublaslt(nb::module_& m) {
  bind_table<CublasLt>(m, "CublasLt").def("version", [](const CublasLt& library) {
    return library.cublasLtGetVersion();
  });
  nb::enum_<cudaDataType_t>(m, "Dtype")
      .value("float32", CUDA_R_32F)
      .value("float64", CUDA_R_64F)
      .value("float16", CUDA_R_16F)
      .value("bfloat16", CUDA_R_16BF)
      .value("int8", CUDA_R_8I)
      .value("int32", CUDA_R_32I)
      .value("float8_e4m3fn", CUDA_R_8F_E4M3)
      .value("float8_e5m2", CUDA_R_8F_E5M2)
      .value("float4_e2m1fn_x2", CUDA_R_4F_E2M1);
  nb::enum_<cublasComputeType_t>(m, "Compute")
      .value("float32", CUBLAS_COMPUTE_32F)
      .value("float64", CUBLAS_COMPUTE_64F)
      .value("int32", CUBLAS_COMPUTE_32I)
      .value("tf32", CUBLAS_COMPUTE_32F_FAST_TF32);
  nb::enum_<cublasLtEpilogue_t>(m, "Epilogue")
      .value("none", CUBLASLT_EPILOGUE_DEFAULT)
      .value("bias", CUBLASLT_EPILOGUE_BIAS)
      .value("gelu", CUBLASLT_EPILOGUE_GELU)
      .value("bias_gelu", CUBLASLT_EPILOGUE_GELU_BIAS);
  nb::enum_<cublasLtMatmulMatrixScale_t>(m, "Scaling")
      .value("tensor", CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F)
      .value("row", CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F)
      .value("mxfp8", CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0)
      .value("nvfp4", CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);

  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<cudaDataType_t, std::int64_t, std::int64_t, std::int64_t, std::int64_t>());
  nb::class_<Product>(m, "Product")
      .def(nb::init<Matrix, Matrix, Matrix, bool, bool, std::int32_t, cublasComputeType_t,
                    cublasLtEpilogue_t, std::optional<cudaDataType_t>,
                    std::optional<cublasLtMatmulMatrixScale_t>>(),
           nb::arg("a"), nb::arg("b"), nb::arg("d"), nb::arg("transpose_a"), nb::arg("transpose_b"),
           nb::arg("batch"), nb::arg("compute"), nb::arg("epilogue"), nb::arg("bias").none(),
           nb::arg("scaling").none());
  nb::class_<Handle>(m, "Handle")
      .def(nb::init<const CublasLt&, Device&>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  nb::class_<Plan>(m, "Plan")
      .def(nb::init<Handle&, const Product&, std::uint64_t>(), nb::keep_alive<1, 2>(), WithoutGil())
      .def_prop_ro("found", &Plan::found)
      .def_prop_ro("workspace_bytes", &Plan::workspace_bytes)
      .def(
          "run",
          [](Plan& plan, Address stream, Address a, Address b, Address d, Address bias,
             Address scale_a, Address scale_b, Address workspace, double alpha) {
            plan.run(stream, {a, b, d, bias, scale_a, scale_b, workspace}, alpha);
          },
          WithoutGil());
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // cached kernels live until the process ends
  bind_driver(m);
  bind_nvrtc(m);
  bind_cublaslt(m);
}
