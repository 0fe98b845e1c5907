// A typed table of a library's functions, for a nanobind module that does not link the library.
//
//   #include <foo.h>
//
//   struct Foo : bitlathe::FunctionTable {
//     BITLATHE_FUNCTION(foo_init);
//     BITLATHE_OPTIONAL_FUNCTION(foo_tune);  // Null if the library lacks it.
//   };
//
//   Foo foo = bitlathe::bind_functions<Foo>(library);  // What load_library returned.
//   foo.foo_init(0);
//
// The types come from the vendor's own declarations, so a wrong call does not compile. A library is
// never unloaded, so a table stays valid for ever, and calling through it needs no GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <functional>

namespace bitlathe {

struct FunctionTable {
  // Set only while the members are initialised.
  std::function<std::uintptr_t(const char* symbol, bool required)> lookup_;
};

// Fills a table from a bitlathe_core.Library. A missing function raises ValueError.
template <class Table>
Table bind_functions(nanobind::handle library) {
  Table table{{[library](const char* symbol, bool required) -> std::uintptr_t {
    if (!required && !nanobind::cast<bool>(library.attr("has")(symbol))) return 0;
    return nanobind::cast<std::uintptr_t>(library.attr("address")(symbol));
  }}};
  table.lookup_ = nullptr;
  return table;
}

// The names of a table's required functions, for the `symbols` of a LibrarySpec.
template <class Table>
nanobind::typed<nanobind::list, nanobind::str> required_symbols() {
  nanobind::list symbols;
  [[maybe_unused]] Table table{{[&symbols](const char* symbol, bool required) -> std::uintptr_t {
    if (required) symbols.append(symbol);
    return 0;
  }}};
  return symbols;
}

}  // namespace bitlathe

// The second macro receives `name` expanded, so a header's `#define foo_init foo_init_v2` holds.
#define BITLATHE_FUNCTION(name) BITLATHE_FUNCTION_(name, true)
#define BITLATHE_OPTIONAL_FUNCTION(name) BITLATHE_FUNCTION_(name, false)
#define BITLATHE_FUNCTION_(name, required) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(lookup_(#name, required))
