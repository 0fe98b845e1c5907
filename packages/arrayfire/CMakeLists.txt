cmake_minimum_required(VERSION 3.26)
project(bitlathe_arrayfire LANGUAGES CXX)
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake" "${PROJECT_SOURCE_DIR}/../../cmake")
include(Bitlathe)

bitlathe_add_module(bitlathe_arrayfire SOURCES csrc/module.cpp)
if(BITLATHE_PYTHON)
  # An sdist carries the core's headers; a checkout has them next door.
  target_include_directories(bitlathe_arrayfire_native PRIVATE include ../core-loader/include)
endif()
