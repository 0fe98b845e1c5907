# No CUDA toolkit is needed: csrc/abi.h declares what is called, and NVRTC compiles the kernels.
cmake_minimum_required(VERSION 3.26)
project(bitlathe_cuda LANGUAGES CXX)
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake" "${PROJECT_SOURCE_DIR}/../../cmake")
include(Bitlathe)

bitlathe_add_module(bitlathe_cuda SOURCES csrc/module.cpp)
