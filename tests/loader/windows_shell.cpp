// Serves csrc/system.h over standard input and output, so that tests can call it under wine.
// A request is one line of tab-separated UTF-8 fields, and so is its answer.
#include <windows.h>

#include <iostream>
#include <sstream>

#include "system.h"

namespace loader = bitlathe::system;

static void* pointer(const std::string& text) { return reinterpret_cast<void*>(std::stoull(text)); }

static void serve(const std::vector<std::string>& words) {
  if (words[0] == "open") {
    void* library = loader::open(words[1], {words.begin() + 2, words.end()});
    std::cout << reinterpret_cast<uintptr_t>(library);
  } else if (words[0] == "close") {
    loader::close(pointer(words[1]));
  } else if (words[0] == "address") {
    std::cout << reinterpret_cast<uintptr_t>(loader::address(pointer(words[1]), words[2]));
  } else if (words[0] == "call") {
    std::cout << reinterpret_cast<int (*)()>(pointer(words[1]))();
  } else if (words[0] == "error_mode") {
    std::cout << GetThreadErrorMode();
  } else if (words[0] == "loaded_paths") {
    for (const auto& path : loader::loaded_paths()) std::cout << path << '\t';
  }
}

int main() {
  for (std::string line; std::getline(std::cin, line); std::cout << std::endl) {
    std::vector<std::string> words;
    std::istringstream fields(line);
    for (std::string word; std::getline(fields, word, '\t');) words.push_back(word);
    try {
      serve(words);
    } catch (const loader::OpenError& error) {
      std::cout << '!' << error.what();
    }
  }
}
