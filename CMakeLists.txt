# The superbuild: every native package at once, for development, sanitizers and cross-compiling.
# Wheels are built from each package's own CMakeLists.txt.
cmake_minimum_required(VERSION 3.26)
project(bitlathe LANGUAGES CXX)
include(cmake/Bitlathe.cmake)

add_subdirectory(packages/core-loader)
add_subdirectory(packages/cpu)
