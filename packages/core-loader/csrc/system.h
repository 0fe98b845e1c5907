// The operating system's dynamic loader. Which file to open is decided in Python.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace bitlathe::system {

// A path as os.fsencode gives it: UTF-8 on Windows, and any bytes elsewhere.
using Path = std::string;

// The message is the system's own, in the encoding of a Path.
struct OpenError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Loads a library, binds all that it imports, and keeps its symbols out of the global scope.
// Windows also looks for its dependencies in its own folder and in `dll_folders`.
void* open(const Path& path, const std::vector<Path>& dll_folders);

// Undoes one `open`.
void close(void* library);

// Returns null if there is no such symbol.
void* address(void* library, const std::string& symbol);

// The file of every library in this process.
std::vector<Path> loaded_paths();

}  // namespace bitlathe::system
