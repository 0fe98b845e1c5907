// bitlathe_core._native. Paths and symbols cross as bytes, since they need not be valid Unicode.
//
// Every call keeps the GIL, as Python's own imports do. Otherwise an initialiser that takes the
// GIL would deadlock with a thread that holds it and waits for the system loader's lock.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "system.h"

namespace nb = nanobind;

namespace bitlathe {
namespace {

system::Path to_path(const nb::bytes& path) { return {path.c_str(), path.size()}; }

// Has no destructor, so that no library is unloaded while the process exits.
struct Handle {
  void* library;
};

Handle open_library(const nb::bytes& path, const std::vector<nb::bytes>& dll_folders) {
  std::vector<system::Path> folders;
  for (const nb::bytes& folder : dll_folders) folders.push_back(to_path(folder));
  try {
    return {system::open(to_path(path), folders)};
  } catch (const system::OpenError& error) {
    nb::object message = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
    if (message) PyErr_SetObject(PyExc_OSError, message.ptr());
    throw nb::python_error();
  }
}

void close_library(Handle& handle) {
  if (handle.library) system::close(handle.library);
  handle.library = nullptr;
}

std::uintptr_t address(const Handle& handle, const nb::bytes& name) {
  const std::string symbol(name.c_str(), name.size());
  if (!handle.library || symbol.find('\0') != std::string::npos) return 0;
  return reinterpret_cast<std::uintptr_t>(system::address(handle.library, symbol));
}

nb::typed<nb::list, nb::bytes> loaded_paths() {
  nb::list paths;
  for (const system::Path& path : system::loaded_paths()) {
    paths.append(nb::bytes(path.data(), path.size()));
  }
  return paths;
}

}  // namespace
}  // namespace bitlathe

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // libraries stay loaded as long as the process

  nb::class_<bitlathe::Handle>(m, "Handle")
      .def("address", &bitlathe::address)
      .def("close", &bitlathe::close_library);
  m.def("open", &bitlathe::open_library);
  m.def("loaded_paths", &bitlathe::loaded_paths);
}
