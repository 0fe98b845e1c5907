# A third party's project, which has only the installed bitlathe-core.
cmake_minimum_required(VERSION 3.26)
project(vendor LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import bitlathe_core as c; print(c.include_folder())"
  OUTPUT_VARIABLE bitlathe_include OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(vendor BACKEND_MODULE nanobind_backend NB_SUPPRESS_WARNINGS module.cpp)
target_include_directories(vendor PRIVATE "${bitlathe_include}")
target_compile_options(vendor PRIVATE -Wall -Wextra -Werror)
