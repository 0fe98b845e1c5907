// The Python module. It queues kernels on a stream, and turns ACL's errors into exceptions. Tensors
// arrive as addresses; _kernels.py and _mul.py check them first.
#include <bitlathe/function_table.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <string>

#include "acl.h"
#include "launch.h"
#include "product.h"

namespace nb = nanobind;
using namespace bitlathe::ascend;

namespace {

using Address = uintptr_t;

template <class T = uint8_t>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

struct Acl : bitlathe::FunctionTable {
  BITLATHE_FUNCTION(aclrtGetDevice);
  BITLATHE_FUNCTION(aclrtGetDeviceInfo);
  BITLATHE_FUNCTION(aclrtGetLastError);
  BITLATHE_FUNCTION(aclGetRecentErrMsg);
};

struct Kernels : bitlathe::FunctionTable {
  BITLATHE_FUNCTION(bitlathe_linear);
  BITLATHE_FUNCTION(bitlathe_dequantize);
  BITLATHE_FUNCTION(bitlathe_mul);
};

struct AclError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Device {
 public:
  Device(nb::handle acl, nb::handle kernels, int32_t index)
      : acl_(bitlathe::bind_functions<Acl>(acl)),
        kernels_(bitlathe::bind_functions<Kernels>(kernels)),
        index_(index) {
    int64_t cores = 0;
    check(acl_.aclrtGetDeviceInfo(index, kAclVectorCoreCount, &cores), "counting vector cores");
    cores_ = static_cast<uint32_t>(cores);
  }

  bool launch(Address stream, const Linear& call) const {
    return launch(kernels_.bitlathe_linear, stream, call, "launching linear");
  }
  bool launch(Address stream, const Dequantize& call) const {
    return launch(kernels_.bitlathe_dequantize, stream, call, "launching dequantize");
  }
  bool launch(Address stream, const Mul& call) const {
    return launch(kernels_.bitlathe_mul, stream, call, "launching mul");
  }

 private:
  // Returns false, and launches nothing, if this is not the thread's device. Switching is left to
  // torch_npu, which keeps its own record of that.
  template <class Call>
  bool launch(void (*kernel)(const Queue&, const Call&), Address stream, const Call& call,
              const char* action) const {
    nb::gil_scoped_release no_gil;  // a launch waits while the stream is full
    int32_t current = -1;
    if (acl_.aclrtGetDevice(&current) != 0 || current != index_) return false;
    // A launch returns nothing, and leaves its error where that of an earlier call may still be.
    acl_.aclrtGetLastError(kAclThreadLevel);
    kernel({at<void>(stream), cores_}, call);
    check(acl_.aclrtGetLastError(kAclThreadLevel), action);
    return true;
  }

  void check(int status, const char* action) const {
    if (status == 0) return;
    const char* details = acl_.aclGetRecentErrMsg();
    throw AclError(std::string(action) + " on npu:" + std::to_string(index_) +
                   " failed with ACL error " + std::to_string(status) +
                   (details && *details ? std::string(": ") + details : ""));
  }

  Acl acl_;
  Kernels kernels_;
  int32_t index_;
  uint32_t cores_;
};

struct Operand {
  Address address = 0;
  Factor factor{};
  View view;
};

// From a Python float, an int of 64 bits, or a tensor's (address, dtype, shape, strides).
Operand read_operand(nb::handle value) {
  Operand operand;
  Factor& factor = operand.factor;
  if (nb::isinstance<nb::tuple>(value)) {
    operand.address = nb::cast<Address>(value[0]);
    factor.dtype = nb::cast<Dtype>(value[1]);
    operand.view = {nb::cast<std::vector<int64_t>>(value[2]),
                    nb::cast<std::vector<int64_t>>(value[3])};
  } else if (nb::isinstance<nb::float_>(value)) {
    factor.is_number = true;
    factor.real = static_cast<float>(nb::cast<double>(value));
  } else {
    factor.is_number = true;
    factor.integer = nb::cast<int64_t>(value);
    factor.real = static_cast<float>(factor.integer);
  }
  return operand;
}

bool mul(const Device& device, Address stream, Dtype dtype, nb::handle left, nb::handle right,
         nb::handle result) {
  const Operand a = read_operand(left), b = read_operand(right), out = read_operand(result);
  Mul call{at(a.address), at(b.address), at(out.address), {}};
  Product& product = call.product;
  product.dtype = dtype;
  product.a = a.factor;
  product.b = b.factor;
  product.out = out.factor;
  // As in torch, a scalar on the right keeps its float32 value when the product is 16 bits.
  product.a.is_rounded = true;
  product.b.is_rounded = !b.view.sizes.empty();
  lay_out(product, a.view, b.view, out.view);
  return device.launch(stream, call);
}

bool linear(const Device& device, Address stream, const WeightShape& shape, Address codes,
            Address scales, Address offsets, Dtype dtype, int64_t rows, Address x, Address bias,
            Address out) {
  const Weight weight{at(codes), at(scales), at(offsets), shape};
  return device.launch(stream, Linear{weight, dtype, rows, at(x), at(bias), at(out)});
}

bool dequantize(const Device& device, Address stream, const WeightShape& shape, Address codes,
                Address scales, Address offsets, Dtype dtype, Address indices, int64_t first,
                int64_t count, Address out) {
  const Weight weight{at(codes), at(scales), at(offsets), shape};
  return device.launch(stream,
                       Dequantize{weight, dtype, at<int64_t>(indices), first, count, at(out)});
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // cached kernels live as long as the process

  nb::exception<AclError>(m, "AclError", PyExc_RuntimeError);
  m.def("acl_symbols", &bitlathe::required_symbols<Acl>);
  m.def("kernel_symbols", &bitlathe::required_symbols<Kernels>);

  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", kFloat32)
      .value("float16", kFloat16)
      .value("bfloat16", kBfloat16)
      .value("bool", kBool)
      .value("uint8", kUint8)
      .value("int8", kInt8)
      .value("int16", kInt16)
      .value("int32", kInt32)
      .value("int64", kInt64);

  nb::class_<WeightShape>(m, "WeightShape")
      .def("__init__", [](WeightShape* self, int64_t n, uint32_t k, uint32_t row_bytes,
                          uint32_t groups, uint32_t group_length, int32_t bits, Dtype scales) {
        const uint32_t chunks_per_group = (group_length + kChunk - 1) / kChunk;
        new (self) WeightShape{n, k, row_bytes, groups, chunks_per_group, bits, scales};
      });

  nb::class_<Device>(m, "Device")
      .def(nb::init<nb::handle, nb::handle, int32_t>())
      .def("linear", &linear)
      .def("dequantize", &dequantize)
      .def("mul", &mul);
}
