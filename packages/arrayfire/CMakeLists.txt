cmake_minimum_required(VERSION 3.26)
project(bitlathe_arrayfire LANGUAGES CXX)
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake" "${PROJECT_SOURCE_DIR}/../../cmake")
include(Bitlathe)

bitlathe_add_module(bitlathe_arrayfire SOURCES csrc/module.cpp)
