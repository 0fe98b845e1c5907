cmake_minimum_required(VERSION 3.26)
project(bitlathe_mps LANGUAGES CXX)
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake" "${PROJECT_SOURCE_DIR}/../../cmake")
include(Bitlathe)

# torch compiles and launches the shaders, so nothing here needs Apple's SDK.
bitlathe_add_module(bitlathe_mps SOURCES csrc/module.cpp csrc/plan.cpp)
