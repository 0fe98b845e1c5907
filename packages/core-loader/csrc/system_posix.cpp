#include <dlfcn.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#else
#include <link.h>
#endif

#include "system.h"

namespace bitlathe::system {

void* open(const Path& path, const std::vector<Path>& /*dll_folders*/) {
  // With lazy binding, a missing import would end the process at its first call.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    const char* message = dlerror();
    throw OpenError(message ? message : "dlopen failed");
  }
  return library;
}

void close(void* library) { dlclose(library); }

void* address(void* library, const std::string& symbol) { return dlsym(library, symbol.c_str()); }

std::vector<Path> loaded_paths() {
  std::vector<Path> paths;
#ifdef __APPLE__
  for (uint32_t i = 0; i < _dyld_image_count(); ++i) {
    if (const char* name = _dyld_get_image_name(i)) paths.emplace_back(name);
  }
#else
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* out) {
        if (info->dlpi_name && *info->dlpi_name) {
          static_cast<std::vector<Path>*>(out)->emplace_back(info->dlpi_name);
        }
        return 0;
      },
      &paths);
#endif
  return paths;
}

}  // namespace bitlathe::system
