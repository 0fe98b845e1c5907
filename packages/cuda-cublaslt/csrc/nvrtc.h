// CUDA C++ to a cubin or PTX.
#pragma once

#include <bitlathe/function_table.h>

#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "abi.h"

namespace bitlathe::cuda {

struct Nvrtc : FunctionTable {
  BITLATHE_FUNCTION(nvrtcGetErrorString);
  BITLATHE_FUNCTION(nvrtcGetNumSupportedArchs);
  BITLATHE_FUNCTION(nvrtcGetSupportedArchs);
  BITLATHE_FUNCTION(nvrtcCreateProgram);
  BITLATHE_FUNCTION(nvrtcDestroyProgram);
  BITLATHE_FUNCTION(nvrtcCompileProgram);
  BITLATHE_FUNCTION(nvrtcGetProgramLogSize);
  BITLATHE_FUNCTION(nvrtcGetProgramLog);
  BITLATHE_FUNCTION(nvrtcGetCUBINSize);
  BITLATHE_FUNCTION(nvrtcGetCUBIN);
  BITLATHE_FUNCTION(nvrtcGetPTXSize);
  BITLATHE_FUNCTION(nvrtcGetPTX);

  struct Output {
    std::string image, log;
  };

  void check(nvrtcResult result, const std::string& log = "") const {
    if (result == NVRTC_SUCCESS) return;
    throw std::runtime_error(std::string("NVRTC failed with ") + nvrtcGetErrorString(result) +
                             (log.empty() ? "" : ":\n" + log));
  }

  std::vector<int> architectures() const {
    int count = 0;
    check(nvrtcGetNumSupportedArchs(&count));
    std::vector<int> found(count);
    check(nvrtcGetSupportedArchs(found.data()));
    return found;
  }

  // Compiles `files[name]`, which may include the others. A virtual architecture gives PTX.
  Output compile(const std::string& name, const std::map<std::string, std::string>& files,
                 const std::vector<std::string>& options) const {
    std::vector<const char*> names, texts, flags;
    for (const auto& [file, text] : files) {
      if (file == name) continue;
      names.push_back(file.c_str());
      texts.push_back(text.c_str());
    }
    for (const std::string& option : options) flags.push_back(option.c_str());

    nvrtcProgram program = nullptr;
    check(nvrtcCreateProgram(&program, files.at(name).c_str(), name.c_str(),
                             static_cast<int>(names.size()), texts.data(), names.data()));
    const std::unique_ptr<nvrtcProgram, decltype(nvrtcDestroyProgram)> owner(&program,
                                                                             nvrtcDestroyProgram);
    const auto read = [&](auto get_size, auto get) {
      size_t size = 0;
      check(get_size(program, &size));
      std::string data(size, '\0');
      if (size) check(get(program, data.data()));
      return data;
    };
    const auto result = nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data());
    const std::string log = read(nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str();
    check(result, log);
    const std::string cubin = read(nvrtcGetCUBINSize, nvrtcGetCUBIN);
    return {cubin.empty() ? read(nvrtcGetPTXSize, nvrtcGetPTX) : cubin, log};
  }
};

}  // namespace bitlathe::cuda
