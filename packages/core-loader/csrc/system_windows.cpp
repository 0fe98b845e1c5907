#include <windows.h>
// psapi.h needs windows.h first.
#include <psapi.h>

#include <algorithm>
#include <iterator>

#include "system.h"

namespace bitlathe::system {
namespace {

// LoadLibraryExW does not take forward slashes.
std::wstring to_windows(const Path& path) {
  const int size = static_cast<int>(path.size());
  std::wstring wide(path.size(), L'\0');
  wide.resize(MultiByteToWideChar(CP_UTF8, 0, path.data(), size, wide.data(), size));
  std::replace(wide.begin(), wide.end(), L'/', L'\\');
  return wide;
}

std::string to_utf8(const wchar_t* wide, DWORD length) {
  const int size = static_cast<int>(length);
  std::string text(3 * length, '\0');
  text.resize(WideCharToMultiByte(CP_UTF8, 0, wide, size, text.data(), 3 * size, nullptr, nullptr));
  return text;
}

std::string describe(DWORD error) {
  wchar_t wide[512];
  const DWORD length =
      FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS, nullptr, error, 0,
                     wide, static_cast<DWORD>(std::size(wide)), nullptr);
  std::string text = to_utf8(wide, length);
  text.erase(text.find_last_not_of(" .\r\n") + 1);
  return text + " (Windows error " + std::to_string(error) + ")";
}

}  // namespace

void* open(const Path& path, const std::vector<Path>& dll_folders) {
  std::vector<DLL_DIRECTORY_COOKIE> cookies;
  for (const Path& folder : dll_folders) {
    if (auto cookie = AddDllDirectory(to_windows(folder).c_str())) cookies.push_back(cookie);
  }
  // Otherwise a bad file opens a dialog, which blocks until somebody clicks it.
  DWORD mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS | SEM_NOOPENFILEERRORBOX, &mode);
  // These flags leave the current folder and PATH out of the search for dependencies.
  HMODULE library =
      LoadLibraryExW(to_windows(path).c_str(), nullptr,
                     LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  const DWORD error = GetLastError();
  SetThreadErrorMode(mode, nullptr);
  for (auto cookie : cookies) RemoveDllDirectory(cookie);
  if (!library) throw OpenError(describe(error));
  return library;
}

void close(void* library) { FreeLibrary(static_cast<HMODULE>(library)); }

void* address(void* library, const std::string& symbol) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), symbol.c_str()));
}

std::vector<Path> loaded_paths() {
  std::vector<HMODULE> modules;
  DWORD bytes = 64 * sizeof(HMODULE);
  while (bytes > modules.size() * sizeof(HMODULE)) {
    modules.resize(bytes / sizeof(HMODULE));
    if (!EnumProcessModules(GetCurrentProcess(), modules.data(), bytes, &bytes)) return {};
  }
  modules.resize(bytes / sizeof(HMODULE));

  std::vector<Path> paths;
  std::wstring wide(32768, L'\0');  // The longest path that Windows allows.
  for (HMODULE module : modules) {
    const DWORD length = GetModuleFileNameW(module, wide.data(), static_cast<DWORD>(wide.size()));
    if (length) paths.push_back(to_utf8(wide.data(), length));
  }
  return paths;
}

}  // namespace bitlathe::system
