cmake_minimum_required(VERSION 3.26)
project(bitlathe_cpu LANGUAGES CXX)
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake" "${PROJECT_SOURCE_DIR}/../../cmake")
include(Bitlathe)

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  message(FATAL_ERROR "The CPU kernels use the vector types of GCC and Clang. "
    "Add Clang in the Visual Studio installer, and configure with -T ClangCL.")
endif()

add_library(bitlathe_cpu STATIC
  csrc/activations.cpp csrc/dequantize.cpp csrc/isa.cpp csrc/layout.cpp csrc/multiply.cpp
  csrc/pack.cpp csrc/peaks.cpp csrc/plan.cpp csrc/quantize.cpp
  csrc/decoder/attention.cpp csrc/decoder/decoder.cpp csrc/decoder/experts.cpp
  csrc/decoder/program.cpp csrc/decoder/recurrent.cpp)
bitlathe_target_defaults(bitlathe_cpu)
target_include_directories(bitlathe_cpu INTERFACE csrc)

# Only these files are compiled for more than the baseline processor.
function(add_instruction_set name)
  target_sources(bitlathe_cpu PRIVATE csrc/isa/${name}.cpp)
  set(flags -ffp-contract=fast ${ARGN})
  if(MSVC)
    list(TRANSFORM flags PREPEND /clang:)
  endif()
  set_source_files_properties(csrc/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${flags}")
endfunction()

# The compiler knows the target when CMAKE_SYSTEM_PROCESSOR does not, as on a cross-compiling Mac.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" BITLATHE_X86)
check_cxx_symbol_exists(__aarch64__ "" BITLATHE_ARM)

add_instruction_set(portable -ffp-contract=off)
if(BITLATHE_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avxvnni ${avx2} -mavxvnni)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(amx ${avx512} -mamx-tile -mamx-int8)
  target_compile_definitions(bitlathe_cpu PRIVATE BITLATHE_X86)
elseif(BITLATHE_ARM)
  add_instruction_set(neon -march=armv8.2-a+dotprod)
  add_instruction_set(i8mm -march=armv8.2-a+dotprod+i8mm)
  target_compile_definitions(bitlathe_cpu PRIVATE BITLATHE_ARM)
endif()

bitlathe_add_module(bitlathe_cpu SOURCES csrc/module.cpp LIBRARIES bitlathe_cpu)
