cmake_minimum_required(VERSION 3.26)
project(bitlathe_ascend LANGUAGES CXX)
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake" "${PROJECT_SOURCE_DIR}/../../cmake")
include(Bitlathe)

set(package "${PROJECT_SOURCE_DIR}/src/bitlathe_ascend")

bitlathe_add_module(bitlathe_ascend SOURCES csrc/module.cpp csrc/product.cpp)
if(BITLATHE_PYTHON)
  target_include_directories(bitlathe_ascend_native PRIVATE "${package}/_device")
endif()

# The script that compiles the kernels on first use also compiles them here, so there is one search
# and one command line. It does nothing if they are up to date, or if there is no bisheng.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(prebuilt "${CMAKE_BINARY_DIR}/bitlathe_ascend/prebuilt")
add_custom_target(bitlathe_ascend_kernels ALL
  COMMAND Python::Interpreter -I "${package}/_compiler.py" "${prebuilt}"
  COMMENT "Compiling the Ascend kernels" VERBATIM)
install(DIRECTORY "${prebuilt}" DESTINATION bitlathe_ascend OPTIONAL)
