cmake_minimum_required(VERSION 3.26)
project(bitlathe_core LANGUAGES CXX)
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake" "${PROJECT_SOURCE_DIR}/../../cmake")
include(Bitlathe)

# For bitlathe_core.include_folder().
install(DIRECTORY include DESTINATION bitlathe_core)

if(WIN32)
  set(system csrc/system_windows.cpp)
else()
  set(system csrc/system_posix.cpp)
endif()
bitlathe_add_module(bitlathe_core SOURCES csrc/module.cpp ${system} LIBRARIES ${CMAKE_DL_LIBS})
