# The superbuild: every native package at once, for development, sanitizers and cross-compiling.
# Wheels are built from each package's own CMakeLists.txt.
cmake_minimum_required(VERSION 3.26)
project(bitlathe LANGUAGES CXX)
include(cmake/Bitlathe.cmake)

file(GLOB projects RELATIVE "${PROJECT_SOURCE_DIR}/packages" packages/*/CMakeLists.txt)
list(TRANSFORM projects REPLACE "/CMakeLists.txt" "")
set(BITLATHE_PACKAGES "${projects}" CACHE STRING "The folders under packages/ to build")
foreach(package IN LISTS BITLATHE_PACKAGES)
  add_subdirectory(packages/${package})
endforeach()
